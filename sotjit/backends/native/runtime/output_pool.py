"""Allocates a program's outputs, and gives spare memory back.

A large output is an ordinary tensor on a block of a pool (`output_blocks.c`).
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.backends.native.runtime import _runner
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.zero_copy import numpy_dtype, owner_of

_CPU = paddle.CPUPlace()
_block: Callable[[int], Any] = _runner.OutputBlock
_SMALLEST = 2**15  # Bytes. Below that, Paddle's own allocation is as quick.
_TINY, _BATCH = 2**10, 32  # Bytes, and tensors.


def release() -> None:
    """Free all idle output blocks and arenas.

    Blocks still in use are freed when their tensors die.
    """
    _runner.free_idle_memory()


class ReleaseOnDeath:
    """Frees the idle output blocks and arenas when the executable that holds this object dies."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            release()


def _recycled(shape: Sequence[int], dtype: np.dtype, size: int) -> Any:
    return owner_of(np.ndarray(shape, dtype, _block(size)))


def _empty(shape: list[int], dtype: Any) -> Any:
    tensor = c_ops.empty(shape, dtype, _CPU)
    tensor.stop_gradient = True  # This makes the autograd variable, which `tensor[:]` must share.
    return tensor


class _BatchAllocator:
    """Allocates tiny float32 tensors of one shape in batches, to save an op call for each."""

    def __init__(self, shape: list[int]) -> None:
        self.shape, self.taken, self.tensors = shape, 0, list[Any]()

    def take(self) -> Any:
        try:
            return self.tensors.pop()
        except IndexError:
            self.taken += 1
        if self.taken < _BATCH:
            return _empty(self.shape, paddle.float32)
        block = c_ops.empty([_BATCH, *self.shape], paddle.float32, _CPU)
        first, *self.tensors = c_ops.unstack(block, 0, _BATCH)
        return first


def maker(shape: Sequence[int], dtype: str) -> tuple[Any, ...]:
    """(function, *arguments) for the cheapest way to allocate an uninitialised output tensor."""
    size = math.prod(shape) * ITEM_SIZES[dtype]
    if 0 < size <= _TINY and dtype == "float32" and len(shape) < 5:
        return (_BatchAllocator(list(shape)).take,)
    if size < _SMALLEST:
        return _empty, list(shape), getattr(paddle, dtype)
    return _recycled, shape, numpy_dtype(dtype), size


def empty_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array in pooled memory."""
    return np.ndarray(shape, dtype, _block(math.prod(shape) * dtype.itemsize))


def copy_of(array: np.ndarray) -> np.ndarray:
    """A contiguous copy of an array, in pooled memory if it is large."""
    if array.nbytes < _SMALLEST or array.dtype.hasobject:
        return array.copy()
    copy = empty_array(array.shape, array.dtype)
    copy[...] = array
    return copy
