"""One call or one suspended stack of frames in; a guarded fragment out."""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any, Protocol

from sotjit import breaks, config, events, markers
from sotjit.backends.selection import compile_graph
from sotjit.breaks import Break, BreakInfo, GraphBreakError, Origin, Reason, Resumption
from sotjit.codegen.fragment import Fragment, FragmentWriter, plain_fragment
from sotjit.codegen.rebuild import keeps_something_alive
from sotjit.codegen.steps import Positions, Step
from sotjit.config import Options
from sotjit.cpython.decode import Program
from sotjit.cpython.emit import Position
from sotjit.cpython.liveness import is_live
from sotjit.events import FragmentInfo
from sotjit.guards.shapes import Shapes
from sotjit.guards.sources import STATE, Guards, Source
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.machine import Handler, Interpreter, Stopped
from sotjit.interpreter.shortcuts import answer_break
from sotjit.opcodes import HANDLERS
from sotjit.semantics import calls
from sotjit.semantics.paddle_rules import require_plain_eager
from sotjit.semantics.tracer import Invocation
from sotjit.values.base import NONE, Constant, Lazy, Raised, Value
from sotjit.verify import verified


class Place(Protocol):
    """Where a translation starts. With no `positions`, the state is [function, args, kwargs]."""

    positions: Positions
    options: Options
    history: dict[Any, Any]

    def step(self, positions: Positions, hooked: bool, how: Resumption) -> Step: ...


def translate(place: Place, state: list[Any], info: FragmentInfo) -> Fragment:
    """Trace, and at a break trace again up to the step before it. Fills `info` in."""
    entry = Origin(0, info.filename, info.lineno)
    outcomes: list[Any] = []
    cause: Break | None = None
    stop = None
    failing = Guards()  # An error may be this call's alone, so its guards go on to where it arose.
    while True:
        shapes = Shapes(place.history, id(place), place.options.dynamic)
        visited: set[tuple[Program, int]] = set()
        handlers = _noting(visited) if events.LISTENERS else HANDLERS
        t = Interpreter(handlers, shapes, outcomes, entry, stop, place.options)
        try:
            result = _trace(t, place.positions, state)
            how = _resumption(t, cause.reason) if cause and not result else None
            suspended = [_suspend(frame) for frame in t.frames]
            shapes.guards.checks += failing.checks
            shapes.guards.symbols |= failing.symbols
            writer = FragmentWriter(
                t, [result] if result else [v for _, part in suspended for v in part]
            )
            break
        except (Break, Raised) as error:
            cause, origin = _as_break(t, error)
        found = BreakInfo(str(cause), origin.filename, origin.lineno, cause.reason.hint)
        if stop is None:
            _enforce(t, place.options, cause, found, origin)
            failing = shapes.guards if cause.reason is breaks.RAISES else failing
            first = found
        elif cause.reason is not breaks.RAISES:
            found = BreakInfo(f"{cause} (at line {first.lineno}, {first.reason})", *_where(found))
        assert stop is None or origin.step < stop, f"no progress past {found}"
        stop = origin.step
        if stop == 0:
            info.fell_back = found
            place.history.update(shapes.seen)
            guards = Guards() if cause.reason.gives_up or shapes.guards.transient else shapes.guards
            step = place.step(place.positions, cause.reason.hooked, Resumption.REST)
            return plain_fragment(guards, step, info.name)

    info.lines = _users_lines(visited)
    next_step = None
    if cause and how:
        info.fell_back, info.broke = (found, None) if cause.reason.gives_up else (None, found)
        next_step = place.step(
            tuple(position for position, _ in suspended), cause.reason.hooked, how
        )
    compiled = compile_graph(writer.graph, place.options) if writer.graph else None
    if writer.graph and compiled and config.switch("SOTJIT_VERIFY"):
        compiled = verified(compiled, writer.graph, place.options)
    info.graph, info.groups = writer.graph, compiled.groups if compiled else ()
    plain = functools.partial(place.step, place.positions, False, Resumption.REST)
    place.history.update(shapes.seen)
    return writer.finish(compiled.run if compiled else None, next_step, plain, info.name)


def _noting(visited: set[tuple[Program, int]]) -> dict[str, Handler]:
    """Handlers that also note each instruction that they run."""

    def run(handler: Handler, t: Interpreter, frame: Frame, argument: Any) -> Any:
        visited.add((frame.program, frame.index))
        return handler(t, frame, argument)

    return {name: functools.partial(run, handler) for name, handler in HANDLERS.items()}


def _users_lines(visited: set[tuple[Program, int]]) -> set[tuple[str, int]]:
    lines = {(program.code.co_filename, program.lineno(at)) for program, at in visited}
    return {line for line in lines if not markers.is_library_file(line[0])}


def _where(info: BreakInfo) -> tuple[str, int, str]:
    return info.filename, info.lineno, info.hint


def _as_break(t: Interpreter, error: Break | Raised) -> tuple[Break, Origin]:
    if isinstance(error, Break):
        return error.with_traceback(None), error.origin or t.origin()
    # Nothing handles it, so CPython must raise it where it first arose.
    escaping = error.exception.unbuildable
    assert escaping and escaping.origin
    return Break(breaks.RAISES, error.exception.cls.__name__), escaping.origin


def _enforce(t: Interpreter, options: Options, cause: Break, info: BreakInfo, at: Origin) -> None:
    """Raise if the user has forbidden this break. Their own errors are theirs to see."""
    if cause.reason is breaks.RAISES and cause.origin is None:
        return
    is_fallback = cause.reason.gives_up or at.step == 0
    if options.full_graph or any(markers.forbids(f.program.code, is_fallback) for f in t.frames):
        raise GraphBreakError(info)


def _trace(t: Interpreter, positions: Positions, state: list[Any]) -> Value | None:
    """The call's result, or None if the trace stopped before that."""
    values = [Lazy(t.heap, Source("{}[{}]", STATE, at), real) for at, real in enumerate(state)]
    require_plain_eager(t)
    if positions:
        _resume(t, positions, values)
    elif not isinstance(started := _start(t, values), Invocation):
        return started
    else:
        t.enter(started, resumable=True)
    try:
        return t.run(0).value
    except Stopped:
        return None


def _resumption(t: Interpreter, reason: Reason) -> Resumption:
    if reason in (breaks.BRANCH, breaks.TENSOR_VALUE):
        return answer_break(t, t.frames[-1])
    return Resumption.REST if reason.gives_up else Resumption.INSTRUCTION


def _start(t: Interpreter, values: list[Any]) -> Any:
    is_function = type(values[0].real) in (FunctionType, MethodType)
    for value, name in zip(values, ("the function" if is_function else "self", "args", "kwargs")):
        value.source.label = name
    function, args, kwargs = (value.force() for value in values)
    keywords = {key.python(): value for key, value in kwargs.load().values()}
    return calls.resolve(t, function, list(args.items), keywords)


def _resume(t: Interpreter, positions: Positions, values: list[Any]) -> None:
    rest, t.heap.resumed = iter(values), True
    for position in positions:
        function, names = next(rest), position.program.slot_names
        function.source.label = position.program.code.co_name
        slots = [value if filled else None for filled, value in zip(position.filled, rest)]
        for at, value in enumerate(slots):
            if value:
                value.source.label = (
                    names[at] if at < len(names) else f"<unnamed value {at - len(names)}>"
                )
        frame = Frame(function.force(), position.program, slots[: len(names)])
        frame.stack = [value and value.force() for value in slots[len(names) :]]
        frame.index = position.instruction
        frame.next = frame.index + (position is not positions[-1])
        frame.resumable, frame.anchor = True, frame
        t.frames.append(frame)


def _suspend(frame: Frame) -> tuple[Position, list[Any]]:
    """A frame's position and its part of the state.

    A local that is never read again becomes None, so that its tensor need not leave the graph, and
    so that it does not matter whether it was bound.
    """

    def kept(slot: int, value: Value | None) -> Value | None:
        if is_live(frame.program, frame.index, slot):
            return value
        cheap = value and (value.source or isinstance(value, Constant))
        return value if cheap or (value and keeps_something_alive(value, set())) else NONE

    slots = [*(kept(slot, value) for slot, value in enumerate(frame.locals)), *frame.stack]
    filled = tuple(value is not None for value in slots)
    return Position(frame.program, frame.index, filled), [frame.function, *slots]
