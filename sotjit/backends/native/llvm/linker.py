"""Links object code into this process."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from sotjit.backends.native.executable.data import Module

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

LOCK = threading.RLock()  # Held during each use of LLVM, so that no fork falls into one.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_libraries: dict[Module, Any] = {}


@functools.cache
def _linker() -> Any:
    """JITLink maps a module in one piece, and reaches all else through stubs. LLVM's older linker
    maps each section wherever there is room, and aborts if two of them end up 2 GB apart."""
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def address(module: Module) -> int:
    """Where the module's function is. It stays there for as long as the process lives."""
    with LOCK:
        if module not in _libraries:
            library = llvm.JITLibraryBuilder().add_current_process().add_object_img(module.code)
            library.export_symbol(module.name)
            _libraries[module] = library.link(_linker(), f"module{len(_libraries)}")
        return _libraries[module][module.name]
