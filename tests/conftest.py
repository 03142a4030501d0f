import os
import tempfile

import pytest

os.environ["SOTJIT_STRICT"] = "1"
os.environ["SOTJIT_SELF_CHECK"] = "1"
os.environ.setdefault("SOTJIT_NUM_THREADS", "1")  # Several runs may share the machine.
_kernels = tempfile.TemporaryDirectory(prefix="sotjit-tests-")
os.environ["SOTJIT_CACHE_DIR"] = _kernels.name  # A used one would say which sizes vary.

# They are imported once the variables above are set.
pytest_plugins = ["support.fixtures", "support.systems"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A disk cache that only this test and its child processes use."""
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(cache := tmp_path / "cache"))
    return cache
