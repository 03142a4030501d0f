"""Makes one node's eager call on real tensors, and describes what it gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from sotjit.graph import sizes
from sotjit.graph.dtypes import UNDEFINED
from sotjit.graph.ir import Meta, Node, Var, map_leaves
from sotjit.graph.sizes import Size
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import CPU_ONLY
from sotjit.paddle_compat.tensors import device_of, is_initialized


@dataclass(frozen=True)
class Result:
    """One tensor that a call gives. `same_as` is the number of the operand that it is, if any."""

    meta: Meta
    same_as: int | None = None

    def with_shape(self, shape: tuple[Size | None, ...]) -> Result:
        return Result(self.meta._replace(shape=shape), self.same_as)


def describe(results: Any, operands: Mapping[Var, Any]) -> Any:
    """The results, with a `Result` for each tensor."""

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        if not leaf.is_dense() or not (0 in leaf.shape or is_initialized(leaf)):
            return Result(Meta((), UNDEFINED))
        same = (at for at, tensor in enumerate(operands.values()) if tensor is leaf)
        return Result(meta_of(leaf), next(same, None))

    return map_leaves(described, results)


def run(node: Node, data: dict[Var, Any]) -> Any:
    """The call's results. What it may change in `data` is first replaced by a copy."""
    changes_any = node.params is None or node.op.returns_argument
    copy_operands(data, list(data) if changes_any else node.writes)
    return call(node, data, node.grad_enabled)


def copy_operands(data: dict[Var, Any], operands: Iterable[Var]) -> None:
    with paddle.enable_grad():  # A leaf could not be written in place.
        data.update({var: data[var].clone() for var in operands})


def call(node: Node, data: Mapping[Var, Any], grad_enabled: bool) -> Any:
    args, kwargs = map_leaves(
        lambda leaf: data[leaf] if isinstance(leaf, Var) else sizes.hint(leaf),
        (node.args, node.kwargs),
    )
    with paddle.set_grad_enabled(grad_enabled):
        return node.target(*args, **kwargs)


def meta_of(tensor: Any) -> Meta:
    device = "cpu" if CPU_ONLY else device_of(tensor)
    return Meta(tuple(tensor.shape), versions.name_of(tensor.dtype), tensor.stop_gradient, device)
