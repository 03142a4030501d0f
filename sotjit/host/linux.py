"""What `system` is on Linux."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import signal
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

OPENMP = "libiomp5.so"  # Intel's library, on which Paddle's ops run.
CACHE_HOME = "~/.cache"
KEEPS_PROCESS_ID = True  # In `become`.
NO_LINK = os.O_NOFOLLOW | os.O_NONBLOCK  # For `os.open`. A pipe does not make it wait either.
register_at_fork = os.register_at_fork

HUGE_PAGE = 2**21
_FORKED_WITHOUT_EXEC = 0x40  # Among a process's flags.
_PROCESS, _CPUS = Path("/proc/self"), Path("/sys/devices/system/cpu")
_PINNING_VARIABLES = "KMP_AFFINITY", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"
_PR_GET_MDWE = 66
_AT_HWCAP = 16

_libc = ctypes.PyDLL(None)
_libc.prctl.argtypes = ctypes.c_int, *[ctypes.c_ulong] * 4
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _read(path: Path) -> str:
    """A file's text, or an empty string if it cannot be read, as in a sandbox."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def physical_cores() -> int:
    """How many cores have a CPU that this process may run on."""
    return len(set(map(_core_of, unpinned_cpus() or os.sched_getaffinity(os.getpid()))))


def unpinned_cpus() -> set[int]:
    """The CPUs that the process had before OpenMP pinned its threads. Empty if it pins none.

    OpenMP divides them into places. It pins the main thread to one, and new threads inherit that.
    """
    if not any(name in os.environ for name in _PINNING_VARIABLES):
        return set()
    own = os.sched_getaffinity(os.getpid())
    places = [*_openmp_places("libgomp.so.1")]  # Paddle loads both GNU's library and Intel's.
    if len(set(map(_core_of, own))) == 1:  # Intel's would pin the thread that is the first to ask.
        places += _openmp_places(OPENMP)
    return own.union(*places) if own in places else own


def _openmp_places(library: str) -> Iterator[set[int]]:
    if not (openmp := loaded_library(library)):
        return
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        yield set(cpus)


@functools.cache
def _core_of(cpu: int) -> str | int:
    return _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu


@functools.cache
def data_cache_bytes(level: int) -> int | None:
    """The size of the data cache at a level such as 1 or 2, or None if the system does not say.

    It is that of the first CPU, wherever this process runs, so that all processes agree.
    """
    for cache in sorted(_CPUS.glob("cpu0/cache/index*")):
        found, kind, size = (_read(cache / name).strip() for name in ("level", "type", "size"))
        if found == str(level) and kind != "Instruction" and size.removesuffix("K").isdecimal():
            return int(size.removesuffix("K")) * 1024
    return None


def hardware_capabilities() -> int:
    """The bits by which Linux reports an ARM CPU's features."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc))
    return int(getauxval(_AT_HWCAP))


@functools.cache
def cpu_quota() -> float:
    """How many CPUs' worth of time this process's control groups allow. It may be infinite."""
    quotas = [math.inf]
    for group in _cpu_groups():
        version_1 = (_read(group / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period"))
        match _read(group / "cpu.max").split() or list(version_1):
            case [time, period] if time.isdecimal() and period.isdecimal():
                quotas.append(int(time) / int(period))
    return min(quotas)


def _cpu_groups() -> Iterator[Path]:
    """The folders of this process's CPU control groups and of their ancestors."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(path)))
    mounts = _read(_PROCESS / "mountinfo").split("\n")
    for line in (each for each in mounts if " - cgroup" in each):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        has_cpu = kind == "cgroup" and "cpu" in options.split(",")
        if (has_cpu or kind == "cgroup2") and (group := groups.get("cpu" if has_cpu else "")):
            # A container may see only its own group, mounted as if it were the top one.
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount / folder for folder in (below, *below.parents))


def is_forked() -> bool:
    """Whether this process is a copy of another, even one made before sotjit was imported."""
    fields = _read(_PROCESS / "stat").rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


@functools.cache
def initial_variables(pid: int | None = None) -> dict[str, str]:
    """The environment variables that a process was started with. The default is this one."""
    process = _PROCESS if pid is None else _PROCESS.with_name(str(pid))
    entries = (entry.partition("=") for entry in _read(process / "environ").split("\0"))
    return {name: value for name, _, value in entries if name}


def huge_pages(size: int) -> memoryview:
    """Allocate at least `size` bytes that start at a huge page, and ask for huge pages for them."""
    block = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block)) % HUGE_PAGE
    with contextlib.suppress(OSError):  # Not every kernel has them.
        block.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return memoryview(block)[start:]


def zero_pages(size: int) -> tuple[mmap.mmap, Callable[[], None]]:
    """Allocate zeroed pages that take no memory until written, with a function that resets them."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    return pages, functools.partial(pages.madvise, mmap.MADV_DONTNEED)


def may_make_executable() -> bool:
    """Whether this process may make written memory executable, as loading new code requires.

    It can lose that right at any time through `prctl` or seccomp, and SELinux may never grant it.
    """
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return not _libc.mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)


def denies_write_execute() -> bool:
    """Whether `PR_SET_MDWE` forbids new executable memory. It is cheap enough for every call."""
    return _libc.prctl(_PR_GET_MDWE, 0, 0, 0, 0) > 0


def trim_heap() -> None:
    """Return freed heap memory to the system, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def loaded_library(name: str) -> ctypes.CDLL | None:
    """The shared library, if this process has loaded it already."""
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def distrust(file: Path | int) -> str | None:
    """Why someone but this user and root may be able to write a path or an open file, if so."""
    status = os.stat(file)
    if status.st_uid not in (os.geteuid(), 0):
        return "belongs to neither this user nor root"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "can be written by other users (`chmod -R go-w` mends that)"
    return None


def become(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that its id, signals, streams and exit status are the command's."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell would too.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, variables)
