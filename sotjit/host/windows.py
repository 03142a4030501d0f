"""What `system` is on Windows. `linux` says what each name is for."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import functools
import math
import mmap
import msvcrt
import nt
import operator
import os
import signal
import struct
import subprocess
import weakref
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import DWORD, HANDLE, LPWSTR
from pathlib import Path
from typing import Any, NoReturn

OPENMP = "libiomp5md.dll"
CACHE_HOME = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
KEEPS_PROCESS_ID = False
NO_LINK = 0  # Making one takes a privilege.

_THIS_PROCESS, _THIS_TOKEN = HANDLE(-1), HANDLE(-4)
_CORES, _CACHES = 0, 2  # Relations between processors.
_COMMIT, _RESERVE, _DECOMMIT, _RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
# The rights to write, append, delete a child, delete, change rights or owner, and the generic ones.
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system, the administrators, and two names for the owner.
_PRIVILEGED = "S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"

_kernel = ctypes.PyDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel.VirtualAlloc.argtypes = c_void_p, c_size_t, DWORD, DWORD
_kernel.VirtualFree.argtypes = c_void_p, c_size_t, DWORD
for _function in (_kernel.VirtualAlloc, _kernel.GetModuleHandleW, _kernel.CreateJobObjectW):
    _function.restype = c_void_p


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """Windows has no fork."""


def is_forked() -> bool:
    return False


def _processors(relation: int) -> Iterator[bytes]:
    """The records of `GetLogicalProcessorInformationEx`, without their heads."""
    _kernel.GetLogicalProcessorInformationEx(relation, None, byref(size := DWORD()))
    buffer = ctypes.create_string_buffer(size.value)
    is_known = _kernel.GetLogicalProcessorInformationEx(relation, buffer, byref(size))
    records = buffer.raw if is_known else b""
    while records:
        _, length = struct.unpack_from("II", records)
        yield records[8:length]
        records = records[length:]


def physical_cores() -> int:
    own, every = c_size_t(), c_size_t()
    _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(every))
    cores = [struct.unpack_from("=24xQH", record) for record in _processors(_CORES)]
    if own.value != every.value:  # Such a process is confined to one group of processors.
        cores = [(cpus, group) for cpus, group in cores if cpus & own.value and not group]
    return len(cores) or 1


def unpinned_cpus() -> set[int]:
    return set()  # A new thread gets the process's CPUs, and not those of the thread that made it.


@functools.cache
def data_cache_bytes(level: int) -> int | None:
    caches = (struct.unpack_from("=B3xII", record) for record in _processors(_CACHES))
    is_data = 0, 2  # A unified cache, or one for data.
    return next((size for found, size, kind in caches if found == level and kind in is_data), None)


@functools.cache
def cpu_quota() -> float:
    """The hard cap of this process's job, as a container sets it."""
    control, rate_control, enabled_and_capped = (DWORD * 2)(), 15, 0x1 | 0x4
    _kernel.QueryInformationJobObject(None, rate_control, control, ctypes.sizeof(control), None)
    flags, rate = control
    is_capped = flags & enabled_and_capped == enabled_and_capped
    return (os.cpu_count() or 1) * rate / 10000 if is_capped else math.inf


def initial_variables(pid: int | None = None) -> dict[str, str]:
    """Those of another process are not known. `os.environ` changes only a copy of `nt.environ`."""
    return {name.upper(): value for name, value in nt.environ.items()} if pid is None else {}


def huge_pages(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size or 1))  # Large pages take a privilege that few have.


def zero_pages(size: int) -> tuple[Any, Callable[[], None]]:
    if not (start := _kernel.VirtualAlloc(None, size, _RESERVE | _COMMIT, _READ_WRITE)):
        raise MemoryError
    pages = (ctypes.c_char * size).from_address(start)
    weakref.finalize(pages, _kernel.VirtualFree, start, 0, _RELEASE).atexit = False
    steps = (
        functools.partial(_kernel.VirtualFree, start, size, _DECOMMIT),
        functools.partial(_kernel.VirtualAlloc, start, size, _COMMIT, _READ_WRITE),
    )

    def reset() -> None:
        if not all(map(operator.call, steps)):  # In one call, so that no Python runs in between.
            raise MemoryError

    return pages, reset


def may_make_executable() -> bool:
    if page := _kernel.VirtualAlloc(None, 1, _RESERVE | _COMMIT, _EXECUTE_READ):
        _kernel.VirtualFree(page, 0, _RELEASE)
    return bool(page)


def denies_write_execute() -> bool:
    """Whether Arbitrary Code Guard is on."""
    policy, dynamic_code = DWORD(), 2
    _kernel.GetProcessMitigationPolicy(_THIS_PROCESS, dynamic_code, byref(policy), c_size_t(4))
    return bool(policy.value & 1)


def trim_heap() -> None:
    """Windows' heap gives freed memory back unasked."""


def loaded_library(name: str) -> ctypes.CDLL | None:
    handle = _kernel.GetModuleHandleW(name)
    return ctypes.CDLL(name, handle=handle) if handle else None


def _name_of(sid: int | None) -> str:
    if not _security.ConvertSidToStringSidW(c_void_p(sid), byref(text := LPWSTR())):
        return ""
    name = text.value or ""
    _kernel.LocalFree(text)
    return name


@functools.cache
def _trusted() -> set[str]:
    user, token_user, size = (c_void_p * 16)(), 1, DWORD()
    _security.GetTokenInformation(_THIS_TOKEN, token_user, user, ctypes.sizeof(user), byref(size))
    return {_name_of(user[0]), *_PRIVILEGED} - {""}


def _writers(acl: c_void_p) -> Iterator[str]:
    """Those whom an access control list allows to write. With no list, that is everyone."""
    if not acl:
        yield "S-1-1-0"
        return
    (count,) = struct.unpack("4xH", ctypes.string_at(acl, 6))
    for index in range(count):
        _security.GetAce(acl, index, byref(entry := c_void_p()))
        kind, flags, rights = struct.unpack("BB2xI", ctypes.string_at(entry, 8))
        allows, is_only_for_children = kind in (0, 9), flags & 0x8
        if allows and rights & _WRITING and not is_only_for_children:
            yield _name_of(entry.value + 8)


def distrust(file: Path | int) -> str | None:
    if isinstance(file, int):
        read, source = _security.GetSecurityInfo, HANDLE(msvcrt.get_osfhandle(file))
    else:
        read, source = _security.GetNamedSecurityInfoW, str(file)
    owner, acl, descriptor = c_void_p(), c_void_p(), c_void_p()
    of_file, owner_and_acl = 1, 0x1 | 0x4
    parts = byref(owner), None, byref(acl), None, byref(descriptor)
    if error := read(source, of_file, owner_and_acl, *parts):
        raise ctypes.WinError(error)
    try:
        if _name_of(owner.value) not in _trusted():
            return "belongs to neither this user nor an administrator"
        return None if _trusted().issuperset(_writers(acl)) else "can be written by other users"
    finally:
        _kernel.LocalFree(descriptor)


def become(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Windows cannot replace a process. So this one waits for the command, which dies with it."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends these to the command too.
        signal.signal(number, lambda *_: None)
    job, limits, extended_limits = HANDLE(_kernel.CreateJobObjectW(None, None)), (DWORD * 36)(), 9
    limits[4] = 0x2000 | 0x1000  # Kill on close, but let the command's own children break away.
    _kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
    child = subprocess.Popen(command, env=variables, close_fds=False)
    _kernel.AssignProcessToJobObject(job, HANDLE(int(child._handle)))
    os._exit(ctypes.c_int(child.wait()).value)


def c_function(name: str) -> int:
    """The address of a function of the C runtime, or of the stack probe `__chkstk`."""
    library = ctypes.CDLL("ntdll" if name == "__chkstk" else "ucrtbase")
    return ctypes.cast(library[name], c_void_p).value or 0


def map_code(image: bytes) -> tuple[int, Callable[[], object]]:
    """Copy machine code into executable pages. Gives their address, and a function to free them."""
    if not (start := _kernel.VirtualAlloc(None, len(image), _RESERVE | _COMMIT, _READ_WRITE)):
        raise MemoryError
    free = functools.partial(_kernel.VirtualFree, start, 0, _RELEASE)
    ctypes.memmove(start, image, len(image))
    pages = c_void_p(start), c_size_t(len(image))
    if not _kernel.VirtualProtect(*pages, _EXECUTE_READ, byref(DWORD())):
        error = ctypes.WinError(ctypes.get_last_error())
        free()
        raise error
    _kernel.FlushInstructionCache(_THIS_PROCESS, *pages)
    return start, free


def static_variables(library: ctypes.CDLL) -> tuple[int, int]:
    """The address and the size of the section with a library's variables. Both are 0 if unknown."""
    base = library._handle
    header = base + ctypes.c_uint32.from_address(base + 0x3C).value
    count, skipped = struct.unpack("6xH12xH", ctypes.string_at(header, 22))
    table = ctypes.string_at(header + 24 + skipped, 40 * count)
    for name, size, offset in struct.iter_unpack("8sII24x", table):
        if name == b".data\0\0\0":
            return base + offset, size
    return 0, 0
