"""Primitives for an *extern call*: an op with no lowering, which Paddle runs in mid-computation.

The call is one value, and each tensor that it returns is another. Its gradient is one more extern
call, a *pullback*, which asks Paddle's autograd for the gradient of just that op. So autodiff goes
through the call like through any primitive, to any order:

    forward                                backward
    c = extern_call(x, w)                  d = extern_call(c, g), the pullback of result 0
    y = extern_result(c), number 0         d_x = extern_result(d), number 0
                                           d_w = extern_result(d), number 1

The *operands* of a pullback are those of the call that it differentiates, and then its seeds.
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
from sotjit.prims.traversal import reachable


class CallOfNode(NamedTuple):
    """An extern call that runs the node at this position in its segment."""

    position: int


class Pullback(NamedTuple):
    """An extern call that differentiates these results of its first argument, given seeds."""

    results: tuple[int, ...]


EXTERN_CALL = Primitive("extern_call", Kind.EXTERN, 0, ("bool",), tuple, optional=None)
EXTERN_RESULT = Primitive("extern_result", Kind.EXTERN, 1, STORED, ResultNumber)
# (a result, *its call's operands): the gradients of all the call's results meet here.
_JOINT = Primitive("joint", Kind.MARKER, 2, FLOATS, optional=None)
# (result, joint): it leads the result's gradient to the joint.
_DIFFERENTIABLE = Primitive("differentiable", Kind.MARKER, 2, FLOATS)
# One result's gradient, as a term of the joint's. It is never computed.
_SEED = Primitive("seed", Kind.EXTERN, 1, FLOATS, ResultNumber)


def call(attrs: CallOfNode | Pullback, args: Sequence[Expr]) -> Expr:
    return Expr(EXTERN_CALL, args, (), "bool", attrs)


def result(of: Expr, number: int, shape: ExprShape, dtype: str) -> Expr:
    """A tensor that an extern call returns, with no gradient."""
    return Expr(EXTERN_RESULT, [of], *p.as_stored(shape, dtype), ResultNumber(number))


def differentiable(results: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
    """Results of one call, whose gradients flow to the tracked `operands` through one pullback."""
    if not (results and any(x.tracked for x in operands)):
        return [*results]
    joint = Expr(_JOINT, [results[0], *operands], results[0].shape, results[0].dtype)
    return [Expr(_DIFFERENTIABLE, [x, joint], x.shape, x.dtype) for x in results]


def _seed(g: Expr, out: Expr, value: Expr, joint: Expr) -> list[Expr | None]:
    return [None, Expr(_SEED, [g], joint.shape, joint.dtype, value.attrs)]


def _pull_back(total: Expr, out: Expr, value: Expr, *operands: Expr) -> list[Expr | None]:
    terms = [x for x in reachable([total], edges=_terms_of_sum) if x.prim is _SEED]
    seeds = [x.args[0] for x in terms]
    numbers = tuple(x.attrs_as(ResultNumber).number for x in terms)
    pullback = call(Pullback(numbers), [value.args[0], *seeds])
    found = [result(pullback, k, x.shape, x.dtype) for k, x in enumerate(operands) if x.tracked]
    gradients = iter(differentiable(found, [*operands, *seeds]))
    return [None, *(next(gradients) if x.tracked else None for x in operands)]


def _terms_of_sum(value: Expr) -> Sequence[Expr]:
    return () if value.prim is _SEED else value.args


autodiff.RULES[_DIFFERENTIABLE], autodiff.RULES[_JOINT] = _seed, _pull_back
