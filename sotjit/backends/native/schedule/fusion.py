"""Decides which values are kept in memory, and which of those share a loop.

A value in memory is a root. Every other value is recomputed inside each loop that needs it.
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
# A value of more bytes than a cache holds costs more to store, in time and in peak memory.
_UNCACHED, _CHEAP_IF_UNCACHED = 2**24, 14
_COSTS = {prims.CONST: 0, prims.DIV: 4, prims.SQRT: 4, prims.GATHER: _LOAD}
_COSTS |= {prims.FMOD: 50, prims.QUOTIENT: 50}
_COSTS |= {prim: 12 for prim in prims.TABLE.values() if prim.transcendental}
_COSTS |= {prim: 0 for prim in prims.TABLE.values() if prim.kind is Kind.VIEW}
# Registers run out in long kernels, and LLVM's time grows faster than their length.
_LONGEST, _MOST_ROOTS = 120, 8
_WORTH_FREEING = 2**18  # Bytes.


def _addressed(value: Expr) -> Sequence[Expr]:
    """The arguments that must be in memory, under any views."""
    if value.kind in (Kind.COMPOUND, Kind.CHECK):
        return value.args
    return value.args[:1] if value.prim is prims.GATHER else ()


def spreads(value: Expr) -> bool:
    return value.prim is prims.EXPAND and value.count > value.args[0].count


class _Waits:
    """A value that is computed only where it is used keeps all that it reads alive until then."""

    def __init__(self, order: Sequence[Expr], roots: Container[Expr], lasting: Container[Expr]):
        self.roots, self.held = roots, dict[Expr, frozenset[Expr]]()
        self.passing = {x for x in order if x not in lasting and x.kind is not Kind.DATA}
        made = itertools.accumulate(x.nbytes if x in roots else 0 for x in order)
        self.made = dict(zip(order, made))  # The bytes of all roots up to each value.
        self.made_at_use: dict[Expr, int] = {}
        for value in reversed(order):
            before = self.made[value] - (value.nbytes if value in roots else 0)
            at = self.made_at_use.get(value, before) if value.kind is Kind.VIEW else before
            for arg in value.args:
                self.made_at_use[arg] = max(self.made_at_use.get(arg, 0), at)

    def too_long(self, value: Expr) -> bool:
        """Whether to compute it at once, as that frees memory before much more is taken."""
        loaded = (arg for arg in value.args if arg in self.roots and arg in self.passing)
        others = (self.held[arg] for arg in value.args if arg not in self.roots)
        held = self.held[value] = frozenset(loaded).union(*others)
        size = sum(x.nbytes for x in held)
        large = size >= _WORTH_FREEING or any(Sym in map(type, x.shape) for x in held)
        meanwhile = self.made_at_use.get(value, 0) - self.made[value]
        return large and size > 1.5 * value.nbytes and meanwhile >= size / 4


def choose_roots(
    order: Sequence[Expr], forced: Iterable[Expr], stored: Container[Expr]
) -> set[Expr]:
    """`order` has arguments first. The `stored` values are in memory already."""
    forced = list(forced)
    roots = {*forced, *(value for value in order if value in stored or value.prim not in _INLINE)}
    roots.update(value for value in order if value.prim is prims.CAST and value.dtype in HALVES)
    computed = [value for value in order if value not in stored]
    merged = collections.Counter(x.args[0] for x in computed if x.prim is prims.MERGE)
    roots.update(x for x, count in merged.items() if count > 1 and x.kind is Kind.POINTWISE)
    for value in computed:
        roots.update(map(p.viewed, _addressed(value)))
        if spreads(value) and (source := p.viewed(value)).args:
            roots.add(source)

    user: dict[Expr, Expr | None] = {}  # The one place that would compute a value, or None.
    for value in reversed(computed):
        place = value if value in roots else user.get(value)
        if value.kind is not Kind.VIEW:
            place = place or value
        elif place:
            place = value  # Through a view, other elements are needed than without it.
        for arg in value.args:
            user[arg] = place if user.get(arg, place) is place else None

    cost: dict[Expr, int] = {}
    length: dict[Expr, int] = {}
    waits = _Waits(computed, roots, set(forced))
    for value in order:
        if value not in roots:
            args = set(value.args)
            cost[value] = _COSTS.get(value.prim, 1) + sum(cost[arg] for arg in args)
            cost[value] = 1 if spreads(value) else cost[value]
            length[value] = 1 + sum(length[arg] for arg in args)
            cheap = _CHEAP if value.nbytes < _UNCACHED else _CHEAP_IF_UNCACHED
            shared = user.get(value, value) is None and cost[value] > cheap
            late = waits.too_long(value)
            if value.kind is Kind.VIEW or not (shared or late or length[value] > _LONGEST):
                continue
            roots.add(value)
        cost[value], length[value] = _LOAD, 1
    return roots


def reads(value: Expr, roots: Container[Expr]) -> Iterator[tuple[Expr, bool]]:
    """The roots that computing a value loads, each with whether only at the value's own index."""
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
    """Roots that one loop computes, or a single root that needs steps of its own."""

    position: int
    nest: object  # Roots with one domain and order of axes can share a loop. None is no loop.
    roots: list[Expr] = field(default_factory=list)
    reads: set[Expr] = field(default_factory=set)


def domain(root: Expr) -> ExprShape:
    """What the root's loop runs over."""
    return root.args[0].shape if root.kind in _OVER_ARGUMENT else root.shape


def group_roots(
    computed: Sequence[Expr],
    roots: Collection[Expr],
    aliases: dict[Expr, Expr],
    axis_order: Callable[[Expr], object],
) -> list[Group]:
    """Each root joins the last loop that it depends on, or a later one that loads the same."""
    groups: list[Group] = []
    home: dict[Expr, Group] = {}
    last_reader: dict[Expr, Group] = {}
    for root in computed:
        loads = [
            (aliases.get(x, x), aligned and x not in aliases) for x, aligned in reads(root, roots)
        ]
        looped = root.prim in _INLINE or root.kind in _OVER_ARGUMENT
        nest = (domain(root), axis_order(root)) if looped else None
        sources = [home[x] for x, _ in loads if x in home]
        earliest = max((source.position for source in sources), default=-1)
        siblings = [last_reader[x] for x, aligned in loads if aligned and x in last_reader]
        options = (
            group
            for group in sources + siblings
            if nest is not None
            and group.nest == nest
            and group.position >= earliest
            and len(group.roots) < _MOST_ROOTS
            and all(aligned and x.prim in _INLINE for x, aligned in loads if home.get(x) is group)
        )
        group = next(options, None) or Group(len(groups), nest)
        if not group.roots:
            groups.append(group)
        group.roots.append(root)
        group.reads.update(x for x, _ in loads if home.get(x) is not group)
        home[root] = group
        last_reader.update((x, group) for x, aligned in loads if aligned)
    return groups
