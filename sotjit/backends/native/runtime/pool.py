"""Recycles the memory of large outputs.

The C library returns large blocks to the system, and touching fresh pages can cost more than the
kernel that fills them. A tensor from here is an ordinary one, which gives its block back on death.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.backends.zero_copy import owner_of

_CPU = paddle.CPUPlace()
_SMALLEST = 2**17  # Bytes. Below that, the C library recycles well, and sooner.
_LINE = 64
_SPARE = 2**26  # When no free block fits, those beyond this many bytes go back to the system.

_free: dict[
    int, list[np.ndarray]
] = {}  # By size. Each change is one step, so threads need no lock.


class _Lease:
    """A block in use. NumPy keeps this alive for as long as any array is on it."""

    def __init__(self, shape: Sequence[int], dtype: str, size: int) -> None:
        self.blocks = _free.setdefault(size, [])
        try:
            self.block = self.blocks.pop()
        except IndexError:
            _trim()
            self.block = np.empty(size + _LINE, "uint8")
        start = -(-self.block.__array_interface__["data"][0] // _LINE) * _LINE
        self.__array_interface__ = dict(
            shape=tuple(shape), typestr=np.dtype(dtype).str, data=(start, False), version=3
        )

    def __del__(self) -> None:
        if hasattr(self, "block"):
            self.blocks.append(self.block)


def _trim() -> None:
    spare = 0
    for size, blocks in sorted(_free.copy().items()):
        del blocks[max(_SPARE - spare, 0) // size :]
        spare += size * len(blocks)


def _recycled(shape: Sequence[int], dtype: str, size: int) -> Any:
    return owner_of(np.asarray(_Lease(shape, dtype, size)))


def maker(shape: Sequence[int], dtype: str) -> tuple[Any, ...]:
    """A function that makes an uninitialised tensor, followed by its arguments."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _SMALLEST:
        return _C_ops.empty, list(shape), getattr(paddle, dtype), _CPU
    step = 1 << (size.bit_length() - 4)  # Near sizes share blocks. Untouched pages cost nothing.
    return _recycled, shape, dtype, -(-size // step) * step
