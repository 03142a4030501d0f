"""Lowers and differentiates a loop's body, and compiles the four programs that run it.

| Program | It runs | It computes |
| --- | --- | --- |
| `before` | for each chunk | the rows and invariants that the turns read (batching.py) |
| `turn` | for each turn | the next carried tensors, a row of each stacked one, and residuals |
| `reverse turn` | for each turn, last first | the gradients of what the turn read |
| `after` | for each chunk, last first | the gradients of the loop's invariants |

The two that run for each turn have no outputs. They write into inputs, which move from turn to
turn (nesting.py). A program with nothing to do is None.

The gradient of a weight is a sum of thin products `x.T @ g` over the turns. A reverse turn only
stores its `g`, and `after` makes one product for the chunk. Likewise for an embedding's scatters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from sotjit.backends.native import build_program
from sotjit.backends.native.codegen.assemble import Routine
from sotjit.backends.native.loops.batching import Chunked
from sotjit.backends.native.partition.segments import lower_node
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Node, Var
from sotjit.graph.loops import Body
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Permutation
from sotjit.prims.build import Expr
from sotjit.prims.computation import Lineage
from sotjit.prims.gradient_accumulation import is_thin_product
from sotjit.prims.passes.simplify import Simplifier
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

Program: TypeAlias = Routine | None


class Forward(NamedTuple):
    """The programs of a loop's forward pass.

    `before` takes the invariants and the draws. It returns the turn's scanned tensors, its
    invariants that are `hoisted`, and residuals. These are *the chunk's tensors*.

    `turn` takes the carried tensors, places for the next ones, the rest of the turn's inputs, and
    places for a row of each stacked tensor and each residual.
    """

    before: Program
    turn: Program


class Reverse(NamedTuple):
    """The programs of one backward pass through a loop.

    `turn` takes the gradients of the next `carried` tensors, places for those of its own, a row of
    each stacked tensor's seed, the turn's scanned and invariant inputs, its residuals, places for
    `rows`, and the running `sums`.

    `after` takes the arguments of `before`, the chunk's tensors, the residuals and `rows` of all
    turns, the `sums` of hoisted invariants, and the running sums of the wanted invariants.
    """

    turn: Program
    after: Program
    carried: Sequence[int]
    rows: Sequence[Expr]
    sums: Sequence[Var]


class _Derived(NamedTuple):
    """A backward pass as primitives. Each dict maps an input to its new contents."""

    seeds: list[Expr]  # Of the carried tensors, and then of the stacked ones.
    carried: dict[int, Expr]
    rows: dict[Expr, Expr]  # For a value of the reverse turn, the input with all turns' values.
    sums: dict[Var, tuple[Expr, Expr]]  # For an invariant of the turn, its sum before and after.
    hoisted_sums: list[Expr]
    totals: dict[Expr, Expr]


def _parameter(var: Var) -> Expr:
    return p.parameter(var.meta.shape, var.meta.dtype, not var.meta.stop_gradient)


def _like(value: Expr) -> Expr:
    return p.parameter(value.shape, value.dtype)


def _inline(nodes: Sequence[Node], values: dict[Var, Expr], wanted: Iterable[Var]) -> list[Expr]:
    """Add the nodes' results to `values`, and return their checks. Raises `NotLowerable`."""
    used, checks = {*wanted, *(var for node in nodes for var in node.inputs)}, []
    for node in nodes:
        lowering = lower_node(node, used, False)
        p.require(lowering and not (node.writes or node.op.needs_strides))
        assert lowering
        made, own = lowering.inline({var: values[var] for var in lowering.operands})
        values |= made
        checks += own
    return checks


class LoopPrograms:
    """A loop's body as primitives. Making one raises `NotLowerable` if some node is not native.

    Operands and results are known by their positions in the body's `inputs` and `results`.
    """

    def __init__(self, body: Body, chunk: Chunked, target: Target) -> None:
        self.body, self.chunk, self.target = body, chunk, target
        turn, self.symbols = chunk.turn, body.symbols
        invariants = body.invariants
        self.hoisted = [var for var in turn.invariants if var not in invariants]
        self.outer = {var: _parameter(var) for var in invariants}
        self.outer |= {chunk.rows[var]: _parameter(chunk.rows[var]) for var in body.scanned}
        self.inner = {var: _parameter(var) for var in turn.inputs}
        of_chunk, of_turn = dict(self.outer), dict(self.inner)
        fed = {var: chunk.rows.get(var, var) for var in (*turn.scanned, *turn.invariants)}
        chunk_checks = _inline(chunk.nodes, of_chunk, fed.values())
        turn_checks = _inline(turn.nodes, of_turn, turn.results)
        self.fed = {var: of_chunk[whole] for var, whole in fed.items()}
        self.results = [of_turn[var] for var in turn.results]
        self.tracked = [k for k, x in enumerate(turn.results) if not x.meta.stop_gradient]

        self.simplify = Simplifier(Lineage({}, {}))
        self.chunk_values = self.simplify([self.fed[x] for x in (*turn.scanned, *self.hoisted)])
        self.chunk_checks, self.turn_checks = map(self.simplify, (chunk_checks, turn_checks))
        self.turn_values = self.simplify(self.results)
        self._stacks = {self.inner[x]: self._for_all_turns(self.inner[x]) for x in turn.scanned}
        self._stored = {*self.inner.values()} - {self.inner[x] for x in turn.carried}
        self.residuals: list[Expr] = []
        self.read: set[Expr] = set()  # The values and inputs that a backward pass may read.
        if self.tracked:
            self._choose_residuals()

    def _for_all_turns(self, value: Expr) -> Expr:
        return p.parameter((self.chunk.turns, *value.shape), value.dtype)

    @functools.cached_property
    def reached(self) -> dict[int, set[int]]:
        """For each differentiable result, the operands that its gradient can flow to."""
        carried = [self.inner[var] for var in self.body.carried]
        positions = {self.outer.get(var): k for k, var in enumerate(self.body.inputs)}
        positions |= {value: k for k, value in enumerate(carried)}
        fed = {self.inner[var]: value for var, value in self.fed.items()}
        found = {}
        for k in self.tracked:
            tape = [x for x in autodiff.tape_of([self.results[k]], ()) if x.tracked]
            tape += autodiff.tape_of([fed[x] for x in tape if x in fed], ())
            found[k] = {positions[x] for x in tape if x in positions and x.tracked}
        for _ in carried:
            for operands in found.values():
                operands.update(*(found.get(k, ()) for k in [*operands] if k < len(carried)))
        return found

    def _choose_residuals(self) -> None:
        """Save each forward value that the fullest backward pass reads, but for invariants."""
        everything = set[int]().union(*self.reached.values())
        computed = set(reachable([*self.turn_values, *self.inner.values()]))
        of_chunk = set(reachable([*self.chunk_values, *self.outer.values()]))
        forward = {x for x in computed | of_chunk if _reads_an_input(x)}
        derived = self._derive(self.tracked, everything, lambda x: x in forward)
        results = [*derived.carried.values(), *derived.rows, *derived.totals.values()]
        results += (new for _, new in derived.sums.values())
        read = [x for x in reachable(results, forward) if x in forward]
        read += self._stacks_read(derived)
        self.read = {self._in_memory(x) for x in read}
        ordered = sorted(self.read, key=lambda x: x.serial)
        self.residuals = [x for x in ordered if x in computed and x not in self._stored]
        own = {*self.chunk_values, *self.outer.values()}
        self.chunk_values += (x for x in ordered if x in of_chunk and x not in own)
        self._stacks |= {x: self._for_all_turns(x) for x in self.residuals if x not in self._stacks}

    def _stacks_read(self, derived: _Derived) -> list[Expr]:
        read = set(reachable(derived.totals.values()))
        return [x for x, stack in self._stacks.items() if stack in read]

    def _in_memory(self, value: Expr) -> Expr:
        """The value behind any views. A slice of an invariant is a copy, as eager's may be."""
        while value.kind is Kind.VIEW or value.prim.reshapes:
            base = p.viewed(value)
            is_given = base in self.outer.values() or (base in self._stored - self._stacks.keys())
            if value.prim is prims.SLICE and is_given:
                break
            value = value.args[0]
        return value

    def _derive(
        self, seeded: Collection[int], wanted: Set[int], is_forward: Callable[[Expr], bool]
    ) -> _Derived:
        turn, count = self.chunk.turn, len(self.body.carried)
        live = {*seeded}.union(*({x for x in self.reached[k] if x < count} for k in seeded))
        carried = [k for k in sorted(live) if k < count and wanted & {k, *self.reached[k]}]
        sources = [*carried, *(k for k in sorted(seeded) if k >= count)]
        seeds = [_like(self.results[k]) for k in sources]
        operands = [x for k, x in enumerate(self.body.inputs) if k in wanted and k >= count]
        ends = {self.outer[var] for var in operands}
        fed = [var for var, x in self.fed.items() if autodiff.path_to(ends, [x], ())]
        before = [self.inner[self.body.inputs[k]] for k in carried]
        roots = [(self.results[k], seed) for k, seed in zip(sources, seeds)]
        marked = autodiff.gradients(roots, [*before, *map(self.inner.__getitem__, fed)], ())
        found = dict(zip(marked, self.simplify([*marked.values()])))
        nexts = [found.get(x) or p.const(0, x.dtype, x.shape) for x in before]
        derived = _Derived(seeds, dict(zip(carried, nexts)), {}, {}, [], {})

        def stack(value: Expr) -> Expr:
            """The input of `after` that has the value of each turn."""
            is_saved = value in self._stacks or (is_forward(value) and value not in self._stored)
            stacks = self._stacks if is_saved else derived.rows
            return stacks.get(value) or stacks.setdefault(value, self._for_all_turns(value))

        totals = {self.outer[var]: _like(self.outer[var]) for var in operands}
        roots = [*totals.items()]
        for var in (var for var in fed if self.inner[var] in found):
            gradient = found[self.inner[var]]
            if var in turn.scanned:
                roots.append((self.fed[var], _batched(gradient, stack)))
                continue
            terms = [*_terms(gradient, stack)]
            roots += ((self.fed[var], x) for x, is_batched in terms if is_batched)
            if rest := [x for x, is_batched in terms if not is_batched]:
                derived.sums[var] = (old := _like(gradient)), sum(rest, old)
                if var in self.hoisted:
                    derived.hoisted_sums.append(old)
                    roots.append((self.fed[var], old))
        marked = autodiff.gradients(roots, totals, ())
        derived.totals.update(zip(totals.values(), self.simplify([marked[x] for x in totals])))
        return derived

    def _program(
        self,
        inputs: Sequence[Expr],
        outputs: Sequence[Expr] = (),
        updates: Mapping[Expr, Expr] | None = None,
        checks: Sequence[Expr] = (),
        per_turn: bool = False,
    ) -> Program:
        own = [self.body.index] if per_turn else [self.chunk.first, self.chunk.turns]
        changes = [(old, new) for old, new in (updates or {}).items() if new is not old]
        if not (outputs or changes or checks):
            return None
        symbols = [*self.symbols, *own]
        return build_program.build(inputs, outputs, symbols, self.target, checks, changes).routine

    def forward(self) -> Forward:
        given, count = [*self.inner.values()], len(self.body.carried)
        updates = {_like(x): p.copy(x) for x in (*self.turn_values, *self.residuals)}
        places = [*updates]
        inputs = [*given[:count], *places[:count], *given[count:], *places[count:]]
        return Forward(
            self._program([*self.outer.values()], self.chunk_values, {}, self.chunk_checks),
            self._program(inputs, (), updates, self.turn_checks, per_turn=True),
        )

    def keeps(self) -> list[bool]:
        """For each of a chunk's tensors, whether a backward pass may read it."""
        given = [self.inner[x] for x in (*self.chunk.turn.scanned, *self.hoisted)]
        given += self.chunk_values[len(given) :]
        return [not self.read.isdisjoint(pair) for pair in zip(given, self.chunk_values)]

    def read_operands(self) -> set[int]:
        """The operands that a backward pass may read."""
        values = ({self.outer.get(x), self.inner.get(x)} for x in self.body.invariants)
        first = len(self.body.inputs) - len(self.body.invariants)
        return {k for k, each in enumerate(values, first) if not self.read.isdisjoint(each)}

    def reverse(self, seeded: tuple[int, ...], wanted: tuple[int, ...]) -> Reverse:
        """Compile the backward pass from the `seeded` results to the `wanted` operands."""
        derived, turn = self._derive(seeded, {*wanted}, self.read.__contains__), self.chunk.turn
        count = len(derived.carried)
        nexts = {_like(x): p.copy(x) for x in derived.carried.values()}
        rows = {_like(x): p.copy(x) for x in derived.rows}
        sums = dict(derived.sums.values())
        given = [self.inner[var] for var in (*turn.scanned, *turn.invariants)]
        inputs = [*derived.seeds[:count], *nexts, *derived.seeds[count:], *given, *self.residuals]
        inputs += [*rows, *sums]
        of_turn = self._program(inputs, (), nexts | rows | sums, per_turn=True)

        # A scanned tensor is read through its stack, and any other as the value that it was.
        stacks = [self._stacks[self.inner[var]] for var in turn.scanned]
        inputs = [*self.outer.values()]
        for value, is_kept in zip(self.chunk_values, self.keeps()):
            inputs.append(value if is_kept and value not in inputs else _like(value))
        inputs += [*stacks, *(self._stacks[x] for x in self.residuals), *derived.rows.values()]
        inputs += [*derived.hoisted_sums, *derived.totals]
        after = self._program(inputs, (), derived.totals)
        return Reverse(of_turn, after, [*derived.carried], [*derived.rows], [*derived.sums])


def _reads_an_input(value: Expr) -> bool:
    return any(x.prim is prims.INPUT for x in reachable([value]))


def _batched(value: Expr, stack: Callable[[Expr], Expr]) -> Expr:
    """A turn's value for all of a chunk's turns. What is stored is the value behind its views."""
    if not (value.prim in (prims.PERMUTE, prims.EXPAND) or value.prim.reshapes):
        return stack(value)
    base = _batched(value.args[0], stack)
    if value.prim is prims.PERMUTE:
        return p.permute(base, [0, *(axis + 1 for axis in value.attrs_as(Permutation).order)])
    change = p.reshape if value.prim.reshapes else p.broadcast
    return change(base, (base.shape[0], *value.shape))


def _terms(gradient: Expr, stack: Callable[[Expr], Expr]) -> Iterator[tuple[Expr, bool]]:
    """Split a gradient into terms. One marked True is that term's sum over a chunk's turns."""

    def joined(value: Expr) -> Expr:
        whole = _batched(value, stack)
        return p.reshape(whole, (whole.shape[0] * whole.shape[1], *whole.shape[2:]))

    if gradient.prim is prims.ADD:
        for term in gradient.args:
            yield from _terms(term, stack)
    elif gradient.prim is prims.PERMUTE or gradient.prim.reshapes:
        for term, is_batched in _terms(gradient.args[0], stack):
            yield p.rebuilt(gradient, [term]), is_batched
    elif is_thin_product(gradient):
        left, right = gradient.args
        yield p.matmul(p.transposed(joined(p.transposed(left))), joined(right)), True
    elif gradient.prim is prims.SCATTER and _adds_few_rows(gradient):
        yield gradient.with_args(map(joined, gradient.args)), True
    else:
        yield gradient, False


def _adds_few_rows(scatter: Expr) -> bool:
    return scatter.attrs_as(Axis).axis == 0 and scatter.args[0].count < scatter.count
