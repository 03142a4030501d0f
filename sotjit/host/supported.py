"""Importing this fails on a system that sotjit does not run on. `setup.py` runs it too."""

import sys
import sysconfig

if sys.platform != "linux":
    _system = sysconfig.get_platform() if sys.platform == "win32" else sys.platform
    if _system != "win-amd64":
        raise ImportError(
            f"sotjit runs only on Linux and on Windows for x86-64, and this system is {_system}."
        )
