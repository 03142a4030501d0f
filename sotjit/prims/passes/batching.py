"""Multiplies all steps of a sequence by a weight at once, where a loop did so one by one."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr


def _step_of(product: Expr) -> tuple[Expr, int] | None:
    """The slice on the left of a product and its axis, if it is one whole step of a sequence."""
    if product.prim is not prims.MATMUL or product.args[1].rank != 2:
        return None
    left = product.args[0]
    step = left.args[0] if left.prim is prims.SPLIT else left
    if step.prim is not prims.SLICE or step.shape[-1] != left.shape[-1]:
        return None
    whole = step.args[0]
    for axis, start in enumerate(step.attrs_as(Box).starts[:-1]):
        if step.shape == p.resized(whole.shape, axis, 1) and step.attrs == Box.along(
            whole.rank, axis, start
        ):
            return step, axis
    return None


def batch_steps(results: Iterable[Expr]) -> dict[Expr, Expr]:
    """An equal value for each that the results need."""
    values = p.reachable(results)
    steps = {value: found for value in values if (found := _step_of(value))}
    keys = {value: (step.args[0], value.args[1], axis) for value, (step, axis) in steps.items()}
    counts = collections.Counter(keys.values())
    products: dict[object, Expr] = {}
    new: dict[Expr, Expr] = {}
    for value in values:
        key = keys.get(value)
        if key and counts[key] == key[0].shape[key[2]]:
            product = products.setdefault(key, p.matmul(new[key[0]], new[key[1]]))
            step = p.narrow(product, key[2], steps[value][0].attrs_as(Box).starts[key[2]], 1)
            product.half, new[value] = value.half, p.reshape(step, value.shape)
        else:
            new[value] = value.with_args(new[arg] for arg in value.args) if value.args else value
    return new
