"""Moves weights out of memory, once products read only their packed forms."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sotjit.backends.native.runtime import output_pool, packed_weights
from sotjit.host import system
from sotjit.paddle_compat.tensors import point_at


def packed_among(weights: Iterable[Any]) -> list[Any]:
    packed = packed_weights.sources()
    return [*{id(x): x for x in weights if id(x) in packed}.values()]


def move_to_file(weights: Iterable[Any], folder: Path) -> int:
    """Move the weights' data to a memory-mapped temporary file, and return the bytes moved.

    No weight changes until all are written.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    written = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in weights:
            array = weight.numpy()
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
            written.append((weight, array.shape, array.dtype, file.tell()))
            file.write(np.ascontiguousarray(array).data)
            del array
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for weight, shape, dtype, start in written:
        point_at(weight, np.ndarray(shape, dtype, memory, start))
    output_pool.release()
    system.trim_heap()
    return len(memory)
