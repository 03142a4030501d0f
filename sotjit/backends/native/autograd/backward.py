"""Compiles the backward passes that Paddle's autograd asks of a gradient boundary.

A backward pass starts from *residuals*: the tensors that eager's ops would save, and the blocks
that earlier executables have filled. It computes only the wanted gradients, and each set of those
is compiled when it first runs.

Under `create_graph`, a backward pass is compiled like a forward pass. It fills a residual block of
its own, and each of its gradients is a new boundary that may read all residuals so far. For `y =
tanh(x - m)`:

    forward        y = tanh(x - m)          saves y
    first order    dx = g * (1 - y * y)     reads y, saves g
    second order   dy = -2 * h * g * y      reads y and g

So no order computes the forward pass again, or sees what has been written to `m` since. Every order
checks `y` against the version that it had in the forward pass.
"""

from __future__ import annotations

import functools
import itertools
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
from sotjit.paddle_compat.autograd.bridge import Backward, Bridge, Indices
from sotjit.prims import autodiff, verifier
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Coupling, Lineage
from sotjit.prims.passes.simplify import Simplifier
from sotjit.prims.primitives import SUM, Kind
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
    """The saved tensors and residual blocks that a backward pass may read, with their indices.

    The values are simplified, so they have no autodiff markers.
    """

    tensors: Mapping[Expr, int]
    blocks: Mapping[int, Mapping[Expr, Access]]
    computed: Set[Expr]  # What the passes so far have computed. Each can be rematerialized.
    op_results: Set[Expr]  # Eager stores these, so they must not follow a later write.

    @property
    def stored(self) -> set[Expr]:
        return set(self.tensors).union(*self.blocks.values())

    @property
    def indices(self) -> list[int]:
        return [*self.tensors.values(), *self.blocks]

    def read_by(self, values: Iterable[Expr]) -> Residuals:
        """Return only the residuals that are needed to compute `values`."""
        read = set(reachable(values, self.stored))
        tensors = {x: index for x, index in self.tensors.items() if x in read}
        blocks = {index: x for index, x in self.blocks.items() if not read.isdisjoint(x)}
        return replace(self, tensors=tensors, blocks=blocks)


@dataclass(frozen=True)
class GradientBoundary:
    """A differentiable result of compiled code, with all that compiling its backward passes needs.

    `result` and `gradients` still have their autodiff markers, so they can be differentiated again.
    `final_gradients` are the same gradients after all passes. `seed` stands for the result's
    gradient.
    """

    context: SegmentContext
    index: int
    result: Expr
    seed: Expr
    stops: Mapping[Expr, int]  # Inputs and other boundaries, where autodiff stops, with indices.
    upstream: Mapping[int, Expr]  # The stops that get a gradient, in `Bridge.upstream`'s order.
    residuals: Residuals
    free_index: int  # The first index that no tensor of the call has.
    zeros: Sequence[Expr] = ()  # Eager also gives these values a gradient, of zeros.
    earlier_seed: Expr | None = None  # The seed of the backward pass that computed `result`.
    checked_before: Set[int] = frozenset()  # Eager checks their versions on the way to it.
    # These are known only for the results of a forward pass.
    tape: EagerTape | None = None
    gradients: Mapping[int, Expr] = field(default_factory=dict)
    final_gradients: Mapping[int, Expr] = field(default_factory=dict)
    # Another compile of the segment may lay out what it saves in another way.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def bridge(self) -> Bridge:
        tape, residuals = self.tape, set(self.residuals.indices)
        compiled, checked = _BackwardCache(self), functools.cache(self._version_checked)
        residuals.update(tape.version_checks if tape else self.checked_before)
        copied = tape.copied if tape else ()
        return Bridge(self.index, [*self.upstream], residuals, compiled.get, checked, copied)

    @lazy_compiles.timed()
    def _version_checked(self, wanted: Indices) -> Collection[int]:
        """The indices of the tensors that must be unchanged for the `wanted` gradients."""
        read = self.residuals.read_by(self._final(wanted)).tensors.values()
        if self.tape:
            return {*read, *self.tape.checked(wanted)}
        reaches_seed = any(self.upstream[index] is self.earlier_seed for index in wanted)
        return {*read, *(self.checked_before if reaches_seed else ())}

    def _differentiate(self, wanted: Indices) -> list[Expr]:
        if self.gradients:
            return [self.gradients[index] for index in wanted]
        wrt = [self.upstream[index] for index in wanted]
        found = autodiff.differentiate({self.result: self.seed}, self.stops, wrt)
        autodiff.keep_from_forward(found.values(), self.seed)
        return [found.get(x) or p.const(0, x.dtype, x.shape) for x in wrt]

    def _final(self, wanted: Indices) -> list[Expr]:
        if self.final_gradients:
            return [self.final_gradients[index] for index in wanted]
        return self.context.simplify(self._differentiate(wanted))

    def _build(
        self, results: Sequence[Expr], residuals: Residuals, save: Sequence[Expr] = ()
    ) -> build_program.BuiltProgram:
        if verifier.is_enabled():
            verifier.verify_values([*results, *save], {self.seed, *residuals.stored}, "simplify")
        inputs, saved = [self.seed, *residuals.tensors], [*residuals.blocks.values()]
        symbols, target, blocks = self.context.symbols, self.context.target, [save] if save else []
        return build_program.build(inputs, results, symbols, target, save=blocks, saved=saved)

    def compile_plain(self, wanted: Indices) -> Backward:
        """Compile a backward pass that returns the `wanted` gradients with no history."""
        results, key = self._final(wanted), cache.key_of(self.key, wanted)
        residuals = self.residuals.read_by(results)
        if not (self.tape and (executable := cache.load(key))):
            executable = self._build(results, residuals).executable
            if self.tape:
                cache.save(key, executable)
        return Backward(load(executable), residuals.indices)

    def compile_differentiable(self, wanted: Indices) -> Backward:
        """Compile a backward pass for `create_graph`, whose gradients are boundaries themselves."""
        simplify, before, first = self.context.simplify, self.residuals, self.free_index
        gradients, stops = self._differentiate(wanted), {**self.stops, self.seed: first}
        results = simplify(gradients)
        tensors, stored = {**before.tensors, self.seed: first}, {*before.stored, self.seed}
        own = set(reachable(results, before.computed)) - before.computed - stored
        seeded = autodiff.from_seed(self.seed, own)  # Eager's gradient ops store these.
        op_results = before.op_results | {x for x in seeded if x.kind is not Kind.VIEW}
        later = simplify(autodiff.lookahead(gradients, stops))
        save = rematerialize.saved_by_backward(results, later, own, stored, tensors, op_results)
        read = before.read_by([*results, *save])
        built = self._build(results, read, save)
        made = range(first + 1, first + 1 + len(results) + len(built.blocks))
        blocks = {**before.blocks, **dict(zip(made[len(results) :], built.blocks))}
        after = Residuals(tensors, blocks, before.computed | own, op_results).read_by(later)
        # Eager saves a result with its history, so higher orders use the result's own node.
        saves_result = self.tape is not None and self.index in self.tape.version_checks

        @functools.cache
        @lazy_compiles.timed()
        def bridges(has_result: bool) -> list[Bridge]:
            all_stops = stops | {self.result: self.index} if has_result else stops
            each = zip(wanted, self._zeros(wanted), gradients, made)
            return [
                self._boundary_of_gradient(*one, all_stops, after, made.stop).bridge()
                for one in each
            ]

        reads = sorted(
            {*before.indices, *self.upstream, *(self.tape.version_checks if self.tape else ())}
        )
        forward = load(built.executable)

        def run(seed: Any, *args: Any, inherited: bridge.SavedTensors) -> list[Any]:
            found, symbols = dict(zip(reads, args)), args[len(reads) :]
            found[first] = seed
            found.update(zip(made, forward(seed, *(found[k] for k in read.indices), *symbols)))
            has_result = saves_result and not found[self.index].stop_gradient
            bridge.attach(bridges(has_result), found, symbols, inherited)
            return [found[index] for index in made[: len(results)]]

        return Backward(run, reads, inherits=True)

    def _boundary_of_gradient(
        self,
        upstream_index: int,
        zeros: list[Expr],
        gradient: Expr,
        index: int,
        stops: Mapping[Expr, int],
        residuals: Residuals,
        free_index: int,
    ) -> GradientBoundary:
        """Return the boundary for `gradient`, which is that of the tensor at `upstream_index`."""
        if self.earlier_seed in autodiff.tape_of([gradient], stops):
            zeros += self.zeros  # It has the earlier pass in its history.
        reached = (
            x for x in autodiff.tape_of([gradient, *zeros], stops) if x in stops and x.tracked
        )
        found = {stops[x]: x for x in reached}
        order = dict.fromkeys([*self.upstream, self.index, self.free_index])
        upstream = {k: found[k] for k in order if k in found}
        seed = p.parameter(gradient.shape, gradient.dtype, tracked=True)
        known = self.context, index, gradient, seed, stops, upstream, residuals, free_index
        checked_before = self.tape.checked_at_second_order(upstream_index) if self.tape else set()
        return GradientBoundary(
            *known, zeros=zeros, earlier_seed=self.seed, checked_before=checked_before
        )

    def _zeros(self, wanted: Indices) -> Iterator[list[Expr]]:
        """For each wanted gradient, yield the values that eager would link into its history.

        The next order gives these a gradient of zeros, not None, even if nothing depends on them.
        They are the seed, the operands of some ops on the way, and all that multiplied earlier
        zeros.

        Eager computes both gradients of `a * b` in one node, so a history with `g * b` also has
        `g * a`, whose own gradient is zeros. They give `a` the gradient `0 * g`, through which the
        order after that reaches all of g's history. So such products are among the values too.
        """
        wrt = [self.upstream[index] for index in wanted]
        seeds = {x: p.const(0, x.dtype, x.shape) for x in self.zeros}
        of_zeros = autodiff.differentiate(seeds, self.stops, wrt)
        passed = set(autodiff.path_to(wrt, [self.result, *seeds], self.stops))
        coupled = self._coupled(passed, [(self.result, self.seed), *seeds.items()])
        for x in wrt:
            path = autodiff.path_to([x], [self.result], self.stops)
            found = [self.seed] * bool(path) + ([of_zeros[x]] if x in of_zeros else [])
            for value in (*path, *autodiff.path_to([x], seeds, self.stops)):
                found += coupled.get(value, ())
            yield [value for value in dict.fromkeys(found) if value.tracked]

    def _coupled(
        self, passed: Set[Expr], roots: Sequence[tuple[Expr, Expr]]
    ) -> dict[Expr, list[Expr]]:
        """For each op that a pass from `roots` has `passed`, the values that its node links."""
        linked, factors = dict[Expr, list[Expr]](), dict[Expr, Sequence[Expr]]()
        for value, (operands, is_certain, fills_zeros) in self.context.coupled.items():
            if value in passed and value not in self.stops:
                computes_all = all(p.viewed(x) in passed for x in operands)
                if is_certain or computes_all:
                    linked[value] = [*operands]
                if fills_zeros and computes_all:
                    factors[value] = operands
        # A gradient that has come through such a node has all of its operands in its history.
        through = [
            (x, p.broadcast(_total(other, x.dtype), x.shape))
            for operands in linked.values()
            for x, other in itertools.product(operands, repeat=2)
        ]
        for value, g in autodiff.gradients([*roots, *through], factors, self.stops).items():
            linked[value] += (_total(g, x.dtype) * _total(x, x.dtype) for x in factors[value])
        return linked


def _total(x: Expr, dtype: str) -> Expr:
    """A scalar with the history of `x`. It is never computed."""
    return p.cast(p.reshape(p.reduce(SUM, x, range(x.rank)), ()), dtype)


class _BackwardCache:
    """Compiles one boundary's backward passes on demand, by wanted gradients and `create_graph`."""

    def __init__(self, of: GradientBoundary) -> None:
        self.boundary, self.all = of, tuple(sorted(of.upstream))
        self.known: dict[tuple[Indices, bool], Backward] = {}

    def get(self, wanted: Indices, create_graph: bool) -> Backward:
        if found := self.known.get((wanted, create_graph)):
            return found
        if len(self.known) >= _MOST_PARTIAL_PASSES and wanted != self.all:
            return bridge.select(self.get(self.all, create_graph), self.all, wanted)
        compile_pass: Callable[[Indices], Backward]
        compile_pass = (
            self.boundary.compile_differentiable if create_graph else self.boundary.compile_plain
        )
        with lazy_compiles.timed():
            return self.known.setdefault((wanted, create_graph), compile_pass(wanted))
