"""A Layer or a function as a source for export: a program with one op call, which is all of it.

The JIT's own interpreter traces it, and any graph break is an error. Each tensor that it reads
besides its arguments becomes a weight, and all other Python state is a constant.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from sotjit.config import Options
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.errors import ExportError, SotjitWarning
from sotjit.exporting import final_suppressions, specs
from sotjit.exporting.size_conditions import ExportShapes
from sotjit.exporting.sources import Traced, Untraceable
from sotjit.graph.ir import Graph, Node, Var, map_leaves
from sotjit.graph.ops.suppression import first_rows
from sotjit.graph.sizes import Sym
from sotjit.guards.dynamic_shapes import Retrace, ShapeProfile
from sotjit.guards.sources import STATE, Item
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.loops.rolling import note_failure
from sotjit.opcodes import HANDLERS
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.fragments import ProgramSite
from sotjit.saved.program import OpCall, Ops, Plain, Program, Slot, Spec
from sotjit.saved.tracing import Trace, TraceInput
from sotjit.semantics import calls
from sotjit.semantics.paddle.framework_rules import require_plain_eager
from sotjit.values.base import Constant, Lazy, Raised, Value
from sotjit.values.containers import Mapping
from sotjit.values.containers import Sequence as SequenceValue
from sotjit.values.invocations import Invocation
from sotjit.values.symbolic_lists import Unroll
from sotjit.values.tensors import Tensor

_BRANCH_HINT = (
    "Compute both sides and pick with paddle.where. Or save the model with paddle.jit.save, which "
    "turns branches and loops on tensors into ops, and export that."
)


class FunctionSource:
    """It implements `Source`. `input_spec` has an item for each of the function's arguments."""

    has_integer_weights = False

    def __init__(self, function: Any, input_spec: Sequence[Any], options: Options) -> None:
        self.function, self.options, self.unused_inputs = function, options, set[str]()
        code_owner = function.forward if isinstance(function, paddle.nn.Layer) else function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        code = getattr(code_owner, "__code__", None)
        self.entry = Origin(0, *((code.co_filename, code.co_firstlineno) if code else ("?", 0)))
        self.program, self.weights = Program({}, {}, [], [], []), list[Any]()
        self.template = [*map(self._declare, _parameter_names(code_owner), input_spec)]
        self.program.body.append(Ops([OpCall(function, (*self.program.inputs.values(),), ())]))
        self._has_run = False
        self._made: list[Slot] = []  # The slots of the graphs' outputs.
        self._held: dict[int, Slot] = {}  # The weights' slots, by their tensors' ids.

    def _declare(self, parameter: str, item: Any) -> Any:
        """An argument, with a new input's slot in place of each spec in it."""

        def declare(leaf: Any) -> Any:
            if not (spec := specs.spec_of(leaf)):
                return leaf
            inputs = self.program.inputs
            name = specs.name_of(leaf) or (
                parameter if leaf is item else f"{parameter}_{len(inputs)}"
            )
            if name in inputs:
                raise ValueError(f"input_spec has the name {name!r} twice")
            inputs[name] = self._new_slot(spec)
            return inputs[name]

        return map_leaves(declare, item)

    def _new_slot(self, spec: Spec | None, weight: Any = None) -> Slot:
        self.program.specs.append(spec)
        self.weights.append(weight)
        return Slot(len(self.weights) - 1)

    def describe(self, node: Node) -> str:
        return f"the op {node.name} at {_line(node.filename, node.lineno)}"

    def trace(
        self, ops: Ops, site: ProgramSite, operands: Sequence[TraceInput], values: Sequence[Any]
    ) -> Traced:
        tensors = [values[x.slot.number] for x in operands]
        args = map_leaves(lambda x: values[x.number] if isinstance(x, Slot) else x, self.template)
        is_open = ([k for k, n in enumerate(x.shape) if n is None] for x in operands)
        profile: ShapeProfile = {}
        with markers.dynamic_axes({id(x): (*axes,) for x, axes in zip(tensors, is_open)}):
            while True:
                try:
                    capture = _Capture(self.entry, profile, self.options)
                    graph, results = capture.run(self.function, args, tensors)
                    break
                except Retrace as retrace:
                    profile[retrace.key] = True
                except Unroll as failure:
                    note_failure(profile, failure)
                except Untraceable as error:
                    if self._has_run or not error.is_transient:
                        raise
                    self._run_once(args)
        given = {id(tensor): x.slot for tensor, x in zip(tensors, operands)}
        reals = (capture.t.heap.builder.dry_run.inputs[var] for var in graph.inputs)
        inputs = [given.get(id(x)) or self._weight(x) for x in reals]
        self._refuse_updates(graph, {*given.values()}, inputs)
        conditions, pinned = capture.shapes.conditions, capture.shapes.pinned_at
        graph, outputs = self._outputs(graph, results, conditions)
        trace = Trace(1, graph, inputs, outputs, 0, conditions, None)
        return Traced(trace, {}, None, _line(pinned.filename, pinned.lineno) if pinned else None)

    def _run_once(self, args: Sequence[Any]) -> None:
        """Call the function eagerly, for a break that is only an import or a cache's first use."""
        self._has_run = True
        with contextlib.suppress(Exception):  # Then the break is the better thing to report.
            self.function(*map_leaves(_copied, args))

    def _weight(self, real: Any) -> Slot:
        if id(real) not in self._held:
            slot = self._new_slot(None, real)
            self._held[id(real)] = self.program.weights[str(slot.number)] = slot
        return self._held[id(real)]

    def _refuse_updates(self, graph: Graph, given: set[Slot], inputs: Sequence[Slot]) -> None:
        held = {var for var, slot in zip(graph.inputs, inputs) if slot not in given}
        for node in (x for x in graph.nodes if not held.isdisjoint(x.writes)):
            raise ExportError(
                f"{self.describe(node)} changes a tensor that outlives the call, but an export "
                "has no state. Take that tensor as an input, and return its new value."
            )

    def _outputs(
        self, graph: Graph, results: Sequence[tuple[str, Var]], conditions: str
    ) -> tuple[Graph, list[Slot]]:
        """The final graph, and the slots of its outputs. The first trace lays those out."""
        program, (graph, cuts) = self.program, final_suppressions.padded(graph)
        if not program.outputs:
            slots = {var: self._new_slot(None) for var in (*graph.outputs, *cuts)}
            self._made = [slots[var] for var in graph.outputs]
            program.outputs = [(name, slots[var]) for name, var in results]
            for var, parts in cuts.items():
                if any(var is result for _, result in results):
                    args = tuple(slots[x] for x in parts)
                    program.body.append(Plain(OpCall(first_rows, args, (slots[var],))))
        names, count = [name for name, _ in results], len(graph.outputs)
        olds = (program.specs[slot.number] for _, slot in program.outputs)
        is_alike = all(
            not old or (old.dtype, len(old.shape)) == (var.meta.dtype, len(var.meta.shape))
            for old, (_, var) in zip(olds, results)
        )
        if not is_alike or (names, count) != ([x for x, _ in program.outputs], len(self._made)):
            raise Untraceable(f"{self.name} has other results", conditions, False)
        for (_, slot), (_, var) in zip(program.outputs, results):
            shape = tuple(None if isinstance(n, Sym) else n for n in var.meta.shape)
            if old := program.specs[slot.number]:
                shape = tuple(n if n == m else None for n, m in zip(old.shape, shape))
            program.specs[slot.number] = Spec(var.meta.dtype, shape)
        return graph, self._made


def _copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, paddle.Tensor) else leaf


def _parameter_names(function: Any) -> Iterator[str]:
    """The name of each positional argument, for any number of them."""
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return (names[k] if k < len(names) else f"x{k}" for k in range(2**31))


def _line(filename: str, lineno: int) -> str:
    source = linecache.getline(filename, lineno).strip()
    return f"{filename}:{lineno}" + (f" (`{source}`)" if source else "")


class _Capture:
    """One attempt to trace a call as a single graph."""

    def __init__(self, entry: Origin, profile: ShapeProfile, options: Options) -> None:
        self.shapes = ExportShapes(profile, options)
        self.t = Interpreter(HANDLERS, self.shapes, {}, entry, None, options, memoises=False)
        self.t.splits, self.shapes.origin = False, self.t.origin

    def run(
        self, function: Any, args: Sequence[Any], tensors: Sequence[paddle.Tensor]
    ) -> tuple[Graph, list[tuple[str, Var]]]:
        """The graph, and its named results. The open sizes of `tensors` are its symbols."""
        t = self.t
        try:
            return self._graph(function, args, tensors)
        except Raised as error:
            escape = error.exception.escape_break
            at = (escape and escape.origin) or t.origin()
            reason = f"{_line(at.filename, at.lineno)} raises {error.exception.cls.__name__}"
            raise Untraceable(reason, self.shapes.conditions, True) from None
        except Break as error:
            t.loops.require_closed()
            at, is_invalid = error.origin or t.origin(), error.reason is graph_breaks.RAISES
            hint = _BRANCH_HINT if error.reason is graph_breaks.BRANCH else error.reason.hint
            reason = f"{'it fails' if is_invalid else 'the graph breaks'} at "
            reason += f"{_line(at.filename, at.lineno)}, as {error}"
            reason += "" if is_invalid else f". {hint}"
            failure = Untraceable(reason, self.shapes.conditions, is_invalid)
            failure.is_transient = error.reason.is_transient
            raise failure from None

    def _graph(
        self, function: Any, args: Sequence[Any], tensors: Sequence[paddle.Tensor]
    ) -> tuple[Graph, list[tuple[str, Var]]]:
        t, state = self.t, (function, tuple(args), tuple(tensors))
        require_plain_eager(t)
        callee, given, inputs = (
            Lazy(t.heap, Item(STATE, k), x).force() for k, x in enumerate(state)
        )
        t.heap.lifetimes.start([], {})
        for tensor in _items(inputs):  # In this order, their symbols are numbered as a site's are.
            assert isinstance(tensor, Tensor) and tensor.handle
        self.shapes.close()
        results = _flattened(self._call(callee, _items(given)), "output")
        # The copies cost nothing inside a graph, and no output then shares memory with anything.
        copy = t.heap.known(c_ops.assign)
        outputs = [
            (name, x if None in x.shape else self._call(copy, [x])) for name, x in [*results]
        ]
        t.loops.require_closed()
        self._warn_of_state()
        named = [(name, x.var) for name, x in outputs if isinstance(x, Tensor)]
        if not named:
            raise ExportError("the function returns no tensor")
        return t.recorder.graph([var for _, var in named]), named

    def _call(self, function: Value, args: list[Value]) -> Value:
        if isinstance(started := calls.resolve(self.t, function, args, {}), Invocation):
            self.t.enter(started, resumable=True)
            return self.t.run(0).value
        return started

    def _warn_of_state(self) -> None:
        accesses = self.t.heap.journal.accesses
        for write in accesses.writes:
            if write.is_increment or any(
                read.key == write.key
                and read.at.origin.instruction_count <= write.at.origin.instruction_count
                for read in accesses.reads.get(write.owner, ())
            ):
                message = "this line changes Python state, which an export does not keep"
                at = write.at.origin
                warnings.warn_explicit(message, SotjitWarning, at.filename, at.lineno)


def _items(value: Value) -> list[Value]:
    assert isinstance(value, SequenceValue)
    return list(value.forced())


def _flattened(value: Value, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested lists, tuples and dicts, each named by its path. None is skipped."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, SequenceValue):
        for k, item in enumerate(value.forced()):
            yield from _flattened(item, f"{name}_{k}")
    elif isinstance(value, Mapping):
        for key, item in value.load().values():
            yield from _flattened(item.force(), f"{name}_{key.python()}".removeprefix("output_"))
    elif not (isinstance(value, Constant) and value.real is None):
        raise ExportError(f"an export can return only tensors, not a {value.cls.__name__}")
