"""Makes softmax(scale * q @ k + mask) @ v one primitive, which has a gradient of its own."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Attention, Composite, Softmax
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation


def fuse_attention(computation: Computation) -> Computation:
    return computation.rewritten(attention_rule)


def attention_rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
    fused = _attention(*args) if value.prim is prims.MATMUL else None
    return fused and fused.marked_like(value)


def _unscaled(x: Expr) -> tuple[Expr, float]:
    """`x` as a value times a constant."""
    if x.prim is prims.ADD and _number(x.args[1]) == 0:
        x = x.args[0]
    if x.prim is prims.MUL and (scale := _number(x.args[1])) is not None:
        return x.args[0], scale
    return x, 1.0


def _number(x: Expr) -> float | None:
    x = p.viewed(x)
    if x.prim is prims.CAST and x.args[0].dtype in FLOATS:
        x = x.args[0]
    if x.prim is prims.DIV and (top := x.args[0].number) and (bottom := x.args[1].number):
        return top / bottom
    return x.number


def _attention(weights: Expr, v: Expr) -> Expr | None:
    """softmax(scale * q @ k + mask) @ v as one primitive, if the product has that form."""
    if weights.prim is not prims.CUSTOM or weights.attrs_as(Composite).pattern != Softmax(-1):
        return None
    if v.tracked and not weights.tracked:  # Only the plain product has a second gradient then.
        return None
    (scores, scale), mask = _unscaled(weights.args[1]), []
    if scores.prim is prims.ADD and scale == 1 and not scores.args[1].tracked:
        (scores, scale), mask = _unscaled(scores.args[0]), [scores.args[1]]
    if scores.prim is not prims.MATMUL:
        return None
    q, k = scores.args[0], p.transposed(scores.args[1])  # A scale of q may prevent an overflow.
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    shape = (*q.shape[:-1], v.shape[-1])
    return Expr(prims.ATTENTION, (q, k, v, *mask), shape, v.dtype, Attention(scale))
