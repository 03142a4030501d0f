"""Recycles the memory of large outputs, and gives spare memory back.

The C library returns large blocks to the system, and touching fresh pages can cost more than the
kernel that fills them. A tensor from here is an ordinary one, which gives its block back on death.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.backends.native.runtime import _runner
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.host._signals import call_held
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.zero_copy import owner_of

_CPU = paddle.CPUPlace()
_SMALLEST = 2**17  # Bytes. Below that, the C library recycles well, and sooner.
_TINY, _BATCH = 2**10, 32  # Bytes, and tensors.
_LINE = 64
_MOST_IDLE = 2**28  # Bytes.
# When no idle block fits, those beyond the most bytes ever in use, or this many, are given back.
_SPARE = 2**25


class _BlockPool:
    """Free lists of large blocks, by size.

    Each change is atomic under the GIL, so it has no lock.
    """

    def __init__(self) -> None:
        self.is_open = True
        self.idle: dict[int, list[np.ndarray]] = {}  # By size, with the latest new size last.
        self.in_use: dict[int, int] = {}  # The size of each block, by its id.
        self.peak = 0

    def take(self, size: int) -> np.ndarray:
        block = self._find(size)
        self.in_use[id(block)] = size
        return block

    def _find(self, size: int) -> np.ndarray:
        try:
            return self.idle[size].pop()
        except LookupError:
            if self.peak < _SPARE:
                self.peak = max(self.peak, size + sum(self.in_use.copy().values()))
            room = min(self.peak, _SPARE)
            for each, blocks in reversed(self.idle.copy().items()):
                del blocks[room // each :]
                room -= each * len(blocks)
            self.idle[size] = self.idle.pop(size, [])
            return np.empty(size + _LINE, "uint8")

    def give(self, block: np.ndarray) -> None:
        size = self.in_use.pop(id(block))
        idle = sum(each * len(blocks) for each, blocks in self.idle.copy().items())
        if self.is_open and size + idle <= _MOST_IDLE:
            self.idle.setdefault(size, []).append(block)


_pool = _BlockPool()


def release() -> None:
    """Free all idle output blocks and arenas.

    Blocks still in use are freed when their tensors die.
    """
    global _pool
    old, _pool = _pool, _BlockPool()
    old.is_open, old.idle = False, {}
    _runner.free_arenas()


class ReleaseOnDeath:
    """Frees the idle output blocks and arenas when the executable that holds this object dies."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            release()


class _Lease:
    """Owns a pooled block while NumPy arrays use it, and returns it to the pool afterwards."""

    give_back: Callable[[], object] = object
    # A method would be the place for a pending Ctrl-C to be raised, where it is ignored.
    __del__ = property(operator.attrgetter("give_back"))

    def __init__(self, shape: Sequence[int], dtype: str, size: int) -> None:
        pool = _pool
        self.give_back = functools.partial(call_held, pool.give, block := pool.take(size))
        start = -(-block.__array_interface__["data"][0] // _LINE) * _LINE
        self.__array_interface__ = dict(
            shape=tuple(shape), typestr=np.dtype(dtype).str, data=(start, False), version=3
        )


def _recycled(shape: Sequence[int], dtype: str) -> Any:
    tensor = owner_of(empty_array(shape, dtype))
    tensor.stop_gradient = True  # As in `_empty`.
    return tensor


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
    return _recycled, shape, dtype


def empty_array(shape: Sequence[int], dtype: str) -> np.ndarray:
    """An array in pooled memory, for a tensor of this dtype."""
    size = max(math.prod(shape) * ITEM_SIZES[dtype], _LINE)
    return np.asarray(_Lease(shape, "uint16" if dtype == "bfloat16" else dtype, _rounded(size)))


def copy_of(array: np.ndarray) -> np.ndarray:
    """A contiguous copy of an array, in pooled memory if it is large."""
    if array.nbytes < _SMALLEST or array.dtype.hasobject:
        return array.copy()
    copy = np.asarray(_Lease(array.shape, array.dtype.str, _rounded(array.nbytes)))
    copy[...] = array
    return copy


def _rounded(size: int) -> int:
    granule = 1 << (size.bit_length() - 4)  # Near sizes share blocks. Untouched pages cost nothing.
    return -(-size // granule) * granule
