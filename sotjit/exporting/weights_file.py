"""The weights file: a header, and then each distinct array, as the kernels read it in place.

    bytes 0 to 8      the magic number
          8 to 16     the format's version
          16 to 24    the file's length
          24 to 56    a SHA-256 digest of the arrays
    from 64 on        the arrays, each padded with zeros to a multiple of 64 bytes

The library has a copy of the header, and the place and checksum of each array. So it takes nothing
from the file on trust (`standalone/weights.c`).
"""

from __future__ import annotations

import hashlib
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

NAME = "weights.bin"
MAGIC = b"sotjit\x00w"
_VERSION = 1
_ALIGNMENT = 64
_CHUNK_WORDS = 2**18


class Section(NamedTuple):
    offset: int
    nbytes: int  # With the padding.
    checksum: int


class WeightsFile:
    """Collects arrays. Equal ones, as several targets or fragments have them, are kept once."""

    def __init__(self) -> None:
        self._sections: dict[bytes, tuple[Section, np.ndarray]] = {}  # By digest.
        self._length = _ALIGNMENT

    def add(self, array: np.ndarray) -> Section:
        data = np.ascontiguousarray(array).reshape(-1).view("uint8")
        if (digest := hashlib.sha256(data.data).digest()) not in self._sections:
            data = np.pad(data, (0, -data.size % _ALIGNMENT)) if data.size % _ALIGNMENT else data
            self._sections[digest] = Section(self._length, data.size, _checksum(data)), data
            self._length += data.size
        return self._sections[digest][0]

    @property
    def header(self) -> bytes:
        digest = hashlib.sha256(b"".join(self._sections)).digest()
        return struct.pack("<8sqq32s", MAGIC, _VERSION, self._length, digest)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self.header.ljust(_ALIGNMENT, b"\0"))
            for _, data in self._sections.values():
                file.write(data.data)


def is_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _checksum(data: np.ndarray) -> int:
    """A sum that changes with any one word, and that C computes as fast as it can read the file."""
    words, total = data.view("<u8"), 0
    for start in range(0, words.size, _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        factors = np.arange(2 * start + 1, 2 * (start + chunk.size), 2, dtype="uint64")
        total += int(((chunk ^ chunk >> np.uint64(32)) * factors).sum())
    return total % 2**64
