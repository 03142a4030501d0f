"""Fusion: decides which values are stored in memory, and which of those share a loop.

A stored value is a *root*. Every other value is computed again inside each loop that needs it, and
exists only in registers. For a softmax over rows, with `y` as the output:

    before:  m = max(x)     d = x - m     e = exp(d)     s = sum(e)     y = e / s

    after:   loop 1:  m = max(x)
             loop 2:  e = exp(x - m),  s = sum(e)
             loop 3:  y = e / s

`choose_roots` stores `m` and `s` because they are reductions, and `e` because two loops read it and
it is costly. It fuses `d` into its only reader. `group_roots` then puts `e` and `s` in one loop,
since `s` reads `e` only at the index where it has just been computed. `tiling` later runs all three
loops on a few rows at a time.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sotjit.graph.dtypes import HALVES
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.primitives import Kind

_INLINE_KINDS = (Kind.POINTWISE, Kind.VIEW, Kind.FORMULA)
# The primitives whose elements a loop can compute one by one, wherever it needs them.
_INLINE = {prims.GATHER, *(prim for prim in prims.TABLE.values() if prim.kind in _INLINE_KINDS)}
_OVER_ARGUMENT = (Kind.REDUCTION, Kind.MERGE)  # Their loops run over their argument.

# Costs are about cycles for each vector. A shared value is recomputed if it is at most _CHEAP.
_LOAD, _CHEAP = 4, 8
# A huge value is recomputed at a higher cost, to lower peak memory. This is not in `Tuning`, since
# the passes that choose residuals and half-precision storage rely on it, and know no target.
_HUGE_BYTES, _CHEAP_IF_HUGE = 2**24, 14
_COSTS = {prims.CONST: 0, prims.DIV: 4, prims.SQRT: 4, prims.GATHER: _LOAD}
_COSTS |= {prims.FMOD: 50, prims.QUOTIENT: 50}
_COSTS |= {prim: 12 for prim in prims.TABLE.values() if prim.transcendental}
_COSTS |= {prim: 0 for prim in prims.TABLE.values() if prim.kind is Kind.VIEW}
# Registers run out in long kernels, and LLVM's time grows faster than their length.
_LONGEST, _MOST_ROOTS = 120, 8
_WORTH_FREEING = 2**18  # Bytes.


def _addressed(value: Expr) -> Sequence[Expr]:
    """The arguments that `value` reads by address, which must be stored and cannot be fused."""
    if value.kind in (Kind.COMPOUND, Kind.CHECK):
        return value.args
    return value.args[:1] if value.prim is prims.GATHER else ()


def _follows_product(value: Expr) -> bool:
    products = prims.MATMUL, prims.PACKED_MATMUL
    return value.kind is Kind.POINTWISE and any(arg.prim in products for arg in value.args)


def is_broadcast(value: Expr) -> bool:
    """Whether `value` is an `expand` that repeats the elements of its argument."""
    return value.prim is prims.EXPAND and value.count > value.args[0].count


class _Liveness:
    """Estimates the memory that fusing a value would keep alive.

    A fused value is computed only when its reader is, so the roots that it loads live until then.
    """

    def __init__(self, order: Sequence[Expr], roots: Container[Expr], persistent: Container[Expr]):
        self.roots, self.held = roots, dict[Expr, frozenset[Expr]]()
        self.transient = {x for x in order if x not in persistent and x.kind is not Kind.DATA}
        allocated = itertools.accumulate(x.nbytes if x in roots else 0 for x in order)
        self.allocated = dict(zip(order, allocated))  # The bytes of all roots up to each value.
        self.allocated_at_use: dict[Expr, int] = {}
        for value in reversed(order):
            before = self.allocated[value] - (value.nbytes if value in roots else 0)
            at = self.allocated_at_use.get(value, before) if value.kind is Kind.VIEW else before
            for arg in value.args:
                self.allocated_at_use[arg] = max(self.allocated_at_use.get(arg, 0), at)

    def keeps_too_much_alive(self, value: Expr) -> bool:
        """Whether storing `value` at once would lower peak memory. Call it on arguments first.

        It would if the temporaries that the value loads are much larger than it is, and much else
        is allocated before its last reader runs.
        """
        loaded = (arg for arg in value.args if arg in self.roots and arg in self.transient)
        others = (self.held[arg] for arg in value.args if arg not in self.roots)
        held = self.held[value] = frozenset(loaded).union(*others)
        size = sum(x.nbytes for x in held)
        large = size >= _WORTH_FREEING or any(Sym in map(type, x.shape) for x in held)
        meanwhile = self.allocated_at_use.get(value, 0) - self.allocated[value]
        return large and size > 1.5 * value.nbytes and meanwhile >= size / 4


def choose_roots(
    order: Sequence[Expr], forced: Iterable[Expr], stored: Container[Expr]
) -> set[Expr]:
    """The values to store in memory. `order` lists all values, arguments first.

    The roots are the `forced` values, those already `stored`, and those that a loop cannot compute
    element by element or that are read by address or broadcast. So is a value that is costly and
    has several readers, makes a loop too long, or would keep too much memory alive.
    """
    forced = list(forced)
    roots = {*forced, *(value for value in order if value in stored or value.prim not in _INLINE)}
    roots.update(value for value in order if value.prim is prims.CAST and value.dtype in HALVES)
    computed = [value for value in order if value not in stored]
    merged = collections.Counter(x.args[0] for x in computed if x.prim is prims.MERGE)
    roots.update(x for x, count in merged.items() if count > 1 and x.kind is Kind.POINTWISE)
    # Stored, a kernel's epilogue costs nothing, and the merges of its slices may be views.
    sliced = collections.Counter(p.viewed(x) for x in merged if x.kind is Kind.VIEW)
    roots.update(x for x, count in sliced.items() if count > 1 and _follows_product(x))
    for value in computed:
        roots.update(map(p.viewed, _addressed(value)))
        if is_broadcast(value) and (source := p.viewed(value)).args:
            roots.add(source)

    consumer: dict[Expr, Expr | None] = {}  # The one place that would compute a value, or None.
    for value in reversed(computed):
        place = value if value in roots else consumer.get(value)
        if value.kind is not Kind.VIEW:
            place = place or value
        elif place:
            place = value  # Through a view, other elements are needed than without it.
        for arg in value.args:
            consumer[arg] = place if consumer.get(arg, place) is place else None

    cost: dict[Expr, int] = {}
    length: dict[Expr, int] = {}
    liveness = _Liveness(computed, roots, set(forced))
    for value in order:
        if value not in roots:
            args = set(value.args)
            cost[value] = _COSTS.get(value.prim, 1) + sum(cost[arg] for arg in args)
            cost[value] = 1 if is_broadcast(value) else cost[value]
            if value.prim is prims.GATHER and is_broadcast(value.args[1]):
                cost[value] -= _LOAD  # It loads whole vectors from a row, as if that were stored.
            length[value] = 1 + sum(length[arg] for arg in args)
            cheap = _CHEAP if value.nbytes < _HUGE_BYTES else _CHEAP_IF_HUGE
            shared = consumer.get(value, value) is None and cost[value] > cheap
            late = liveness.keeps_too_much_alive(value)
            if value.kind is Kind.VIEW or not (shared or late or length[value] > _LONGEST):
                continue
            roots.add(value)
        cost[value], length[value] = _LOAD, 1
    return roots


def reads(value: Expr, roots: Container[Expr]) -> Iterator[tuple[Expr, bool]]:
    """Yield each root that computing `value` loads, and whether it is read at the same index."""
    stack, seen = [(value, True)], set()
    while stack:
        inner, aligned = stack.pop()
        for arg in inner.args:
            entry = arg, aligned and inner.kind is not Kind.VIEW and arg not in _addressed(inner)
            if entry not in seen:
                seen.add(entry)
                if arg in roots:
                    yield entry
                else:
                    stack.append(entry)


@dataclass(eq=False)
class Group:
    """Roots that one loop computes together, or a single root that no plain loop computes."""

    position: int
    nest: object  # Roots with one domain and order of axes can share a loop. None is no loop.
    roots: list[Expr] = field(default_factory=list)
    reads: set[Expr] = field(default_factory=set)


def domain(root: Expr) -> ExprShape:
    """The shape that the root's loop runs over. For a reduction, that is its argument's shape."""
    return root.args[0].shape if root.kind in _OVER_ARGUMENT else root.shape


def group_roots(
    computed: Sequence[Expr],
    roots: Collection[Expr],
    aliases: dict[Expr, Expr],
    axis_order: Callable[[Expr], object],
) -> list[Group]:
    """Divide the `computed` roots into groups that each share a loop, in the order of running.

    A root joins the loop that makes one of its inputs, or one that loads the same input. That loop
    must have the same domain and axis order, and run no earlier than all that the root reads.
    """
    groups: list[Group] = []
    group_of: dict[Expr, Group] = {}
    last_reader: dict[Expr, Group] = {}
    for root in computed:
        loads = [
            (aliases.get(x, x), aligned and x not in aliases) for x, aligned in reads(root, roots)
        ]
        looped = root.prim in _INLINE or root.kind in _OVER_ARGUMENT
        nest = (domain(root), axis_order(root)) if looped else None
        sources = [group_of[x] for x, _ in loads if x in group_of]
        earliest = max((source.position for source in sources), default=-1)
        siblings = [last_reader[x] for x, aligned in loads if aligned and x in last_reader]
        options = (
            group
            for group in sources + siblings
            if nest is not None
            and group.nest == nest
            and group.position >= earliest
            and len(group.roots) < _MOST_ROOTS
            and all(
                aligned and x.prim in _INLINE for x, aligned in loads if group_of.get(x) is group
            )
        )
        group = next(options, None) or Group(len(groups), nest)
        if not group.roots:
            groups.append(group)
        group.roots.append(root)
        group.reads.update(x for x, _ in loads if group_of.get(x) is not group)
        group_of[root] = group
        last_reader.update((x, group) for x, aligned in loads if aligned)
    return groups
