"""Reads the `.grad` of real tensors for guards, and writes it back after a graph.

`autograd/gradient_slots.py` has the rules by which Paddle changes it.
"""

from __future__ import annotations

import enum
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sotjit.graph import sizes
from sotjit.graph.ir import Meta
from sotjit.host import system
from sotjit.paddle_compat import versions
from sotjit.paddle_compat._fields import gather
from sotjit.paddle_compat.autograd import leaf_state
from sotjit.paddle_compat.autograd.leaf_state import is_shared, node_flags, set_fake_empty
from sotjit.paddle_compat.autograd.selected_rows import selected_rows
from sotjit.paddle_compat.tensors import release_memory, share_gradient, stored_gradient
from sotjit.paddle_compat.zero_copy import owner_of

_NO_LEAF, _PRESENT, _SPARSE = 4, 8, 16
_LARGE = 2**18  # Elements. More zeros are pages that were never touched, and cost nothing.
_wipers: dict[int, Callable[[], None]] = {}  # By the address of such pages. Each zeroes them.


class GradientState(enum.Flag):
    """The facts about a real tensor's `.grad` that a trace depends on, and guards."""

    FAKE_EMPTY = leaf_state.FAKE_EMPTY
    HOOKED = leaf_state.HOOKED
    NO_LEAF, PRESENT, SPARSE = _NO_LEAF, _PRESENT, _SPARSE


_STATES = [GradientState(bits) for bits in range(2 * _SPARSE)]  # `|` on them is slow.
DENSE = GradientState.PRESENT, GradientState.PRESENT | GradientState.FAKE_EMPTY


def state_of(tensor: Any) -> GradientState:
    bits = node_flags(tensor) if tensor.is_leaf else _NO_LEAF
    if (grad := stored_gradient(tensor)) is not None:
        bits += _PRESENT if grad.is_dense() else _PRESENT + _SPARSE
    return _STATES[bits]


def has_dense_gradient(tensor: Any) -> bool:
    """Whether the tensor is a leaf with a dense gradient and no hooks, marked or not."""
    return state_of(tensor) in DENSE


def is_plain_leaf(tensor: Any) -> bool:
    """Whether the tensor is a leaf with no gradient hooks."""
    return bool(tensor.is_leaf and not node_flags(tensor) & leaf_state.HOOKED)


def is_held(tensor: Any) -> bool:
    """Whether the program holds the tensor's dense gradient, or a view of it."""
    grad = stored_gradient(tensor)  # Another thread may have changed it since the last guard.
    return grad is not None and grad.is_dense() and is_shared(grad)


def flag_for_assignment(tensor: Any) -> bool | None:
    """Return the `stop_gradient` that `tensor.grad = value` would give the gradient.

    Returns None if the program still refers to a released gradient, which that would refill.
    """
    if (grad := stored_gradient(tensor)) is not None:
        return bool(grad.stop_gradient)
    tensor.grad = tensor  # Only a gradient with data can be looked at.
    grad = stored_gradient(tensor)
    flag = None if is_shared(grad) else bool(grad.stop_gradient)
    tensor.clear_gradient(False)
    return flag


def store(tensor: Any, value: Any, fake_empty: bool) -> None:
    """Make `value` the tensor's gradient, with no copy, and set its fake-empty mark."""
    share_gradient(tensor, value)
    set_fake_empty(tensor, fake_empty)


def store_sparse(tensor: Any, *parts: Any) -> None:
    """Give the tensor the sparse gradient that `selected_rows` makes of `parts`."""
    store(tensor, selected_rows(tensor, *parts), False)


def zeros_storer(meta: Meta, stop_gradient: bool) -> Callable[[Any], None]:
    """Return a function that leaves a tensor's gradient as `clear_gradient()` would.

    The gradient is then zeros, and marked so that the next backward pass replaces it (fake-empty).
    The old gradient is reused if it fits and nothing else refers to it. To tell quickly, the
    function compares the C++ fields of both tensors with those from the last time that it reused
    one.
    """
    dtype, fields = versions.tensor_dtype(meta.dtype), leaf_state.dense_fields
    is_large = math.prod(sizes.hint(size) or 0 for size in meta.shape) >= _LARGE
    if is_large and (meta.dtype, meta.device) == ("float32", "cpu"):
        return functools.partial(_store_zero_pages, dtype, stop_gradient)
    fitting = b""

    def store_zeros(tensor: Any) -> None:
        nonlocal fitting
        grad = stored_gradient(tensor)
        is_usable = grad is not None and grad.is_dense() and grad.stop_gradient is stop_gradient
        found = gather(grad, fields) + gather(tensor, fields) if is_usable else None
        if found != fitting:
            if found and _can_reuse(grad, tensor, dtype):
                fitting = found
            else:
                grad = paddle.zeros_like(tensor)
                grad.stop_gradient = stop_gradient
                share_gradient(tensor, grad)
        tensor.clear_gradient()

    return store_zeros


def _can_reuse(grad: Any, tensor: Any, dtype: Any) -> bool:
    fits = grad.is_same_shape(tensor) and grad.dtype == dtype and grad.is_contiguous()
    return bool(fits and not is_shared(grad))


def _store_zero_pages(dtype: Any, stop_gradient: bool, tensor: Any) -> None:
    grad = stored_gradient(tensor)
    wipe = grad is not None and grad.is_dense() and _wipers.get(grad.data_ptr())
    if wipe and _can_reuse(grad, tensor, dtype):
        wipe()
    else:
        pages, wipe = system.zero_pages(4 * math.prod(tensor.shape))
        array = np.frombuffer(pages, "float32")
        grad = owner_of(array.reshape(tensor.shape))
        _wipers[grad.data_ptr()] = wipe
        weakref.finalize(array, _wipers.pop, grad.data_ptr()).atexit = False
    grad.stop_gradient = stop_gradient
    store(tensor, grad, True)


def released(stop_gradient: bool) -> Any:
    """What `clear_gradient(False)` leaves of a gradient: a tensor with no memory."""
    leftover = paddle.zeros([])
    release_memory(leftover)
    leftover.stop_gradient = stop_gradient
    return leftover
