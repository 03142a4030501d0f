"""Gives the memory that tracing and compiling used back to the system."""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# A mapping that is not writable and has no private page holds only what is in the file.
_CLEAN_MAPPING = re.compile(
    r"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:[A-Z].*\n)*?Anonymous: +0 kB", re.MULTILINE
)


@functools.cache
def _compiler_code() -> list[tuple[int, int]]:
    try:
        mappings = Path("/proc/self/smaps").read_text(errors="replace")
    except OSError:
        return []
    return [(int(start, 16), int(end, 16)) for start, end in _CLEAN_MAPPING.findall(mappings)]


def release() -> None:
    """Unmap LLVM's 60 MB of code, which comes back when it is next used, and trim the heap.

    That costs some milliseconds, and as many again in the next compile.
    """
    for start, end in _compiler_code():
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
