"""Data for the ops that must be run to show their results. It is made only when it is asked for.

No run here touches a user's tensor or Paddle's generator: an op that may write gets copies, and a
random or uninitialised result is made up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sotjit.graph import sizes
from sotjit.graph.dtypes import UNDEFINED
from sotjit.graph.ir import Meta, Node, Var, leaves, map_leaves
from sotjit.graph.sizes import Size

_FRACTIONS = np.random.default_rng(0).uniform(0.1, 0.9, 1009).astype("float32")


class Example:
    """A tensor's data in the traced call. With no source, it is made up to fit `meta`."""

    __slots__ = ("call", "data", "meta", "position")

    def __init__(self, meta: Meta, data: Any = None, call: Call | None = None, position: int = 0):
        self.meta, self.data, self.call, self.position = meta, data, call, position

    def get(self) -> Any:
        if self.call:
            self.data, self.call = self.call.run()[self.position], None
        return _made_up(self.meta) if self.data is None else _detached(self.data)


class Call:
    """A node with its operands' examples, which it lets go of once it has run."""

    __slots__ = ("node", "operands", "results")

    def __init__(self, node: Node, operands: Mapping[Var, Example]) -> None:
        self.node, self.operands = node, dict(operands)
        self.results: list[Any] = []
        if node.op.reads_shape_only and None not in (meta := node.inputs[0].meta).shape:
            self.operands[node.inputs[0]] = Example(meta)

    def run(self) -> list[Any]:
        stack = [self]
        while stack:
            call = stack.pop()
            waiting = [x.call for x in call.operands.values() if x.call and not x.call.results]
            if waiting:
                stack += [call, *waiting]
            elif not call.results:
                call.results, call.operands = call._compute(), {}
        return self.results

    def _compute(self) -> list[Any]:
        node, data = self.node, {var: example.get() for var, example in self.operands.items()}
        if node.random or node.op.uninitialised:
            like = next(iter(data.values())).shape if data else ()
            return [var and _made_up(var.meta, like) for var in node.outputs]
        return list(leaves(run(node, data)))


def is_made_up(node: Node) -> bool:
    """Whether the examples of its results need none of its operands'."""
    known = all(None not in var.meta.shape for var in node.outputs if var)
    return known and (node.random or node.op.uninitialised)


@dataclass(frozen=True)
class Result:
    """One tensor that a call gives. `same_as` is the number of the operand that it is, if any."""

    meta: Meta
    same_as: int | None = None

    def with_shape(self, shape: tuple[Size | None, ...]) -> Result:
        return Result(self.meta._replace(shape=shape), self.same_as)


def observe(node: Node, operands: Mapping[Var, Example], free: set[Var]) -> Any:
    """The call's results, with a `Result` for each tensor. It raises what the call raises.

    The data of the `free` operands is made up, unless the op refuses that.
    """
    if invented := {var: Example(var.meta) for var in free if operands[var].call}:
        try:
            return observe(node, {**operands, **invented}, set())
        except (ArithmeticError, LookupError, OSError, RuntimeError, ValueError):
            pass
    data = {var: example.get() for var, example in operands.items()}

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        if not leaf.is_dense() or not (0 in leaf.shape or leaf._is_initialized()):
            return Result(Meta((), UNDEFINED))
        same = (at for at, tensor in enumerate(data.values()) if tensor is leaf)
        return Result(meta_of(leaf), next(same, None))

    return map_leaves(describe, run(node, data))


def run(node: Node, data: dict[Var, Any]) -> Any:
    """What the op may change in `data` is first replaced by a copy."""
    changes_any = node.params is None or node.op.returns_argument
    with paddle.set_grad_enabled(True):  # A leaf could not be written in place.
        data.update((var, data[var].clone()) for var in (data if changes_any else node.writes))
    args, kwargs = map_leaves(
        lambda leaf: data[leaf] if isinstance(leaf, Var) else sizes.hint(leaf),
        (node.args, node.kwargs),
    )
    with paddle.set_grad_enabled(node.grad_enabled):
        return node.target(*args, **kwargs)


def _made_up(meta: Meta, like: Any = ()) -> Any:
    """Fractions, or zeros for other dtypes. A size that depends on data is taken from `like`."""
    fallback = [*like, *[1] * len(meta.shape)]
    shape = [n if size is None else sizes.hint(size) for size, n in zip(meta.shape, fallback)]
    data = np.resize(_FRACTIONS, math.prod(shape)).reshape(shape)
    tensor = paddle.to_tensor(data, place=meta.device).astype(meta.dtype)
    tensor.stop_gradient = meta.stop_gradient
    return tensor


def _detached(tensor: Any) -> Any:
    """The same data and `stop_gradient`, with no hooks and no autograd history."""
    result = paddle.Tensor.detach(tensor)
    result.stop_gradient = tensor.stop_gradient
    return result


CPU_ONLY = not (
    core.is_compiled_with_cuda()
    or core.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)


def meta_of(tensor: Any) -> Meta:
    device = "cpu" if CPU_ONLY else tensor._place_str.removeprefix("Place(").removesuffix(")")
    return Meta(tuple(tensor.shape), tensor.dtype.name.lower(), tensor.stop_gradient, device)
