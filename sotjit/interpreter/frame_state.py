"""Converts between symbolic frames and the state, the flat list of values passed at a break."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from sotjit.cpython._objects import MISSING
from sotjit.cpython.expressions import on_stack
from sotjit.cpython.liveness import is_live
from sotjit.cpython.resume_functions import Position
from sotjit.guards.checks import Is
from sotjit.guards.sources import Name
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.values.base import NONE, Constant, Object, Value
from sotjit.values.tensors import Tensor

_MOST_PARTS = 256  # The largest dead container that is still reconstructed.


def resume(t: Interpreter, positions: tuple[Position, ...], values: list[Any]) -> None:
    """Restore the interpreter's frames from their positions and the values of the state."""
    rest, t.heap.resumed = iter(values), True
    for position in positions:
        function, names = next(rest), position.listing.slot_names
        function.source.label = Name(position.listing.code.co_name)
        slots = [value if filled else None for filled, value in zip(position.filled, rest)]
        for at, value in enumerate(slots):
            if value:
                value.source.label = _name(position, at)
        frame = Frame(function.force(), position.listing, slots[: len(names)])
        frame.stack = [value and value.force() for value in slots[len(names) :]]
        frame.index = position.instruction
        frame.next = frame.index + (position is not positions[-1])
        frame.resumable, frame.break_frame = True, frame
        t.frames.append(frame)


def enter_region(t: Interpreter, position: Position, values: list[Any]) -> Frame:
    """Restore the one frame of a region. CPython is running it, so no break can suspend it."""
    resume(t, (position,), values)
    frame = t.frames[0]
    frame.resumable = frame.is_library = False
    if not position.listing.code.co_flags & inspect.CO_OPTIMIZED:
        frame.namespace = frame.globals
    for slot, value in enumerate(frame.locals):
        if value.real is MISSING and is_live(position.listing, position.instruction, slot):
            t.heap.guards.require(Is(value.source, MISSING))
            frame.locals[slot] = None
    return frame


def leave_region(t: Interpreter) -> tuple[Position, list[Value | None]]:
    """Like `suspend`, but the program can see all variables of the frame, unless it returns."""
    frame = t.frames[0]
    position, values = _suspend(frame)
    if frame.instructions[frame.index].op != "RETURN_VALUE":
        values = [frame.function, *frame.locals, *frame.stack]
    return position, [value or t.heap.known(MISSING) for value in values]


def _name(position: Position, slot: int) -> Name:
    """The name of a frame's slot in reports: its variable, or the expression on the stack."""
    names = position.listing.slot_names
    if slot < len(names):
        return Name(names[slot])
    found = on_stack(position.listing, position.instruction, slot - len(names))
    return Name(found.text, internal=found.implicit, compound=found.compound)


def suspend(t: Interpreter) -> tuple[tuple[Position, ...], list[Value | None]]:
    """Flatten the interpreter's frames into their positions and the state's symbolic values."""
    parts = [_suspend(frame) for frame in t.frames]
    return tuple(position for position, _ in parts), [v for _, values in parts for v in values]


def prepare_to_unwind(t: Interpreter, instruction: int) -> None:
    """Trim the frames to what their exception handlers need.

    The innermost frame is moved to `instruction`, where an exception is about to be raised.
    """
    t.frames[-1].index = instruction
    for frame in t.frames:
        handler = frame.instructions[frame.index].handler
        del frame.stack[handler.depth if handler else 0 :]
        for slot, value in enumerate(frame.locals):
            is_needed = handler and is_live(frame.listing, handler.target, slot)
            if isinstance(value, Tensor) and not is_needed:
                frame.locals[slot] = NONE


def _suspend(frame: Frame) -> tuple[Position, list[Any]]:
    """Flatten one frame into its position and its values in the state.

    A local that is never read again becomes None, so that its tensor need not leave the graph, and
    so that it does not matter whether it was bound. Plain data stays, for a callee that looks into
    its caller's frame, as `DataFrame.query` does.
    """

    def kept(slot: int, value: Value | None) -> Value | None:
        if is_live(frame.listing, frame.index, slot):
            return value
        is_kept = value and (_is_plain_data(value) or _keeps_something_alive(value, set()))
        return value if is_kept else NONE

    slots = [*(kept(slot, value) for slot, value in enumerate(frame.locals)), *frame.stack]
    filled = tuple(value is not None for value in slots)
    return Position(frame.listing, frame.index, filled), [frame.function, *slots]


def _is_plain_data(value: Value, depth: int = 3) -> bool:
    if value.source or isinstance(value, Constant):
        return True
    if not isinstance(value, Object) or value.escape_break or not depth:
        return False
    is_plain = any(value.cls is cls for cls in (list, tuple, dict, set, np.ndarray))
    parts = [part for part in value.parts() if part]
    return (
        is_plain
        and len(parts) <= _MOST_PARTS
        and all(_is_plain_data(part, depth - 1) for part in parts)
    )


def _keeps_something_alive(value: Value, seen: set[Value]) -> bool:
    """Whether dropping this value early could free an external object other than a tensor."""
    if value in seen or isinstance(value, Tensor):
        return False
    seen.add(value)
    if value.source:
        return not value.pinned and type(value.real).__module__ != "paddle"
    if not isinstance(value, Object) or value.escape_break:
        return False
    return any(_keeps_something_alive(part, seen) for part in value.parts() if part)
