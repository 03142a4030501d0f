"""Compiles the backward passes that Paddle's autograd asks of a gradient boundary.

A pass starts from *residuals*: the tensors that eager's ops keep, and the blocks that earlier
programs have saved. It computes only the wanted gradients, and each set of those is compiled when
it first runs.

Under `create_graph` a pass is one more forward program. It saves a block of its own, and each of
its gradients is a gradient boundary whose residuals are all those so far. For `y = tanh(x - m)`:

    forward        y = tanh(x - m)          keeps y
    first order    dx = g * (1 - y * y)     reads y, keeps g
    second order   dy = -2 * h * g * y      reads y and g

So no order computes the forward pass again, or sees what has been written to `m` since.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from sotjit.backends import lazy_compiles
from sotjit.backends.native import build_program, cache
from sotjit.backends.native.autograd import rematerialize
from sotjit.backends.native.autograd.eager_tape import EagerTape
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Sym
from sotjit.host import locks
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.autograd.bridge import Backward, Bridge, Places
from sotjit.prims import autodiff, verifier
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Coupling, Lineage
from sotjit.prims.passes.simplify import Simplifier
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

_MOST_PARTIAL_PASSES = 8  # Further ones, as in a loop over parameters, compute every gradient.


@dataclass(frozen=True)
class SegmentContext:
    """What all the backward passes of one segment share."""

    symbols: Sequence[Sym]
    target: Target
    lineage: Lineage
    coupled: Mapping[Expr, Coupling[Expr]]  # As in `Computation`.

    @locks.cached_property
    def simplify(self) -> Simplifier:
        return Simplifier(self.lineage)


@dataclass(frozen=True)
class Residuals:
    """What a backward pass may read, by place. Its values are final, with no markers."""

    tensors: Mapping[Expr, int]
    blocks: Mapping[int, Mapping[Expr, Access]]
    computed: Set[Expr]  # By the programs so far. Any of these that is needed can be had again.
    named: Set[Expr]  # Those that eager would not compute again, if a tensor has changed.

    @property
    def stored(self) -> set[Expr]:
        return set(self.tensors).union(*self.blocks.values())

    @property
    def places(self) -> list[int]:
        return [*self.tensors.values(), *self.blocks]

    def read_by(self, values: Iterable[Expr]) -> Residuals:
        read = set(reachable(values, self.stored))
        tensors = {x: place for x, place in self.tensors.items() if x in read}
        blocks = {place: x for place, x in self.blocks.items() if not read.isdisjoint(x)}
        return replace(self, tensors=tensors, blocks=blocks)


@dataclass(frozen=True)
class GradientBoundary:
    """A differentiable result. Its values have their markers, which gradients need."""

    context: SegmentContext
    place: int
    result: Expr
    seed: Expr
    ends: Mapping[Expr, int]  # The values that are other nodes for Paddle's autograd.
    upstream: Mapping[int, Expr]  # Those that get a gradient, in the order of `Bridge`.
    residuals: Residuals
    free_place: int  # No tensor has this or a later one.
    zeros: Sequence[Expr] = ()  # Eager also gives these values a gradient, of zeros.
    earlier_seed: Expr | None = None  # That of the pass whose gradient this is.
    kept: Set[int] = frozenset()  # What eager checks on the way to that seed.
    # These are known only for the results of a forward pass.
    tape: EagerTape | None = None
    gradients: Mapping[int, Expr] = field(default_factory=dict)
    final_gradients: Mapping[int, Expr] = field(default_factory=dict)
    # Another compile of the segment may lay out what it saves in another way.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def bridge(self) -> Bridge:
        tape, held = self.tape, set(self.residuals.places)
        compiled, watched = _BackwardCache(self), functools.cache(self._watched)
        held.update(tape.watchers if tape else self.kept)
        copied = tape.copied if tape else ()
        return Bridge(self.place, [*self.upstream], held, compiled.get, watched, copied)

    @lazy_compiles.timed()
    def _watched(self, wanted: Places) -> Collection[int]:
        read = self.residuals.read_by(self._final(wanted)).tensors.values()
        if self.tape:
            return {*read, *self.tape.watched(wanted)}
        reaches_seed = any(self.upstream[place] is self.earlier_seed for place in wanted)
        return {*read, *(self.kept if reaches_seed else ())}

    def _differentiate(self, wanted: Places) -> list[Expr]:
        if self.gradients:
            return [self.gradients[place] for place in wanted]
        ends = [self.upstream[place] for place in wanted]
        found = autodiff.differentiate({self.result: self.seed}, self.ends, ends)
        return [found.get(x) or p.const(0, x.dtype, x.shape) for x in ends]

    def _final(self, wanted: Places) -> list[Expr]:
        if self.final_gradients:
            return [self.final_gradients[place] for place in wanted]
        return self.context.simplify(self._differentiate(wanted))

    def _build(
        self, results: Sequence[Expr], residuals: Residuals, save: Sequence[Expr] = ()
    ) -> build_program.BuiltProgram:
        if verifier.is_enabled():
            verifier.verify_values([*results, *save], {self.seed, *residuals.stored}, "simplify")
        inputs, saved = [self.seed, *residuals.tensors], [*residuals.blocks.values()]
        symbols, target, blocks = self.context.symbols, self.context.target, [save] if save else []
        return build_program.build(inputs, results, symbols, target, save=blocks, saved=saved)

    def plain(self, wanted: Places) -> Backward:
        results, key = self._final(wanted), cache.key_of(self.key, wanted)
        residuals = self.residuals.read_by(results)
        if not (self.tape and (executable := cache.load(key))):
            executable = self._build(results, residuals).executable
            if self.tape:
                cache.save(key, executable)
        return Backward(load(executable), residuals.places)

    def differentiable(self, wanted: Places) -> Backward:
        simplify, before, first = self.context.simplify, self.residuals, self.free_place
        gradients, ends = self._differentiate(wanted), {**self.ends, self.seed: first}
        results = simplify(gradients)
        tensors, stored = {**before.tensors, self.seed: first}, {*before.stored, self.seed}
        own = set(reachable(results, before.computed)) - before.computed - stored
        named = before.named | _from_seed(self.seed, own)
        later = simplify(autodiff.lookahead(gradients, ends))
        save = rematerialize.saved_by_backward(results, later, own, stored, tensors, named)
        read = before.read_by([*results, *save])
        built = self._build(results, read, save)
        made = range(first + 1, first + 1 + len(results) + len(built.blocks))
        blocks = {**before.blocks, **dict(zip(made[len(results) :], built.blocks))}
        after = Residuals(tensors, blocks, before.computed | own, named).read_by(later)
        # Eager keeps a result with its history, so a higher order passes the result's own node.
        keeps_result = self.tape is not None and self.place in self.tape.watchers

        @functools.cache
        @lazy_compiles.timed()
        def bridges(has_result: bool) -> list[Bridge]:
            stops = ends | {self.result: self.place} if has_result else ends
            each = zip(wanted, self._zeros(wanted), gradients, made)
            return [self._next(*one, stops, after, made.stop).bridge() for one in each]

        reads = sorted({*before.places, *self.upstream, *(self.tape.watchers if self.tape else ())})
        forward = load(built.executable)

        def run(seed: Any, *args: Any) -> list[Any]:
            found, symbols = dict(zip(reads, args)), args[len(reads) :]
            found[first] = seed
            found.update(zip(made, forward(seed, *(found[k] for k in read.places), *symbols)))
            has_result = keeps_result and not found[self.place].stop_gradient
            bridge.attach(bridges(has_result), found, symbols)
            return [found[place] for place in made[: len(results)]]

        return Backward(run, reads)

    def _next(
        self,
        end: int,
        zeros: list[Expr],
        gradient: Expr,
        place: int,
        ends: Mapping[Expr, int],
        residuals: Residuals,
        free_place: int,
    ) -> GradientBoundary:
        """The boundary that is the gradient of one end."""
        if self.earlier_seed in autodiff.tape_of([gradient, *zeros], ends):
            zeros += self.zeros  # It has the earlier pass in its history.
        reached = (x for x in autodiff.tape_of([gradient, *zeros], ends) if x in ends and x.tracked)
        found = {ends[x]: x for x in reached}
        order = dict.fromkeys([*self.upstream, self.place, self.free_place])
        upstream = {k: found[k] for k in order if k in found}
        seed = p.parameter(gradient.shape, gradient.dtype, tracked=True)
        known = self.context, place, gradient, seed, ends, upstream, residuals, free_place
        kept = self.tape.watched_again(end) if self.tape else set()
        return GradientBoundary(*known, zeros=zeros, earlier_seed=self.seed, kept=kept)

    def _zeros(self, wanted: Places) -> Iterator[list[Expr]]:
        """What each of eager's gradients has in its history, even if it does not depend on it.

        That is the seed, the operands of some ops on the way, and all that multiplied any zeros.
        """
        ends = [self.upstream[place] for place in wanted]
        seeds = {x: p.const(0, x.dtype, x.shape) for x in self.zeros}
        of_zeros = autodiff.differentiate(seeds, self.ends, ends)
        passed = set(autodiff.path_to(ends, [self.result, *seeds], self.ends))
        coupled = {
            value: operands
            for value, (operands, is_certain) in self.context.coupled.items()
            if value not in self.ends
            and (is_certain or all(p.viewed(x) in passed for x in operands))
        }
        for end in ends:
            path = autodiff.path_to([end], [self.result], self.ends)
            found = [self.seed] * bool(path) + ([of_zeros[end]] if end in of_zeros else [])
            for value in (*path, *autodiff.path_to([end], seeds, self.ends)):
                found += coupled.get(value, ())
            yield [value for value in dict.fromkeys(found) if value.tracked]


def _from_seed(seed: Expr, values: Set[Expr]) -> set[Expr]:
    """Those that count as results of eager's gradient ops."""
    found = {seed}
    for value in sorted(values, key=lambda value: value.serial):
        if not found.isdisjoint(value.args):
            found.add(value)
    return {value for value in found if value.kind is not Kind.VIEW}


class _BackwardCache:
    """The backward passes of one boundary that have been asked for."""

    def __init__(self, of: GradientBoundary) -> None:
        self.boundary, self.all = of, tuple(sorted(of.upstream))
        self.known: dict[tuple[Places, bool], Backward] = {}

    def get(self, wanted: Places, create_graph: bool) -> Backward:
        if found := self.known.get((wanted, create_graph)):
            return found
        if len(self.known) >= _MOST_PARTIAL_PASSES and wanted != self.all:
            return bridge.select(self.get(self.all, create_graph), self.all, wanted)
        compile_pass: Callable[[Places], Backward]
        compile_pass = self.boundary.differentiable if create_graph else self.boundary.plain
        with lazy_compiles.timed():
            return self.known.setdefault((wanted, create_graph), compile_pass(wanted))
