"""Joins a native result and its native backward pass to Paddle's autograd.

Paddle's `PyLayer` crashes on a second backward pass, so it cannot serve `retain_graph`. Instead,
three ordinary ops lay the edges, and hooks on them swap in the real gradients:

    result <- reshape <- multiply by the tape <- concat of an empty stand-in for each input

Paddle then treats the result like that of any op.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.backends.zero_copy import owner_of

_NUMPY = {paddle.float32: "float32", paddle.float64: "float64"}
# Paddle ignores a hook's result unless it points to some memory.
_EMPTY = {dtype: owner_of(np.ones(1, name)[:0]) for dtype, name in _NUMPY.items()}
_UNCHANGED = [None]  # Paddle never releases what a node's hook returns.
_in_flight = threading.local()

_acquire, _release = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    for name in ("Py_IncRef", "Py_DecRef")
)


def _grad_fn_leaks() -> bool:
    """Reading `grad_fn` leaks a reference in Paddle 3.3, which would keep the whole graph alive."""
    tensor = owner_of(np.ones(1, "float32"))
    tensor.stop_gradient = False
    with paddle.enable_grad():
        result = _C_ops.sin(tensor)
    node = result.grad_fn
    before = sys.getrefcount(node)
    return result.grad_fn is node and sys.getrefcount(node) > before


_GRAD_FN_LEAKS = _grad_fn_leaks()


class Backward(NamedTuple):
    """`function` takes the result's gradient, the tensors at `reads`, and the symbols."""

    function: Callable[..., Sequence[Any]]
    reads: Sequence[int]


class Bridge(NamedTuple):
    """One differentiable result. The numbers are places in a list of tensors."""

    result: int
    upstream: Sequence[int]  # What it has gradients for.
    watched: Sequence[int]  # What eager would refuse to see overwritten.
    plain: Callable[[], Backward]
    differentiable: Callable[[], Backward]


class _Tape(np.ndarray):
    """What one call leaves for its backward pass. It is an array so that a tensor can own it."""

    bridge: Bridge
    tensors: list[Any]
    versions: list[int]
    symbols: Sequence[Any]
    joined_inputs: Any  # The concat of the stand-ins: an empty tensor that Paddle has saved.


def attach(bridges: Sequence[Bridge], tensors: list[Any], symbols: Sequence[Any]) -> list[Any]:
    """Replace each bridge's result by a tensor whose gradient flows upstream."""
    versions = [tensor._inplace_version() for tensor in tensors]
    for bridge in bridges:
        # A list shared with later results would make a cycle, which Paddle hides from Python.
        tape = _Tape(0, _NUMPY[tensors[bridge.result].dtype])
        tape.bridge, tape.tensors, tape.versions = bridge, tensors.copy(), versions
        tape.symbols = symbols
        if live := [k for k in bridge.upstream if not tensors[k].stop_gradient]:
            tensors[bridge.result] = _join(tape, live)
    return tensors


def _join(tape: _Tape, upstream: Sequence[int]) -> Any:
    data = tape.tensors[tape.bridge.result]
    empty = _EMPTY[data.dtype]
    pending: dict[int, Any] = {}
    tape.joined_inputs = _C_ops.concat([_stand_in(tape.tensors[k], empty) for k in upstream], 0)
    tape.joined_inputs._register_grad_hook(functools.partial(_announce, pending, upstream))
    node = tape.joined_inputs.grad_fn
    if _GRAD_FN_LEAKS:
        _release(node)
    # Paddle may release a node's hook without the GIL, so it is one that has no state to free.
    _acquire(_hand_over)
    node._register_post_hook(_hand_over)
    # Paddle holds the factors, and with them the tape, as long as it would hold saved tensors.
    joined = _C_ops.multiply(tape.joined_inputs, owner_of(tape))
    joined._register_grad_hook(functools.partial(_differentiate, weakref.ref(tape), pending))
    data._share_underline_tensor_to(joined)
    result = _C_ops.reshape(joined, data.shape)
    data._share_underline_tensor_to(result)
    return result


def _stand_in(tensor: Any, empty: Any) -> Any:
    """An empty tensor with the same place in the autograd graph."""
    alias = tensor._new_shared_tensor()
    empty._share_underline_tensor_to(alias)
    return alias


def _differentiate(owner: Callable[[], _Tape | None], pending: dict[int, Any], seed: Any) -> Any:
    """Where eager fails, this does nothing, and the next node raises Paddle's own error."""
    if (tape := owner()) is not None:
        bridge, tensors, create_graph = tape.bridge, tape.tensors, not seed.is_leaf
        function, reads = bridge.differentiable() if create_graph else bridge.plain()
        if any(
            tensors[k]._inplace_version() != tape.versions[k] for k in (*bridge.watched, *reads)
        ):
            tape.joined_inputs._bump_inplace_version()
        else:
            gradients = function(seed, *[tensors[k] for k in reads], *tape.symbols)
            pending.update(zip(bridge.upstream, gradients))
    return _EMPTY[seed.dtype].detach()


def _announce(pending: dict[int, Any], upstream: Sequence[int], empty: Any) -> Any:
    """This runs just before `_hand_over`. It also cuts off the history of the empty gradient."""
    _in_flight.gradients = [pending.pop(k, None) for k in upstream]
    leaf = _EMPTY[empty.dtype].detach()
    leaf.stop_gradient = empty.is_leaf  # Under `create_graph`, concat needs somewhere to go.
    return leaf


def _hand_over(outgoing: Any, _: Any) -> list[None]:
    """A hook cannot return a list of gradients, so this one fills the empty tensors themselves."""
    gradients = vars(_in_flight).pop("gradients")
    for gradient, empty in zip(gradients, outgoing[0] if len(gradients) > 1 else outgoing):
        # Paddle leaves a tensor undefined where it wants no gradient.
        if gradient is None or empty is None or not empty._is_dense_tensor_hold_allocation():
            continue
        if gradient.stop_gradient:
            empty.get_tensor()._share_data_with(gradient.get_tensor())
            continue
        # It takes on the gradient's history. Its own is a dead end, which wants empty tensors.
        zeros, nothing = paddle.zeros_like(gradient), _EMPTY[empty.dtype]
        empty._register_grad_hook(lambda _, nothing=nothing: nothing.detach())
        empty.get_tensor()._share_data_with(zeros.get_tensor())
        with paddle.enable_grad():
            empty.add_(gradient)
    return _UNCHANGED
