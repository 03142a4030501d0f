import pytest

from sotjit.backends.native.runtime import threads


@pytest.fixture(autouse=True)
def restore_the_thread_count(monkeypatch):
    """Some benchmarks choose one for their process."""
    monkeypatch.setattr(threads, "_chosen", None)
