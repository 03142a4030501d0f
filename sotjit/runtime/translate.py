"""Translates a call, or the suspended frames after a graph break, into a guarded fragment.

Where a trace must end shows only when the tracer meets something that it cannot follow, perhaps
midway through an instruction. So the tracer then goes back, by rewinding or by tracing again, and
stops just before that instruction. If the state there cannot be rebuilt, it stops earlier still.

    def f(x):                     def fragment(state):
        y = x * 2                     if not guards_hold(state):
        print(y)            ->            return None
        return y + 1                  y = graph(x)
                                      return resume_at_the_call, [x, y, print, y]

CPython makes the call, and `return y + 1` is translated when the next site is first reached.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sotjit import config, errors
from sotjit.codegen.fragment import Fragment, FragmentWriter, fallback_fragment
from sotjit.codegen.resume import Resume
from sotjit.config import Options
from sotjit.cpython.decode import Listing
from sotjit.cpython.resume_functions import Position
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives import graph_breaks, markers, user_code
from sotjit.directives.graph_breaks import (
    Break,
    BreakInfo,
    GraphBreakError,
    Origin,
    Reason,
    Resumption,
)
from sotjit.graph import half_weights, tapes
from sotjit.graph.ir import Compiled, Graph
from sotjit.guards.checks import Guards
from sotjit.guards.dynamic_shapes import Retrace
from sotjit.guards.source_names import Names
from sotjit.interpreter.eval_loop import Handler, Interpreter
from sotjit.interpreter.frame_state import leave_region, suspend
from sotjit.interpreter.loops.rolling import note_failure
from sotjit.interpreter.memo.summary_cache import ReplayFailed
from sotjit.interpreter.scalar_breaks import resolve_scalar_break
from sotjit.opcodes import HANDLERS
from sotjit.runtime import fragment_cuts, self_check
from sotjit.runtime.compile_service import InputError, compile_graph
from sotjit.runtime.partial_commit import PartialCommit
from sotjit.runtime.tracing import EntryPoint, owned_by, shapes_for, trace
from sotjit.semantics.paddle import item_rules
from sotjit.values.base import Raised, Value
from sotjit.values.lifetimes import Owned
from sotjit.values.symbolic_lists import Unroll

_Visited = set[tuple[Listing, int]]  # Instructions.
Compiler = Callable[[Graph, Options], Compiled]


@dataclass
class _Stop:
    """Why a trace must end early, and after how many instructions."""

    cause: Break
    instruction_count: int
    info: BreakInfo
    first: BreakInfo  # The break that led to this one, if that is another.
    guards: Guards  # Of the first trace, if what stopped it may be this call's alone.
    hooked: bool  # Whether the frame hook is on while CPython runs the code at the break.


def translate(
    entry_point: EntryPoint,
    state: list[Any],
    info: FragmentInfo,
    compiler: Compiler | None = None,
) -> Fragment:
    """Trace and compile from an entry point, and describe the resulting fragment in `info`."""
    if events.is_recording():
        info.caller = user_code.caller_of(info.filename, (at.line for at in entry_point.positions))
    memoises, owned = True, owned_by(entry_point, state)
    while True:
        try:
            t, stop, written, visited = _trace_up_to_a_stop(
                entry_point, state, owned, info, memoises
            )
            break
        except ReplayFailed:
            memoises = False
        except Retrace as retrace:
            entry_point.history[retrace.key] = True
        except Unroll as failure:
            note_failure(entry_point.history, failure)
    shapes = t.heap.shapes
    entry_point.history.update(shapes.seen)
    if written is None:
        assert stop
        reason = stop.cause.reason
        if not (t.region and reason.is_silent):
            info.fell_back, info.broke = (
                (None, stop.info) if info.is_transient else (stop.info, None)
            )
        guards = Guards() if reason.falls_back or shapes.guards.trace_local else shapes.guards
        resume = entry_point.resume_at(entry_point.positions, stop.hooked, Resumption.REST)
        return fallback_fragment(guards, resume, info.name)
    if stop and events.shows_breaks():  # It may lie before the break, in other frames.
        stop.info = _for_user(t, stop.info, stop.cause)
    if events.is_recording() and (graph := written[0].graph):
        info.names = _users_names(t, graph)
    fragment = _compile(entry_point, info, stop, *written, visited, compiler or compile_graph)
    t.close()
    return fragment


def _trace_up_to_a_stop(
    entry_point: EntryPoint, state: list[Any], owned: Owned, info: FragmentInfo, memoises: bool
) -> tuple[Interpreter, _Stop | None, tuple[FragmentWriter, Resume | None] | None, _Visited]:
    """Trace, and after each break go back to an earlier stop, until a fragment can be written.

    The written code is None if not even the first instruction can be traced.
    """
    entry = Origin(0, info.filename, info.lineno)
    observed: dict[int, Any] = {}
    visited: _Visited = set()
    stop: _Stop | None = None

    def interpreter(memoises: bool) -> Interpreter:
        visited.clear()
        shapes, end = (
            shapes_for(entry_point, entry_point.history),
            stop.instruction_count if stop else None,
        )
        t = Interpreter(HANDLERS, shapes, observed, entry, end, entry_point.options, memoises)
        if events.is_recording():
            t.handlers = _NotingHandlers(t, visited)
        return t

    t, is_at_stop = interpreter(memoises), False
    while True:
        try:
            written = _finish(
                t, entry_point, None if is_at_stop else trace(t, entry_point, state, owned), stop
            )
            break
        except (Break, Raised) as error:
            t.loops.require_closed()
            if stop is None and isinstance(error, Break) and error.reason.is_transient:
                info.is_transient = _may_be_transient(entry_point)
            stop = _earlier_stop(t, error, stop, info.is_transient)
        if stop.instruction_count == 0:
            return t, stop, None, visited
        if not (
            is_at_stop := not is_at_stop and t.rewind(stop.instruction_count, stop.cause.reason)
        ):
            t = interpreter(memoises)
    reused_work = is_at_stop or (t.summaries and t.summaries.replays)
    if reused_work and config.switch("SOTJIT_SELF_CHECK"):
        plain = interpreter(memoises=False)
        plain.splits = False
        self_check.require_same(
            written[0],
            _finish(plain, entry_point, trace(plain, entry_point, state, owned), stop)[0],
        )
    return t, stop, written, visited


def _compile(
    entry_point: EntryPoint,
    info: FragmentInfo,
    stop: _Stop | None,
    writer: FragmentWriter,
    resume: Resume | None,
    visited: _Visited,
    compiler: Compiler,
) -> Fragment:
    info.lines, info.graph = _users_lines(visited), writer.graph
    if stop and resume and not stop.cause.reason.is_silent:
        falls_back = stop.cause.reason.falls_back
        info.fell_back, info.broke = (stop.info, None) if falls_back else (None, stop.info)
    run = None
    if writer.graph:
        # A graph that runs only once is not worth compiling.
        once = replace(entry_point.options.unrounded(), backend="eager")
        options = once if info.is_transient else entry_point.options
        _check_frozen(writer.graph, entry_point.options)
        heap = writer.t.heap
        info.graph = graph = half_weights.with_casts(writer.graph, heap.widened, heap.shapes)
        with info.eager_times.installed() if events.is_recording() else contextlib.nullcontext():
            compiled = compiler(graph, options)
        run, info.groups, info.reasons = compiled.run, compiled.groups, compiled.reasons
    if writer.failed_checks:
        info.failed_checks = writer.failed_checks
        info.failed_checks.is_in_loop = any(map(_is_in_loop, entry_point.positions))
    plain = functools.partial(entry_point.resume_at, entry_point.positions, False, Resumption.REST)
    interrupted = PartialCommit(entry_point, writer, info.name) if writer.exits else None
    fragment = writer.finish(run, resume, plain, info.name, interrupted)
    return (
        fragment._replace(needed_by=region.needed_by()) if (region := writer.t.region) else fragment
    )


def _is_in_loop(position: Position) -> bool:
    later = position.listing.instructions[position.instruction :]
    return any(x.target is not None and x.target <= position.instruction for x in later)


def _check_frozen(graph: Graph, options: Options) -> None:
    """Raise or warn if an option rounds weights that are not frozen, or are being trained."""
    if not (options.rounds_weights and graph.parameters):
        return
    try:
        options.require_frozen()
    except ValueError as error:
        raise InputError(error) from None
    is_recorded = any(map(tapes.differentiable_inputs, graph.nodes))
    written = (var for node in graph.nodes for var in node.writes)
    if options.precision == "int8" and (
        is_recorded or not set(graph.parameters).isdisjoint(written)
    ):
        cause = "gradients are recorded" if is_recorded else "its weights or statistics are updated"
        message = (
            f"precision='int8' is for inference, but this model is being trained: {cause}. "
            "Call model.eval(), and call the model under paddle.no_grad()."
        )
        raise InputError(ValueError(message))
    if is_recorded:
        errors.warn_once(
            f"weights={options.weights!r} has no effect where gradients are recorded; "
            "call the model under paddle.no_grad()"
        )


def _finish(
    t: Interpreter, entry_point: EntryPoint, result: Value | None, stop: _Stop | None
) -> tuple[FragmentWriter, Resume | None]:
    """Write the fragment's code: it builds the call's result, or else the state and its resume."""
    t.loops.require_closed()
    if result or not stop:
        return _write(t, [result]), None
    if t.region:
        position, values = leave_region(t)
        how, positions = Resumption.DIRECT, tuple([position])
    else:
        how = _resumption(t, stop.cause.reason)
        positions, values = suspend(t)
    t.heap.guards.adopt(stop.guards)
    return _write(t, values), entry_point.resume_at(positions, stop.hooked, how)


def _write(t: Interpreter, values: list[Value | None]) -> FragmentWriter:
    item_rules.require_steady_loops(t)
    t.recorder.effects.require_own_memory()
    fragment_cuts.keep_sections_atomic(t)
    fragment_cuts.keep_handlers_reachable(t)
    fragment_cuts.free_dropped_tensors(t, values)
    t.heap.lifetimes.add_guards(t.heap.guards, t.held())
    writer = FragmentWriter(t, values)
    if writer.exits:  # An interrupt's handler would need the state in mid-graph.
        t.loops.require_none()
    return writer


def _may_be_transient(entry_point: EntryPoint) -> bool:
    """Count a one-off break at this site, and tell whether it is still rare enough to be one."""
    key = "transient", id(entry_point)
    entry_point.history[key] = entry_point.history.get(key, 0) + 1
    return bool(entry_point.history[key] <= graph_breaks.MAX_TRANSIENT)


def _earlier_stop(
    t: Interpreter, error: Break | Raised, later: _Stop | None, is_transient: bool
) -> _Stop:
    cause, origin = _as_break(t, error)
    info = BreakInfo(str(cause), origin.filename, origin.lineno, cause.reason.hint)
    if events.shows_breaks():
        info = _for_user(t, info, cause)
    if t.region:
        landing = t.region.stop_for(cause, info, origin.instruction_count, t.frames)
        origin = origin._replace(instruction_count=landing)
    is_error, hooked = cause.reason is graph_breaks.RAISES, t.needs_hook(cause.reason)
    if later is None:
        if not is_transient:
            _enforce(t, cause, info, origin)
        keeps_guards = is_error or cause.reason.is_transient
        guards = t.heap.guards if keeps_guards else Guards()
        return _Stop(cause, origin.instruction_count, info, info, guards, hooked)
    assert origin.instruction_count < later.instruction_count, f"no progress past {info}"
    if not (is_error or cause.reason.is_cut):
        info = replace(info, reason=f"{cause} (at line {later.first.lineno}, {later.first.reason})")
    return _Stop(cause, origin.instruction_count, info, later.first, later.guards, hooked)


def _for_user(t: Interpreter, info: BreakInfo, cause: Break) -> BreakInfo:
    return user_code.for_user(info, cause.reason, (frame.line for frame in t.frames))


class _NotingHandlers(dict[str, Handler]):
    """The table of opcode handlers, which also notes each instruction that is looked up in it.

    Wrapping the handlers would deepen Python's stack, so that a report could cause a fallback.
    """

    def __init__(self, t: Interpreter, visited: _Visited) -> None:
        super().__init__(HANDLERS)
        self.t, self.visited = t, visited

    def __getitem__(self, opcode: str) -> Handler:
        frame = self.t.frames[-1]
        self.visited.add((frame.listing, frame.index))
        return super().__getitem__(opcode)


def _users_lines(visited: _Visited) -> set[tuple[str, int]]:
    lines = {(listing.code.co_filename, listing.lineno(at)) for listing, at in visited}
    return {line for line in lines if not markers.is_library_file(line[0])}


def _users_names(t: Interpreter, graph: Graph) -> dict[str, str]:
    names = Names(t.heap.guards.symbols)
    inputs = {var.name: t.heap.inputs[var].source for var in graph.inputs}
    found = {name: names.of(source).text for name, source in inputs.items() if source}
    return found | {repr(symbol): names.of(symbol).text for symbol in graph.symbols}


def _as_break(t: Interpreter, error: Break | Raised) -> tuple[Break, Origin]:
    if isinstance(error, Break):
        return error.with_traceback(None), error.origin or t.origin()
    # Nothing handles it, so CPython must raise it where it first arose.
    escaping = error.exception.escape_break
    assert escaping and escaping.origin
    return Break(graph_breaks.RAISES, error.exception.cls.__name__), escaping.origin


def _enforce(t: Interpreter, cause: Break, info: BreakInfo, at: Origin) -> None:
    """Raise `GraphBreakError` if `full_graph` or a `psdb` check forbids this break.

    A break for the program's own exception is allowed, so that the user sees that exception.
    """
    if cause.reason.is_forced or (cause.reason is graph_breaks.RAISES and cause.origin is None):
        return
    is_fallback = cause.reason.falls_back or at.instruction_count == 0
    if t.options.full_graph or any(markers.forbids(f.listing.code, is_fallback) for f in t.frames):
        raise GraphBreakError(_for_user(t, info, cause))


def _resumption(t: Interpreter, reason: Reason) -> Resumption:
    if reason in graph_breaks.SCALAR_READS:
        return resolve_scalar_break(t, t.frames[-1])
    # A cut before the first instruction would get nowhere.
    if reason.is_cut and t.instruction_count > 1:
        return Resumption.DIRECT
    return Resumption.REST if reason.falls_back else Resumption.INSTRUCTION
