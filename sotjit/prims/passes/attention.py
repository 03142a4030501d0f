"""Attention fusion: replaces the products and softmax of attention by one primitive.

Its kernel never stores the whole matrix of scores. `fuse_attention` rewrites

    scores = matmul(q, k.T) * scale + mask
    out = matmul(softmax(scores), v)

to

    out = attention(q, k, v, mask, scale=scale)

The mask may also be several that are added, or a constant that `where` puts in the scores' place.

In grouped-query attention, a model repeats each key and value head for several query heads, which
is a copy. `group_query_heads` splits the head axis so that the repeat becomes a broadcast:

    before: q[batch, 8, n, d]       k = merge(expand(k0[batch, 2, 1, m, d]))
    after:  q[batch, 2, 4, n, d]    k = expand(k0[batch, 2, 1, m, d])
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Attention, Composite, Softmax
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.traversal import reachable


def fuse_attention(computation: Computation) -> Computation:
    """Replace each `softmax(scale * q @ k.T + mask) @ v` by an `attention` primitive.

    Its backward pass recomputes the softmax from q and k. So with gradients, it is not fused if q
    or k is an input, which may be overwritten first: an optimizer updates a weight and its views.
    """
    changing = set(computation.inputs.values()) if computation.saved_tensors else set()

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        fused = attention_rule(value, args)
        return fused if fused and changing.isdisjoint(map(p.viewed, fused.args[:2])) else None

    return computation.rewritten(rule)


def attention_rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
    fused = _attention(*args) if value.prim is prims.MATMUL else None
    return fused and fused.marked_like(value)


def group_query_heads(computation: Computation) -> Computation:
    """Let attention broadcast keys and values that several heads share, instead of copying them."""
    if not any(map(_repeated_batch, reachable(computation.results))):
        return computation

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if (batch := _repeated_batch(value)) is None:
            return None
        grouped = [p.reshape(x, (*batch, *x.shape[-2:])) for x in args]
        result = Expr(value.prim, grouped, (*batch, *value.shape[-2:]), value.dtype, value.attrs)
        return p.reshape(result.marked_like(value), value.shape)

    return computation.rewritten(rule)


def _repeated_batch(value: Expr) -> p.ExprShape | None:
    """The batch shape of an attention's keys and values before their repeat was merged in.

    Returns None unless `value` is an attention whose keys and values are repeated alike.
    """
    if value.prim is not prims.ATTENTION:
        return None
    batches = set()
    for x in value.args[1:3]:
        if x.prim is not prims.MERGE or x.args[0].prim is not prims.EXPAND:
            return None
        axes, own = ([n for n in shape if n != 1] for shape in (x.args[0].shape, x.shape[-2:]))
        count = len(axes) - len(own)
        batches.add(tuple(axes[:count]) if axes[count:] == own else None)
    return batches.pop() if len(batches) == 1 else None


def _unscaled(x: Expr) -> tuple[Expr, float]:
    """Split `x` into a value and a constant factor, which is 1 if `x` is not such a product."""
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


def _is_scalar(x: Expr) -> bool:
    return all(n == 1 for n in p.viewed(x).shape)


def _unmasked(x: Expr) -> tuple[Expr, list[Expr], bool]:
    """Split masked scores into the scores, any mask, and whether that fills or is added."""
    if x.prim is prims.WHERE and not x.tracked:  # The backward kernel only knows how to add.
        test, first, second = x.args
        if (fill := _number(first)) and not math.isnan(fill):
            return second, [_chosen(test, fill, 0, x.dtype)], True
        if (fill := _number(second)) and not math.isnan(fill):
            return first, [_chosen(test, 0, fill, x.dtype)], True
    masks: list[Expr] = []
    while _unscaled(x)[0] is x and x.prim is prims.ADD and not x.args[1].tracked:
        x, masks = x.args[0], [x.args[1], *masks]
    if len(masks) > 1:
        masks = [p.broadcast(functools.reduce(operator.add, map(_compact, masks)), x.shape)]
    return x, masks, False


def _chosen(test: Expr, if_true: float, if_false: float, dtype: str) -> Expr:
    small = _compact(test)
    options = (p.const(number, dtype, small.shape) for number in (if_true, if_false))
    return p.broadcast(p.where(small, *options), test.shape)


def _compact(x: Expr) -> Expr:
    """A mask before it was broadcast to all the heads and queries."""
    return x.args[0] if x.prim is prims.EXPAND else x


def _attention(weights: Expr, v: Expr) -> Expr | None:
    """The `attention` primitive for `weights @ v`, or None if `weights` is no softmax of scores."""
    if weights.prim is not prims.CUSTOM or weights.attrs_as(Composite).pattern != Softmax(-1):
        return None
    if v.tracked and not weights.tracked:  # Only the plain product has a second gradient then.
        return None
    scores, mask, fills = _unmasked(weights.args[1])
    scores, scale = _unscaled(scores)
    factor = None
    if scores.prim in (prims.MUL, prims.DIV) and not scores.tracked and _is_scalar(scores.args[1]):
        scores, factor = scores.args[0], scores
    if scores.prim is not prims.MATMUL:
        return None
    q, k = scores.args[0], p.transposed(scores.args[1])  # A scale of q may prevent an overflow.
    if factor:  # It is known only at run time, so it goes into q.
        number = p.reshape(p.viewed(factor.args[1]), ())
        q = q * number if factor.prim is prims.MUL else q / number
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    shape = (*q.shape[:-1], v.shape[-1])
    return Expr(prims.ATTENTION, (q, k, v, *mask), shape, v.dtype, Attention(scale, fills))
