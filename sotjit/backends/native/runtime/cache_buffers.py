"""Runs a graph whose key-value caches grow in place (`graph/growing_caches.py`).

A cache is a view of the first part of a buffer. If a donated cache is the only tensor on its
buffer, and that has room, the graph writes the new part there. Otherwise it gets a new buffer, into
which the cache is copied first. The old cache's own elements never change, so a call can be redone.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sotjit.backends.native.runtime import output_pool
from sotjit.graph.growing_caches import capacity
from sotjit.paddle_compat import fields
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.zero_copy import array_on, numpy_dtype, owner_of

_buffers = weakref.WeakValueDictionary[int, np.ndarray]()  # By address.


class CacheGroup(NamedTuple):
    """Caches with one shape, by their positions among the graph's inputs and its outputs."""

    axis: int
    dtype: str
    inputs: list[int]
    outputs: list[int]


def run_growing(
    run: Callable[..., Sequence[Any]],
    groups: Sequence[CacheGroup],
    shapes: Sequence[list[int]],
    arguments: list[Any],
) -> list[Any]:
    """Call the rewritten graph `run`, and return the original's outputs.

    `shapes` has each group's shape once it has grown.
    """
    grown, reused = {}, []
    for group, shape in zip(groups, shapes):
        room = (*shape[: group.axis], capacity(shape[group.axis]), *shape[group.axis + 1 :])
        strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
        for position, result in zip(group.inputs, group.outputs):
            old = arguments[position]
            buffer = _buffers.get(old.data_ptr())
            has_room = old.is_contiguous() and buffer is not None and buffer.shape == room
            if has_room and fields.has_memory_to_itself(old):
                reused.append((result, old))
            else:
                old = _moved(old, room, group.dtype)
            arguments[position] = old.data_ptr(), old
            grown[result] = c_ops.as_strided(old, shape, strides, 0)
            grown[result].stop_gradient = True  # This makes its autograd variable.
    before = [_holders(old) for _, old in reused]
    others = iter(results := run(*arguments))
    for (result, _), then, now in zip(reused, before, [_holders(old) for _, old in reused]):
        if now != then:  # Another thread or a signal handler took the old cache meanwhile.
            grown[result] = grown[result].clone()
    return [grown[k] if k in grown else next(others) for k in range(len(results) + len(grown))]


def _holders(tensor: Any) -> tuple[int, bytes]:
    return sys.getrefcount(tensor), fields.gather(tensor, fields.use_counts())


def _moved(cache: Any, room: tuple[int, ...], dtype: str) -> Any:
    """A tensor on a new buffer of the shape `room`, which starts with the cache's elements."""
    buffer = output_pool.empty_array(room, numpy_dtype(dtype))
    buffer[tuple(map(slice, cache.shape))] = array_on(cache)
    tensor = owner_of(buffer)
    _buffers[tensor.data_ptr()] = buffer
    return tensor
