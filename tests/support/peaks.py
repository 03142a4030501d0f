"""Measures the memory that a job takes."""

import ctypes
import gc
import re
from pathlib import Path

from support.systems import IS_WINDOWS, needs_linux

from sotjit.backends import native

# NumPy asks for huge pages on the heap, where they outlast its arrays. With them, a figure would
# depend by several MB on the tests that ran before.
PR_SET_THP_DISABLE = 41
if not IS_WINDOWS:
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def resident():
    """In MB, once the C library has given back what is free."""
    gc.collect()
    if IS_WINDOWS:
        counters, this_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[2] / 2**20  # The working set.
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def peak_of(job):
    """The most that it adds, in MB, with no idle memory of ours to draw on."""
    needs_linux("way to reset the peak of its memory")
    native.release()
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    job()
    return _megabytes("VmHWM") - before
