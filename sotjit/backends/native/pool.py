"""Recycles the memory of large outputs.

The C library returns large blocks to the system, and touching fresh pages can cost more than the
kernel that fills them. A tensor from here is an ordinary one, which gives its block back on death.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

_CPU = paddle.CPUPlace()
_SMALLEST = 2**17  # Bytes. Below that, the C library recycles well, and sooner.
_HUGE = 2**22
_SPARE = 2**26  # When no free block fits, those beyond this many bytes go back to the system.

_free: dict[int, list[mmap.mmap]] = {}  # By size. Each change is one step, so threads need no lock.


class _Lease(np.ndarray):
    blocks: list[mmap.mmap]

    def __del__(self) -> None:
        self.blocks.append(self.base)  # type: ignore[arg-type]


def owner_of(array: np.ndarray) -> Any:
    """A tensor on the array's own memory. Paddle's constructor for this is slower, and leaks."""
    tensor = _C_ops.empty([0], paddle.float32, _CPU)
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def _trim() -> None:
    spare = 0
    for size, blocks in sorted(_free.copy().items()):
        del blocks[max(_SPARE - spare, 0) // size :]
        spare += size * len(blocks)


def _recycled(shape: Sequence[int], dtype: str, size: int) -> Any:
    blocks = _free.setdefault(size, [])
    try:
        block = blocks.pop()
    except IndexError:
        _trim()
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # It is only a hint, for fewer and cheaper faults.
                block.madvise(mmap.MADV_HUGEPAGE)
    lease = _Lease(shape, dtype, block)
    lease.blocks = blocks
    return owner_of(lease)


def maker(shape: Sequence[int], dtype: str) -> tuple[Any, ...]:
    """A function that makes an uninitialised tensor, followed by its arguments."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _SMALLEST:
        return _C_ops.empty, list(shape), getattr(paddle, dtype), _CPU
    step = 1 << (size.bit_length() - 4)  # Near sizes share blocks. Untouched pages cost nothing.
    return _recycled, shape, dtype, -(-size // step) * step
