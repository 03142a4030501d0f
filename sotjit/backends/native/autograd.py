"""Joins a native result and its native backward pass to Paddle's autograd.

Paddle's `PyLayer` crashes on a second backward pass, so it cannot serve `retain_graph`. Instead,
ordinary ops on empty stand-ins of the inputs lay the edges, and hooks on their nodes swap in the
real gradients. Paddle then treats the result like that of any op.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from sotjit.backends import eager
from sotjit.graph.ir import Graph

_CPU = paddle.CPUPlace()
_EMPTY = core.eager.Tensor(np.empty(0, "float32"), _CPU)


@dataclass(eq=False)
class Bridge:
    """One differentiable result. The numbers are places in the list of a segment's tensors."""

    result: int
    upstream: Sequence[int]  # What it has gradients for.
    watched: Sequence[int]  # What eager would refuse to see overwritten.
    reads: Sequence[int]  # What the backward program takes after the result's gradient.
    compile_backward: Callable[[], Callable[..., Any]]
    recipe: Callable[[], tuple[Graph, Sequence[int]]]  # The nodes that make it, and their inputs.

    @functools.cached_property
    def backward(self) -> Callable[..., Any]:
        return self.compile_backward()

    @functools.cached_property
    def replay(self) -> tuple[Callable[..., Any], Sequence[int]]:
        graph, places = self.recipe()
        return eager.compile_graph(graph).run, places

    def attach(self, tensors: list[Any], symbols: Sequence[Any]) -> Any:
        """A tensor with the result's data, whose gradient flows to the upstream tensors."""
        tape = _Tape(0, "float32")
        tape.bridge, tape.tensors, tape.symbols = self, tensors.copy(), symbols
        tape.versions = [tensors[k].inplace_version for k in self.watched]
        tape.pending = {}
        first, *others = (_stand_in(tensors[k]) for k in self.upstream)
        # Paddle holds this factor, and with it the tape, as long as it would hold saved tensors.
        links = [_C_ops.multiply(first, core.eager.Tensor(tape, _CPU, False, True))]
        places = [(0, -1)]
        for k in range(0, len(others), 2):
            paired = k + 1 < len(others)
            links.append(_C_ops.add(others[k], others[k + 1] if paired else _EMPTY))
            places.append((k + 1, k + 2))
        for link, pair in zip(links, places):
            link.grad_fn._register_post_hook(functools.partial(_hand_over, tape.pending, pair))
        joined, data = _C_ops.concat(links, 0) if others else links[0], tensors[self.result]
        data._share_underline_tensor_to(joined)
        result = _C_ops.reshape(joined, data.shape)
        data._share_underline_tensor_to(result)
        result.grad_fn._register_post_hook(functools.partial(_differentiate, weakref.ref(tape)))
        return result


class _Tape(np.ndarray):
    """What one call leaves for its backward pass. It is an array so that a tensor can own it."""

    bridge: Bridge
    tensors: list[Any]
    symbols: Sequence[Any]
    versions: list[int]
    pending: dict[int, Any]  # Gradients on their way from one hook to the next.


def _stand_in(tensor: Any) -> Any:
    """An empty tensor with the same place in the autograd graph."""
    alias = tensor._new_shared_tensor()
    _EMPTY._share_underline_tensor_to(alias)
    return alias


def _hand_over(pending: dict[int, Any], pair: tuple[int, int], empties: Any, _: Any) -> list[Any]:
    gradients = [pending.pop(k, empty) for k, empty in zip(pair, empties)]
    # Paddle leaves a slot undefined where it wants no gradient.
    return [
        g if empty is not None and empty._is_dense_tensor_hold_allocation() else empty
        for g, empty in zip(gradients, empties)
    ]


def _differentiate(owner: weakref.ref[_Tape], outgoing: Any, incoming: Any) -> list[Any]:
    if (tape := owner()) is None:
        raise RuntimeError("backward ran twice through one graph; set retain_graph=True")
    bridge, tensors = tape.bridge, tape.tensors
    for k, version in zip(bridge.watched, tape.versions):
        if tensors[k].inplace_version != version:
            raise RuntimeError(
                "a tensor used in gradient computation has been modified by an inplace operation"
            )
    if outgoing[0].grad_fn is None:
        gradients = bridge.backward(incoming[0], *(tensors[k] for k in bridge.reads), *tape.symbols)
    else:
        gradients = _differentiate_eagerly(tape, incoming[0])
    tape.pending.update(enumerate(gradients))
    return [_C_ops.assign(_EMPTY)]


def _differentiate_eagerly(tape: _Tape, seed: Any) -> list[Any]:
    """Under `create_graph` the gradients need a history, so run the eager ops again."""
    (run, places), tensors = tape.bridge.replay, tape.tensors
    with paddle.set_grad_enabled(True):
        # The copies keep this inner pass from the hooks and the history of the real tensors.
        copies = {k: tensors[k].clone() for k in tape.bridge.upstream}
        (result,) = run(*(copies.get(k, tensors[k]) for k in places), *tape.symbols)
        gradients = paddle.grad(
            result, [*copies.values()], seed, create_graph=True, allow_unused=True
        )
    return [paddle.zeros_like(x) if g is None else g for g, x in zip(gradients, copies.values())]
