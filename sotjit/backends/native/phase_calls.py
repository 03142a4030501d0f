"""The functions that a phased program calls at run time, around its extern calls."""

from __future__ import annotations

import paddle

from sotjit.graph import tapes
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import share_data_to


def complex_of_pairs(pairs: paddle.Tensor) -> paddle.Tensor:
    return c_ops.as_complex(pairs if pairs.is_contiguous() else c_ops.assign(pairs))


def copy(tensor: paddle.Tensor) -> paddle.Tensor:
    return c_ops.assign(tensor.detach())


def drop_data(leaf: paddle.Tensor) -> None:
    """Let go of the memory of a leaf that only names the operand of a later pullback."""
    share_data_to(c_ops.empty([1], leaf.dtype, leaf.place), leaf)


def pull_back(
    results: list[paddle.Tensor],
    seeds: list[paddle.Tensor],
    leaves: list[paddle.Tensor],
    shapes: list[tuple[int, ...]],
    create_graph: bool,
) -> list[paddle.Tensor]:
    """The gradients of the leaves through one op. They are zeros where Paddle gives none."""
    found = [None] * len(leaves)
    if roots := [k for k, result in enumerate(results) if not result.stop_gradient]:
        outputs, given = [results[k] for k in roots], [seeds[k] for k in roots]
        found = tapes.gradients(outputs, given, leaves, [], True, create_graph)
    return [
        paddle.zeros(shape, x.dtype) if g is None else g
        for x, shape, g in zip(leaves, shapes, found)
    ]
