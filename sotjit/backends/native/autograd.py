"""Joins a native result and its native backward pass to Paddle's autograd.

Paddle's `PyLayer` crashes on a second backward pass, so it cannot serve `retain_graph`. Instead,
ordinary ops on empty stand-ins of the inputs lay the edges, and hooks on their nodes swap in the
real gradients. Paddle then treats the result like that of any op.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

_CPU = paddle.CPUPlace()
_set_grad_enabled = vars(core)["_set_has_grad"]
_NUMPY = {paddle.float32: "float32", paddle.float64: "float64"}
_EMPTY = {dtype: core.eager.Tensor(np.empty(0, name), _CPU) for dtype, name in _NUMPY.items()}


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
    pending: dict[int, Any]  # Gradients on their way from one hook to the next.
    trunk: Any  # An empty tensor that Paddle has saved.


def attach(bridges: Sequence[Bridge], tensors: list[Any], symbols: Sequence[Any]) -> list[Any]:
    """Replace each bridge's result by a tensor whose gradient flows upstream."""
    versions = [tensor.inplace_version for tensor in tensors]
    for bridge in bridges:
        # A list shared with later results would make a cycle, which Paddle hides from Python.
        tape = _Tape(0, _NUMPY[tensors[bridge.result].dtype])
        tape.bridge, tape.tensors, tape.versions = bridge, tensors.copy(), versions
        tape.symbols, tape.pending = symbols, {}
        if live := [k for k in bridge.upstream if not tensors[k].stop_gradient]:
            tensors[bridge.result] = _join(tape, live)
    return tensors


def _join(tape: _Tape, upstream: Sequence[int]) -> Any:
    tensors, links = tape.tensors, []
    data = tensors[tape.bridge.result]
    for dtype, empty in _EMPTY.items():
        places = [k for k in upstream if tensors[k].dtype == dtype]
        stand_ins = [_stand_in(tensors[k], empty) for k in places]
        # A hook can replace the gradients of single arguments only, so they go in pairs.
        sums = map(_C_ops.add, stand_ins[::2], [*stand_ins[1::2], empty])
        for link, pair in zip(sums, zip(places[::2], [*places[1::2], -1])):
            link.grad_fn._register_post_hook(functools.partial(_hand_over, tape.pending, pair))
            links.append(link if dtype == data.dtype else link.astype(data.dtype))
    tape.trunk = _C_ops.concat(links, 0) if len(links) > 1 else links[0]
    # Paddle holds the factors, and with them the tape, as long as it would hold saved tensors.
    joined = _C_ops.multiply(tape.trunk, core.eager.Tensor(tape, _CPU, False, True))
    data._share_underline_tensor_to(joined)
    result = _C_ops.reshape(joined, data.shape)
    data._share_underline_tensor_to(result)
    result.grad_fn._register_post_hook(functools.partial(_differentiate, weakref.ref(tape)))
    return result


def _stand_in(tensor: Any, empty: Any) -> Any:
    """An empty tensor with the same place in the autograd graph."""
    alias = tensor._new_shared_tensor()
    empty._share_underline_tensor_to(alias)
    return alias


def _hand_over(pending: dict[int, Any], pair: tuple[int, int], empties: Any, _: Any) -> list[Any]:
    gradients = [pending.pop(k, empty) for k, empty in zip(pair, empties)]
    # Paddle leaves a slot undefined where it wants no gradient.
    return [
        g if empty is not None and empty._is_dense_tensor_hold_allocation() else empty
        for g, empty in zip(gradients, empties)
    ]


def _differentiate(owner: weakref.ref[_Tape], outgoing: Any, incoming: Any) -> list[Any]:
    """Where eager fails, this does nothing, and Paddle's next node raises Paddle's own error."""
    tape, create_graph = owner(), outgoing[0].grad_fn is not None
    try:
        if tape is not None:
            bridge, tensors, versions = tape.bridge, tape.tensors, tape.versions
            function, reads = bridge.differentiable() if create_graph else bridge.plain()
            if any(tensors[k].inplace_version != versions[k] for k in (*bridge.watched, *reads)):
                tape.trunk._bump_inplace_version()
            else:
                _set_grad_enabled(create_graph)
                gradients = function(incoming[0], *[tensors[k] for k in reads], *tape.symbols)
                tape.pending.update(zip(bridge.upstream, gradients))
    except BaseException:
        _set_grad_enabled(True)  # Paddle turns it off for a hook, and on only if that returns.
        raise
    return [_EMPTY[incoming[0].dtype].detach()]
