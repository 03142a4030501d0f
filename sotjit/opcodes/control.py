"""Handlers for jumps, loops, returns and yields."""

from __future__ import annotations

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.interpreter.assertions import truth_at_branch
from sotjit.interpreter.eval_loop import Interpreter, Leave
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python.generators import advance
from sotjit.semantics.python.iteration import get_iterator, next_item
from sotjit.semantics.python.operators import truth
from sotjit.values.base import NONE, is_none
from sotjit.values.invocations import Generator
from sotjit.values.iterators import Iterator


@handles("JUMP")
def jump(t: Interpreter, frame: Frame, _: None = None) -> None:
    frame.jump()
    if frame.next <= frame.index:
        t.note_backward_jump(frame)


@handles("POP_JUMP_IF")
def pop_jump_if(t: Interpreter, frame: Frame, wanted: bool) -> None:
    if truth_at_branch(t, frame, frame.pop(), frame.index) is wanted:
        jump(t, frame)


@handles("POP_JUMP_IF_NONE")
def pop_jump_if_none(t: Interpreter, frame: Frame, wanted: bool) -> None:
    if is_none(frame.pop()) is wanted:
        jump(t, frame)


@handles("JUMP_IF_OR_POP")
def jump_if_or_pop(t: Interpreter, frame: Frame, wanted: bool) -> None:
    if truth(t, frame.stack[-1]) is wanted:
        frame.jump()
    else:
        frame.pop()


@handles("GET_ITER", "GET_YIELD_FROM_ITER")
def get_iter(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(get_iterator(t, frame.pop()))


@handles("FOR_ITER")
def for_iter(t: Interpreter, frame: Frame, _: None) -> None:
    t.loops.at_head(frame.stack[-1])
    if item := next_item(t, frame.stack[-1]):
        frame.push(item)
    else:
        frame.pop()
        frame.jump()


@handles("RETURN_VALUE")
def return_value(t: Interpreter, frame: Frame, _: None) -> Leave:
    return Leave(frame.pop(), returned=True)


@handles("RETURN_GENERATOR")
def start_generator(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(NONE)  # What the first `next` sends.


@handles("YIELD_VALUE")
def yield_value(t: Interpreter, frame: Frame, _: int | None) -> Leave:
    return Leave(frame.pop(), returned=False)


@handles("SEND")
def send(t: Interpreter, frame: Frame, _: None) -> None:
    sent, receiver = frame.pop(), frame.stack[-1]
    if isinstance(receiver, Generator):
        value, returned = advance(t, receiver, sent)
    elif isinstance(receiver, Iterator) and is_none(sent):
        item = receiver.next()
        value, returned = item or NONE, item is None
    else:
        raise Break(graph_breaks.UNSUPPORTED, f"`yield from` a {receiver.cls.__name__}")
    if returned:
        frame.pop()
        frame.jump()
    frame.push(value)
