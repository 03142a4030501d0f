"""Runs one node eagerly on real tensors, and describes its results."""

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
from sotjit.paddle_compat.framework import CPU_ONLY, is_grad_enabled, set_grad_enabled
from sotjit.paddle_compat.tensors import device_of, is_initialized


@dataclass(frozen=True)
class Result:
    """Describes one tensor that an op returns.

    If the op returns one of its operands itself, `same_as` is that operand's position.
    """

    meta: Meta
    same_as: int | None = None

    def with_shape(self, shape: tuple[Size | None, ...]) -> Result:
        return Result(self.meta._replace(shape=shape), self.same_as)


def describe(results: Any, operands: Mapping[Var, paddle.Tensor]) -> Any:
    """Replace each tensor in an op's real results by a `Result`."""

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        if not leaf.is_dense() or not (0 in leaf.shape or is_initialized(leaf)):
            return Result(Meta((), UNDEFINED))
        same = (at for at, tensor in enumerate(operands.values()) if tensor is leaf)
        return Result(meta_of(leaf), next(same, None))

    return map_leaves(described, results)


def run(node: Node, data: dict[Var, paddle.Tensor]) -> Any:
    """Run a node eagerly, after replacing each operand in `data` that it may change by a copy."""
    changes_any = node.params is None or node.op.returns_argument
    copy_operands(data, list(data) if changes_any else node.writes)
    return call(node, data, node.grad_enabled)


def copy_operands(data: dict[Var, paddle.Tensor], operands: Iterable[Var]) -> None:
    with paddle.enable_grad():  # A leaf could not be written in place.
        data.update({var: data[var].clone() for var in operands})


def call(node: Node, data: Mapping[Var, paddle.Tensor], grad_enabled: bool) -> Any:
    args, kwargs = map_leaves(
        lambda leaf: data[leaf] if isinstance(leaf, Var) else sizes.hint(leaf),
        (node.args, node.kwargs),
    )
    before = is_grad_enabled()
    try:  # A signal could stop a context manager between its steps.
        set_grad_enabled(grad_enabled)
        return node.target(*args, **kwargs)
    finally:
        set_grad_enabled(before)


def meta_of(tensor: paddle.Tensor) -> Meta:
    device = "cpu" if CPU_ONLY else device_of(tensor)
    return Meta(tuple(tensor.shape), versions.name_of(tensor.dtype), tensor.stop_gradient, device)
