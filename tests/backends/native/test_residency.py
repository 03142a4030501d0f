"""Releasing the compiler's memory shrinks the process, and the compiler still works."""

import ctypes
import resource
import sys
from pathlib import Path

import pytest

from sotjit.backends.native.llvm import machine
from sotjit.backends.native.runtime import residency


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
def test_the_compiler_is_unmapped_and_comes_back():
    machine.object_code("define i64 @before() { ret i64 1 }")
    before = resident_bytes()
    residency.release()
    assert resident_bytes() < before - 10e6
    (address,) = machine.compile_ir("define i64 @after() { ret i64 2 }", "after")
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 2
