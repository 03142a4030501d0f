"""Skips the tests of features that Windows lacks. `conftest.py` makes this hook known."""

import ctypes
import os
import signal
import sys
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"
C_LIBRARY = ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)
SPARE_SIGNAL = signal.SIGBREAK if IS_WINDOWS else signal.SIGUSR1
_TESTS = Path(__file__).parents[1]


def needs_linux(feature):
    if IS_WINDOWS:
        pytest.skip(f"Windows has no {feature}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test is skipped if its own code, and not sotjit's, asks for such as `os.fork`."""
    try:
        return (yield)
    except AttributeError as error:
        asker = pytest.ExceptionInfo.from_exception(error).traceback[-1].path
        if (error.obj is os or error.obj is signal) and Path(asker).is_relative_to(_TESTS):
            needs_linux(f"{error.obj.__name__}.{error.name}")
        raise


pytest_runtest_setup = pytest_runtest_call
