"""Measures the memory that a job takes."""

import ctypes
import gc
import re
from pathlib import Path

from sotjit.backends import native

# NumPy asks for huge pages on the heap, where they outlast its arrays. With them, a figure would
# depend by several MB on the tests that ran before.
PR_SET_THP_DISABLE = 41
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def resident():
    """In MB, once the C library has given back what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def peak_of(job):
    """The most that it adds, in MB, with no idle memory of ours to draw on."""
    native.release()
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    job()
    return _megabytes("VmHWM") - before
