"""Runs an op on the traced call's data, with no effect, to learn what eager would give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core

from sotjit.graph import sizes
from sotjit.graph.ir import Meta, Node, Var, map_leaves
from sotjit.steering import breaks, markers
from sotjit.steering.breaks import Break
from sotjit.values.tensors import Tensor, detached, meta_of


@dataclass
class Outcome:
    """One tensor of an op's result. `same_as` is the position of the input that it is, if any."""

    meta: Meta
    example: Any
    same_as: int | None


def run_example(node: Node, tensors: dict[Var, Tensor]) -> Any:
    """The call's result, with an `Outcome` for each tensor. A failure is a break."""
    examples = {}
    for var, tensor in tensors.items():
        # An op that is not known well might write to any input; `contiguous` moves its own.
        risky = node.params is None or node.name == "contiguous"
        copied = var in node.writes or (risky and tensor.storage.owner)
        examples[var] = _copy(tensor.example) if copied else tensor.example
    args, kwargs = map_leaves(
        lambda leaf: examples[leaf] if isinstance(leaf, Var) else sizes.hint(leaf),
        (node.args, node.kwargs),
    )
    generators = paddle.get_rng_state() if node.random else None
    grad_enabled = core._has_grad()
    try:
        core._set_has_grad(node.grad_enabled)
        result = node.target(*args, **kwargs)
    except Exception as error:
        markers.pass_on_if_signalled(error)
        raise Break(breaks.RAISES, f"{node.name}'s {type(error).__name__}") from None
    finally:
        core._set_has_grad(grad_enabled)
        if generators:
            paddle.set_rng_state(generators)

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        same = [at for at, example in enumerate(examples.values()) if example is leaf]
        if not leaf.is_dense() or not (0 in leaf.shape or leaf._is_initialized()):
            return Outcome(Meta((), "unknown"), None, None)
        return Outcome(meta_of(leaf), detached(leaf), same[0] if same else None)

    return map_leaves(describe, result)


def _copy(example: Any) -> Any:
    """A copy that may be written in place: not a leaf, if it needs a gradient."""
    with paddle.set_grad_enabled(True):
        return example.clone()
