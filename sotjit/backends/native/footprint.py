"""Gives back the memory that tracing and compiling used, before training reaches its own peak."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from sotjit.backends.native.prims import Value

_LIBC = ctypes.CDLL(None)
_MUCH_MEMORY = 2**22  # Bytes.


def shrink_before(values: Iterable[Value]) -> None:
    """This acts if the values about to be made are large, and where the system has a way to."""
    if sum(value.nbytes for value in values) < _MUCH_MEMORY:
        return
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, *_, name = line.split()
            # LLVM's code, which the system pages in again if there is more to compile.
            if permissions == b"r-xp" and name.endswith(b"libllvmlite.so"):
                start, end = (int(address, 16) for address in span.split(b"-"))
                _LIBC.madvise(
                    ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
                )
