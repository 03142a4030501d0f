"""Fuses the growth of a key-value cache into the attention that reads it.

    before:  k = concat(old_k, new_k);  v = concat(old_v, new_v);  out = attention(q, k, v)
    after:   out, k, v = cached_attention(q, old_k, old_v, new_k, new_v)

The old cache is then read once, and not once to copy it and again to attend to it. Attention may
see the caches through views that transpose them, split them into heads or repeat those.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sotjit.graph.sizes import Size, Sym
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import (
    Attention,
    Box,
    CachedAttention,
    Parts,
    Permutation,
    Regrouping,
    ResultNumber,
)
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.traversal import reachable

_WIDEST_HEAD = 256  # The decoding kernel unrolls its loops along a head.
_Step = tuple[int | None, Size]  # See `CachedAttention.axes`.


def may_decode(q: Sequence[Size], v: Sequence[Size]) -> bool:
    """Whether attention with operands of these shapes may have one query, in usual heads."""
    may_be_one = q[-2] == 1 or isinstance(q[-2], Sym)
    return may_be_one and all(isinstance(n, int) and n <= _WIDEST_HEAD for n in (q[-1], v[-1]))


def fuse_cache_growth(computation: Computation) -> Computation:
    """Replace each attention to caches that have just grown by `cached_attention`."""
    attentions = [x for x in reachable(computation.results) if x.prim is prims.ATTENTION]
    if computation.gradients or not attentions:
        return computation
    outputs = set(computation.output_values)
    readers = computation.uses() - Counter(computation.output_values)
    growths: dict[Expr, tuple[_Step, ...]] = {}
    for value in attentions:
        q, k, v, *_ = value.args
        if may_decode(q.shape, v.shape) and {p.viewed(k), p.viewed(v)} <= outputs:
            if (axes := _view_of_growth(k, readers)) and axes == _view_of_growth(v, readers):
                growths[value] = axes
    grown: dict[Expr, Expr] = {}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value not in growths:
            return None
        (q, k, v, *mask), attrs = (
            args,
            CachedAttention(value.attrs_as(Attention), growths[value]),
        )
        caches = p.viewed(k), p.viewed(v)
        olds, news = zip(*(cache.args for cache in caches))
        operands = q, *olds, *news, *mask
        fused = Expr(prims.CACHED_ATTENTION, operands, value.shape, value.dtype, attrs)
        for number, x in enumerate(caches):
            grown[x] = Expr(prims.EXTRA_RESULT, [fused], x.shape, x.dtype, ResultNumber(number))
        return fused

    if not growths:
        return computation
    new = computation.rewritten(rule)
    return replace(new, values={var: grown.get(x, x) for var, x in new.values.items()})


def _view_of_growth(view: Expr, readers: Counter[Expr]) -> tuple[_Step, ...] | None:
    """How `view` shows all of a concatenation of two parts along its rows, which only it reads."""
    x, axes = view, tuple[_Step, ...]((k, 1) for k in range(view.rank))
    while readers[x] == 1 and x.prim in (prims.PERMUTE, prims.EXPAND, prims.SPLIT):
        x, axes = x.args[0], tuple(_in_argument(x, *step) for step in axes)
    if readers[x] != 1 or x.prim is not prims.ASSEMBLE or len(x.args) != 2:
        return None
    (rows, row_step), columns = axes[-2:]
    if x.attrs_as(Parts).overlap != "disjoint" or rows is None or columns != (x.rank - 1, 1):
        return None
    is_whole = row_step == 1 and view.shape[-2] == x.shape[rows]
    boxes = Box.along(x.rank), Box.along(x.rank, rows, x.args[0].shape[rows])
    return axes if is_whole and x.attrs_as(Parts).boxes == boxes else None


def _in_argument(view: Expr, axis: int | None, step: Size) -> _Step:
    """What a step along an axis of a view is in its argument."""
    if axis is None or view.shape[axis] == 1:
        return None, 1
    if view.prim is prims.PERMUTE:
        return view.attrs_as(Permutation).order[axis], step
    if view.prim is prims.EXPAND:
        return (None, 1) if view.args[0].shape[axis] == 1 else (axis, step)
    (old,), new = next(x for x in view.attrs_as(Regrouping).groups if axis in x.new)
    return old, step * math.prod(view.shape[k] for k in new[new.index(axis) + 1 :])
