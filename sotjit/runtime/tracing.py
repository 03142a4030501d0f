"""Starts a trace from a state: a call, or the suspended frames of a break."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any, Protocol

from sotjit.codegen.resume import Positions, Resume
from sotjit.config import Options
from sotjit.cpython._finalizers import last_references
from sotjit.directives.graph_breaks import Resumption
from sotjit.guards.dynamic_shapes import ShapeProfile, Shapes
from sotjit.guards.source_names import ARGS, FUNCTION, KWARGS, SELF
from sotjit.guards.sources import STATE, Item
from sotjit.interpreter.eval_loop import Interpreter, Stopped
from sotjit.interpreter.frame_state import enter_region, resume
from sotjit.interpreter.regions import RegionLimits, RegionMemory
from sotjit.semantics import calls
from sotjit.semantics.paddle.framework_rules import require_plain_eager
from sotjit.values.base import Lazy, Value
from sotjit.values.immutables import is_constant
from sotjit.values.invocations import Invocation
from sotjit.values.lifetimes import Owned


class EntryPoint(Protocol):
    """A site as the tracer sees it.

    With no `positions` it is a call, whose state is [function, args, kwargs].
    """

    where: tuple[str, str, int]  # The function, the file and the line.
    positions: Positions
    options: Options
    history: ShapeProfile
    region_memory: RegionMemory | None  # Set for a statement of a frame that CPython is running.

    def resume_at(self, positions: Positions, hooked: bool, how: Resumption) -> Resume: ...


def shapes_for(entry_point: EntryPoint, history: ShapeProfile) -> Shapes:
    name = " ".join(
        f"{at.listing.code.co_qualname}:{at.instruction}" for at in entry_point.positions
    )
    return Shapes(history, name, entry_point.options)


def owned_by(entry_point: EntryPoint, state: list[Any]) -> Owned:
    """The objects of a state that nothing else refers to, and that the traced code may thus free.

    It reads reference counts, so call it before tracing adds references.
    """
    reals = state.copy() if entry_point.positions else [*state[1], *state[2].values()]
    answers = zip(reals, last_references(_holders(entry_point), reals))
    return {id(x): answer for x, answer in answers if answer is not None and not is_constant(x)}


def _holders(entry_point: EntryPoint) -> int:
    """A region's frame keeps its variables while the state has them, for others to look at."""
    return 2 if entry_point.region_memory else 1


def trace(t: Interpreter, entry_point: EntryPoint, state: list[Any], owned: Owned) -> Value | None:
    """Interpret from the entry point, and return the call's result, or None at the planned stop."""
    values = [Lazy(t.heap, Item(STATE, at), real) for at, real in enumerate(state)]
    require_plain_eager(t)
    if entry_point.positions:
        t.heap.lifetimes.start(values, owned, _holders(entry_point))
        if memory := entry_point.region_memory:
            t.region = RegionLimits(t, enter_region(t, entry_point.positions[0], values), memory)
        else:
            t.follows_a_break = True
            resume(t, entry_point.positions, values)
    elif not isinstance(started := _start(t, values, owned), Invocation):
        return started
    else:
        t.enter(started, resumable=True)
    try:
        return t.run(0).value
    except Stopped:
        return None


def _start(t: Interpreter, values: list[Any], owned: Owned) -> Any:
    is_function = type(values[0].real) in (FunctionType, MethodType)
    for value, name in zip(values, (FUNCTION if is_function else SELF, ARGS, KWARGS)):
        value.source.label = name
    function, args, kwargs = (value.force() for value in values)
    keywords = {key.python(): value for key, value in kwargs.load().values()}
    t.heap.lifetimes.start([*args.items, *keywords.values()], owned)
    return calls.resolve(t, function, list(args.items), keywords)
