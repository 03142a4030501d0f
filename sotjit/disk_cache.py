"""The disk cache of kernels and programs. Trouble with it costs only time.

An entry must be what this process would compile without it, so that no result depends on the cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from sotjit import config

LIMIT_BYTES = 128 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

# Listing a large folder is slower than a compile, so trim only after a share of the limit.
_bytes_until_trim = 0


def folder() -> Path:
    return config.cache_dir() / "kernels"


def _private(status: os.stat_result) -> bool:
    """Whether only this user can write the file.

    Entries are machine code, so no other is trusted.
    """
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def load(key: str) -> bytes | None:
    path = folder() / (key + _SUFFIX)
    try:
        if not _private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            if not _private(os.fstat(file.fileno())):
                return None
            digest, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data if digest == _digest(key, data) else None


def store(key: str, data: bytes) -> None:
    global _bytes_until_trim
    directory = folder()
    with contextlib.suppress(OSError):
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        if not _private(directory.stat()):
            return
        # It has the suffix too, so that one left by a killed process is evicted in time.
        handle, temporary = tempfile.mkstemp(_SUFFIX, "draft-", directory)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, data) + data)
            os.replace(temporary, directory / (key + _SUFFIX))
        finally:
            Path(temporary).unlink(missing_ok=True)
        _bytes_until_trim -= len(data)
        if _bytes_until_trim <= 0:
            _bytes_until_trim = LIMIT_BYTES // 16
            _trim(LIMIT_BYTES - _bytes_until_trim)


def _listing() -> list[tuple[float, int, Path]]:
    """The time of last use, the size and the path of each entry."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return found


def _trim(budget: int) -> None:
    for _, length, path in sorted(_listing(), reverse=True):
        budget -= length
        if budget < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def entries() -> int:
    return len(_listing())


def size() -> int:
    return sum(length for _, length, _ in _listing())


def clear() -> None:
    _trim(-1)
