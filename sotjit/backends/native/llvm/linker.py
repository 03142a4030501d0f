"""Links object code into this process, and unlinks it when its last user has gone."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from sotjit.backends.native.executable.data import Module
from sotjit.backends.native.llvm import elf
from sotjit.host import locks, system

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


DENIAL = (  # A fallback's reason and hint.
    "code runs eagerly, as this process may not make memory executable",
    "To compile it, lift that rule, such as systemd's MemoryDenyWriteExecute.",
)


class Library:
    """A linked module. Its function stays at `address` for as long as this object lives."""

    def __init__(self, address: int, free: Callable[[], object]) -> None:
        self.address = address
        weakref.finalize(self, _unlink, free).atexit = False


_libraries: weakref.WeakValueDictionary[Module, Library] = weakref.WeakValueDictionary()
_unused: list[Callable[[], object]] = []  # Each frees a library that has died.
_numbers = itertools.count()
# A linker keeps 9 KB for each library that it ever linked. So new ones take over, and an old one is
# freed with its last library.
_LIBRARIES_PER_LINKER = 64


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """The JIT linker for one generation of libraries.

    It uses JITLink, which maps a module in one piece and reaches all else through stubs. LLVM's
    older linker maps each section wherever there is room, and aborts if two of them end up 2 GB
    apart.
    """
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(module: Module) -> Library:
    """Link a module's object code into this process. Equal modules share one `Library`."""
    with locks.COMPILE:
        _close_unused()
        if (library := _libraries.get(module)) is None:
            if not system.may_make_executable():  # LLVM would abort the process.
                raise PermissionError("sotjit needs new code, but may not make memory executable")
            library = _libraries[module] = _new_library(module)
        return library


def _new_library(module: Module) -> Library:
    if sys.platform == "win32":  # There llvmlite has only the older linker.
        image, entry = elf.image_of(module.code, module.name, system.c_function)
        start, free = system.map_code(image)
        return Library(start + entry, free)
    builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(module.code)
    linker = _linker((number := next(_numbers)) // _LIBRARIES_PER_LINKER)
    tracker = builder.export_symbol(module.name).link(linker, f"module{number}")
    return Library(tracker[module.name], functools.partial(_close, [linker, tracker]))


def _close(parts: list[Any]) -> None:
    parts.pop().close()
    parts.clear()  # This may free the linker, which is a call of LLVM too.


def _unlink(free: Callable[[], object]) -> None:
    """Free a dead library now if the compile lock is free, and otherwise at the next link.

    This is a finalizer. It may run on any thread, so it must not wait for a compile to end.
    """
    _unused.append(free)
    if locks.COMPILE.acquire(blocking=False):
        try:
            _close_unused()
        finally:
            locks.COMPILE.release()


def _close_unused() -> None:
    while _unused:
        _unused.pop()()
