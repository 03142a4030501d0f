"""Primitives for an *extern call*: an op with no lowering, which Paddle runs in mid-computation.

The call is one value, and each tensor that it returns is another. Its gradient is one more extern
call, a *pullback*, which asks Paddle's autograd for the gradient of just that op. So autodiff goes
through the call like through any primitive, to any order:

    forward                                backward
    c = extern_call(x, w)                  d = extern_call(c, g), the pullback of result 0
    y = extern_result(c), number 0         d_x = extern_result(d), number 0
                                           d_w = extern_result(d), number 1

The *operands* of a pullback are those of the call that it differentiates, and then its seed `g`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph.dtypes import FLOATS, STORED
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.attributes import ResultNumber
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.primitives import Kind, Primitive


class CallOfNode(NamedTuple):
    """An extern call that runs the node at this position in its segment."""

    position: int


class Pullback(NamedTuple):
    """An extern call that differentiates this result of its first argument, given a seed."""

    result: int


EXTERN_CALL = Primitive("extern_call", Kind.EXTERN, 0, ("bool",), tuple, optional=None)
EXTERN_RESULT = Primitive("extern_result", Kind.EXTERN, 1, STORED, ResultNumber)
# (result, *its call's operands): it leads the result's gradient to the operands.
_DIFFERENTIABLE = Primitive("differentiable", Kind.MARKER, 2, FLOATS, optional=None)


def call(attrs: CallOfNode | Pullback, args: Sequence[Expr]) -> Expr:
    return Expr(EXTERN_CALL, args, (), "bool", attrs)


def result(of: Expr, number: int, shape: ExprShape, dtype: str, operands: Sequence[Expr]) -> Expr:
    """A tensor that an extern call returns. Its gradient flows to the tracked `operands`."""
    shape, dtype = p.as_stored(shape, dtype)
    value = Expr(EXTERN_RESULT, [of], shape, dtype, ResultNumber(number))
    if not any(x.tracked for x in operands):
        return value
    return Expr(_DIFFERENTIABLE, [value, *operands], shape, dtype)


def _gradient(g: Expr, out: Expr, value: Expr, *operands: Expr) -> list[Expr | None]:
    pullback = call(Pullback(value.attrs_as(ResultNumber).number), [value.args[0], g])
    return [
        None,
        *(
            result(pullback, k, x.shape, x.dtype, [*operands, g]) if x.tracked else None
            for k, x in enumerate(operands)
        ),
    ]


autodiff.RULES[_DIFFERENTIABLE] = _gradient
