import signal

import pytest

import sotjit


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    sotjit.reset()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    yield
    signal.signal(signal.SIGINT, handler)
    sotjit.uninstall()
