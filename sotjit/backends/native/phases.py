"""Compiles a computation that has extern calls, as one executable for each *phase* between them.

A phase returns the operands of the next extern call as tensors. What later phases need of its other
values stays in blocks of residuals, in whatever layout it was computed:

    h = tanh(matmul(x, w))                 h = phase_0(x, w)
    y = extern_call(h)                     h_leaf = new_leaf(h);  y = op(h_leaf)
    g = 2 * y                       ->     g = phase_1(y)
    d_h = pullback(y, g)                   d_h = pull_back(y, g, [h_leaf])
    w -= matmul(x.T, d_h * (1 - h * h))    phase_2(x, w, h, d_h)

The result is an ordinary graph of such calls. Only the last phase writes inputs, so nothing has
been written if an extern call raises. A size that an extern call defines is a symbol of all later
phases. Under `recompute` a call is made twice, the second time when the backward pass needs it.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sotjit.backends.native import build_program, phase_calls
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule import fusion, launches
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.backends.native.unlinked import UnlinkedGraph
from sotjit.graph import subgraphs, tapes
from sotjit.graph.dtypes import COMPLEX
from sotjit.graph.ir import Graph, Meta, Node, Var
from sotjit.paddle_compat.ops import c_ops
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import ResultNumber
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.extern import EXTERN_CALL, EXTERN_RESULT, CallOfNode, Pullback
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable


class PhasedProgram(NamedTuple):
    """The phases and extern calls of a segment, as plain data for the disk cache."""

    calls: UnlinkedGraph
    # The calls that stand for nodes of the segment or their gradients, with those nodes' positions.
    positions: dict[Node, int]
    # If the segment writes inputs, a program with no launches that declines where it would.
    precheck: Executable | None

    def load(self, nodes: Sequence[Node]) -> Callable[..., Any]:
        """Return the segment's function. `nodes` are the segment's."""
        graph, at = self.calls.graph, self.positions
        bound = [_bound(call, nodes[at[call]]) if call in at else call for call in graph.nodes]
        run = replace(self.calls, graph=replace(graph, nodes=bound)).link()
        if self.precheck is None:
            return run
        check = load(self.precheck)
        return lambda *args: None if check(*args) is None else run(*args)


def _bound(call: Node, node: Node) -> Node:
    if call.target is phase_calls.pull_back:
        return replace(call, filename=node.filename, lineno=node.lineno)
    names = dict(zip(dict.fromkeys(node.inputs), call.args))
    return replace(subgraphs.renamed(node, names), outputs=call.outputs)


def compile_phases(
    graph: Graph, computation: Computation, target: Target, numbers: Sequence[int]
) -> tuple[PhasedProgram, list[list[Expr]]]:
    """Return the program, and the roots that each launch of its phases computes."""
    builder = _PhaseBuilder(graph, computation, target)
    for call in builder.extern_calls:
        builder.add_extern_call(call)
    outputs = builder.add_phase(computation.output_values, None, numbers)
    calls = replace(graph, nodes=builder.nodes, outputs=outputs, numbers=[])
    precheck = None
    if written := [old for old, _ in computation.updates]:
        inputs, read = [*computation.inputs.values()], set(builder.values)
        precheck = build_program.input_check(inputs, read, written, graph.symbols, target)
    unlinked = UnlinkedGraph(calls, frozenset(builder.phases), frozenset())
    return PhasedProgram(unlinked, builder.positions, precheck), builder.kernels


class _Tape(NamedTuple):
    """The tensors of an extern call that has been made, which Paddle's autograd connects."""

    operands: list[Var]
    results: Sequence[Var | None]


class _PhaseBuilder:
    """Appends phases and extern calls to `nodes`, and follows where each value has been stored."""

    def __init__(self, graph: Graph, computation: Computation, target: Target) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        values = reachable(computation.forward)
        self.values = values = launches.put_off(values, {x for x in values if not x.recomputed})
        self.turn = {value: number for number, value in enumerate(values)}
        self.extern_calls = [x for x in values if x.prim is EXTERN_CALL]
        self.results = {
            (x.args[0], x.attrs_as(ResultNumber).number): x
            for x in values
            if x.prim is EXTERN_RESULT
        }
        operands = [x for call in self.extern_calls for x in _tensor_arguments(call)]
        forced = map(p.viewed, map(p.under_reshapes, [*computation.forward, *operands]))
        self.roots = fusion.choose_roots(reachable(values), forced, ())
        self.differentiated = self._differentiated()
        self.last_use = self._last_uses()

        self.nodes, self.phases = list[Node](), list[Node]()
        self.positions, self.kernels = dict[Node, int](), list[list[Expr]]()
        self.symbols, self.count = [*graph.symbols], 0
        self.checks = [x for x in computation.checks if x.prim is not EXTERN_CALL]
        self.tensors = {value: var for var, value in computation.inputs.items()}
        self.blocks: dict[Var, dict[Expr, Access]] = {}
        self.tapes: dict[Expr, _Tape] = {}

    def _differentiated(self) -> dict[Expr, set[int]]:
        """For each call that has a pullback, the operands whose gradient some order needs."""
        found = collections.defaultdict[Expr, set[int]](set)
        for call, number in self.results:
            while isinstance(call.attrs, Pullback):
                found[call := call.args[0]].add(number)
        return dict(found)

    def _last_uses(self) -> dict[Expr, int]:
        """For each value, the number of extern calls before the last root that reads it."""
        turns = [self.turn[call] for call in self.extern_calls]
        found = dict.fromkeys(self.computation.forward, len(turns))
        for value in reversed(self.values):
            is_stored = value.prim is EXTERN_CALL or (value in self.roots and not value.recomputed)
            at = bisect.bisect_left(turns, self.turn[value]) if is_stored else found.get(value, 0)
            for arg in value.args:
                found[arg] = max(found.get(arg, 0), at)
        return found

    def _precedes(self, first: Expr, second: Expr) -> bool:
        return self.turn[first] < self.turn[second]

    def _var(self, meta: Meta) -> Var:
        self.count += 1
        return Var(f"v{self.count}", meta)

    def _add(self, name: str, target: Any, args: Iterable[Any], *outputs: Var | None) -> Node:
        self.nodes.append(Node(name, target, tuple(args), {}, None, outputs, True))
        return self.nodes[-1]

    def add_phase(
        self, outputs: Sequence[Expr], before: Expr | None, numbers: Sequence[int] = ()
    ) -> list[Var]:
        """Add the phase that computes `outputs`, and all else up to the extern call `before`.

        With None it is the last phase, which also writes the inputs.
        """
        computation, stored = self.computation, set(self.tensors).union(*self.blocks.values())
        checks = [x for x in self.checks if before is None or self._precedes(x, before)]
        self.checks = [x for x in self.checks if x not in checks]
        shared = {x for x in outputs if x in self.roots and _owns_memory(x) and not x.prim.reshapes}
        save = self._residuals(before, stored | shared) if before else []
        updates = [] if before else computation.updates
        wanted = [*outputs, *checks, *(x for each in (*save, *updates) for x in each)]
        read = set(reachable(wanted, stored))
        inputs = [x for x in self.tensors if x in read]
        blocks = {var: block for var, block in self.blocks.items() if not read.isdisjoint(block)}
        built = build_program.build(
            inputs,
            outputs,
            self.symbols,
            self.target,
            checks,
            updates,
            save,
            [*blocks.values()],
            numbers=numbers,
            main_inputs=stored,
        )
        results = [self._var(Meta(x.shape, x.dtype)) for x in outputs]
        made = {self._var(Meta((None,), "uint8")): block for block in built.blocks}
        arguments = [*map(self.tensors.__getitem__, inputs), *blocks, *self.symbols]
        loader = functools.partial(load, built.executable)
        self.phases.append(self._add("phase", loader, arguments, *results, *made))
        self.phases[-1].grad_enabled = self.graph.grad_enabled
        self.tensors |= {x: var for x, var in zip(outputs, results) if x in shared - stored}
        self.blocks |= made
        self.kernels += built.kernels
        return results

    def _residuals(self, before: Expr, stored: set[Expr]) -> list[list[Expr]]:
        """The roots before an extern call that are read after it, in blocks that die together."""
        ready = {
            x
            for x in self.roots
            if self._precedes(x, before) and x not in stored and self._is_worth_saving(x)
        }
        calls = [x for x in self.extern_calls if self._precedes(before, x)]
        computation = self.computation
        later = [*computation.output_values, *(new for _, new in computation.updates), *self.checks]
        later += (x for call in calls for x in _tensor_arguments(call))
        blocks = collections.defaultdict[int, list[Expr]](list)
        edges = lambda x: () if x.prim is EXTERN_RESULT else x.args
        for value in reachable(later, ready | stored, edges):
            if value in ready:
                blocks[self.last_use[value]].append(value)
        return [*blocks.values()]

    def _is_worth_saving(self, root: Expr) -> bool:
        is_reshape_of_root = root.prim is prims.MERGE and p.viewed(root.args[0]) in self.roots
        return _owns_memory(root) and not (root.recomputed or is_reshape_of_root)

    def add_extern_call(self, call: Expr) -> None:
        """Add the call, after a phase for those of its operands that are not tensors yet."""
        arguments = _tensor_arguments(call)
        missing = [*dict.fromkeys(x for x in arguments if x not in self.tensors)]
        is_due = missing or any(self._precedes(x, call) for x in self.checks)
        fresh = dict(zip(missing, self.add_phase(missing, call))) if is_due else {}
        is_pullback = isinstance(call.attrs, Pullback)
        operands = [*self.tapes[call.args[0]].operands] if is_pullback else []
        for x in arguments:
            operands.append(var := self._as_pairs(fresh.get(x) or self.tensors[x]))
            if len(operands) - 1 in self.differentiated.get(call, ()):
                operands[-1] = self._var(var.meta._replace(stop_gradient=False))
                self._add("new_leaf", tapes.new_leaf, (var, False), operands[-1])
        results = (self._add_pullback if is_pullback else self._add_node)(call, operands)
        self.tapes[call] = _Tape(operands, results)

    def _add_node(self, call: Expr, operands: list[Var]) -> list[Var | None]:
        position = call.attrs_as(CallOfNode).position
        node = self.graph.nodes[position]
        results = [var and self._var(var.meta) for var in node.outputs]
        given = [*map(self._as_complex, operands, dict.fromkeys(node.inputs))]
        self.positions[self._add("extern", None, given, *results)] = position
        for number, var in enumerate(dict.fromkeys(node.inputs)):
            if number in self.differentiated.get(call, ()) and var not in node.saved_tensors:
                self._add("drop_data", phase_calls.drop_data, [operands[number]])
        results = [var and self._as_pairs(var) for var in results]
        self.symbols += [x.symbol for x in node.defines if x.symbol not in self.symbols]
        self._store(call, results, may_alias=node.views)
        return results

    def _as_pairs(self, var: Var) -> Var:
        """A real view of a complex tensor, which is how primitives see it. Any other stays."""
        if var.meta.dtype not in COMPLEX:
            return var
        pairs = self._var(
            Meta(*p.as_stored(var.meta.shape, var.meta.dtype), var.meta.stop_gradient)
        )
        self._add("as_real", c_ops.as_real, [var], pairs)
        return pairs

    def _as_complex(self, var: Var, operand: Var) -> Var:
        """Undo `_as_pairs` if `var` stands for a complex operand."""
        if operand.meta.dtype not in COMPLEX:
            return var
        self._add(
            "as_complex", phase_calls.complex_of_pairs, [var], view := self._var(operand.meta)
        )
        return view

    def _add_pullback(self, call: Expr, operands: list[Var]) -> list[Var | None]:
        numbers = call.attrs_as(Pullback).results
        wanted = [k for k in range(len(operands) - len(numbers)) if self._is_needed(call, k)]
        results = [self._var(x.meta) if k in wanted else None for k, x in enumerate(operands)]
        roots, seeds = (
            [self.tapes[call.args[0]].results[k] for k in numbers],
            operands[-len(numbers) :],
        )
        leaves = [operands[k] for k in wanted]
        shapes = [x.meta.shape for x in leaves]
        arguments = roots, seeds, leaves, shapes, call in self.differentiated
        node = self._add("pullback", phase_calls.pull_back, arguments, *filter(None, results))
        forward = call
        while isinstance(forward.attrs, Pullback):
            forward = forward.args[0]
        self.positions[node] = forward.attrs_as(CallOfNode).position
        self._store(call, results, may_alias=False)
        return results

    def _is_needed(self, call: Expr, number: int) -> bool:
        """Whether a result of a pullback is read, or is differentiated in its turn."""
        return (call, number) in self.results or any(
            x.args[:1] == (call,) and isinstance(x.attrs, Pullback) and number in x.attrs.results
            for x in self.extern_calls
        )

    def _store(self, call: Expr, results: Sequence[Var | None], may_alias: bool) -> None:
        for number, var in enumerate(results):
            if var and (value := self.results.get((call, number))):
                self.tensors[value] = self._var(var.meta) if may_alias else var
                if may_alias:  # The last phase could not write an input that it overlaps.
                    self._add("copy", phase_calls.copy, [var], self.tensors[value])


def _tensor_arguments(call: Expr) -> Sequence[Expr]:
    return call.args[isinstance(call.attrs, Pullback) :]


def _owns_memory(value: Expr) -> bool:
    return value.kind not in (Kind.DATA, Kind.FORMULA, Kind.VIEW, Kind.CHECK, Kind.EXTERN)
