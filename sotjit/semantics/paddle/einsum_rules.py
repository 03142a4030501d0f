"""Traces how `paddle.einsum` orders the products of three or more operands."""

from __future__ import annotations

from types import SimpleNamespace

import opt_einsum

from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Sequence


@rule(opt_einsum.contract_path)
def contract_path(
    t: Tracer, equation: Value, /, *operands: Value, **options: Value
) -> Value | None:
    """Plan the products for the traced call's sizes. They get no guard, as any order is right."""
    shapes = [_traced_shape(x) for x in operands]
    if {k: v.python() for k, v in options.items()} != {"einsum_call": True} or None in shapes:
        return None
    t.heap.forbid_summaries()
    stand_ins = (SimpleNamespace(shape=shape) for shape in shapes)
    try:
        _, steps = opt_einsum.contract_path(equation.python(), *stand_ins, einsum_call=True)
    except ValueError:
        return None
    plan = [(pair, frozenset(summed), *rest) for pair, summed, *rest in steps]
    return Sequence(t.heap, tuple, [Sequence(t.heap, list, operands), t.heap.made(plan)])


def _traced_shape(operand: Value) -> list[int] | None:
    """The sizes in one of Paddle's stand-ins for a tensor, which is a named tuple of one list."""
    if not (isinstance(operand, Sequence) and len(operand.items) == 1):
        return None
    (shape,) = operand.forced()
    if not isinstance(shape, Sequence):
        return None
    sizes = shape.forced()
    return [n.real for n in sizes] if all(isinstance(n, Constant) for n in sizes) else None
