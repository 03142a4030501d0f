"""The disk cache of kernels and programs. Trouble with it costs only time.

An entry must be what this process would compile without it, so that no result depends on the cache.
Entries are machine code, so none is loaded that another user may have written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from sotjit import config
from sotjit.host import system

LIMIT_BYTES = 128 << 20
_SUFFIX = ".kernel"
_UNREADABLE = "cannot be read by this user (`chmod -R a+rX` on the cache mends that)"
_DIGEST_BYTES = hashlib.sha256().digest_size

# Listing a large folder is slower than a compile, so trim only after a share of the limit.
_bytes_until_trim = 0
_complaints: dict[Path, str | None] = {}  # For each folder that a load was refused from.


def folder() -> Path:
    return config.cache_dir() / "kernels"


def _objection(path: Path, access: int) -> str | None:
    """Why the folder or an entry is ignored, if it exists and is."""
    try:
        distrust = system.distrust(path)
    except OSError as error:
        return _UNREADABLE if isinstance(error, PermissionError) else None
    return distrust or (None if _may(path, access) else _UNREADABLE)


def _may(path: Path, access: int) -> bool:
    return os.access(path, access, effective_ids=os.access in os.supports_effective_ids)


def why_ignored() -> str | None:
    """Why the cache, or some of its entries, cannot be used. None if nothing is ignored."""
    if reason := _objection(folder(), os.X_OK):
        return f"the folder {reason}"
    reasons = (_objection(path, os.R_OK) for _, _, path in _listing())
    return next((f"an entry {reason}" for reason in reasons if reason), None)


def is_read_only() -> bool:
    """Whether this user can add no entry, as to a cache that root has baked into an image."""
    nearest = next(
        path for path in (folder(), *folder().absolute().parents) if os.path.exists(path)
    )
    return not _may(nearest, os.W_OK)


def warning() -> str | None:
    """What to tell the user if this process has had to ignore the cache."""
    reason = _complaints and _complaints.get(folder())
    return f"sotjit ignores the disk cache in {folder()}, as {reason}." if reason else None


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _read(path: Path) -> tuple[bytes, bytes]:
    """The digest and the data of an entry. One that is not trusted raises `PermissionError`."""
    if system.distrust(path.parent):
        raise PermissionError(path.parent)
    # Whoever can write above the folder could swap it now, for one that links to root's files.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | system.NO_LINK)) as file:
        if system.distrust(file.fileno()):
            raise PermissionError(path)
        return file.read(_DIGEST_BYTES), file.read()


def load(key: str) -> bytes | None:
    path = folder() / (key + _SUFFIX)
    try:
        digest, data = _read(path)
    except OSError as error:
        if isinstance(error, PermissionError) and path.parent not in _complaints:
            _complaints[path.parent] = why_ignored()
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
        if system.distrust(directory):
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
