import pytest

import sotjit


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    sotjit.reset()
    yield
    sotjit.uninstall()
