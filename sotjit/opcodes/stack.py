"""Handlers for stack shuffling, constants, operators and f-strings."""

from __future__ import annotations

import operator
from typing import Any

from sotjit.interpreter.assertions import truth_at_branch
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python import operators
from sotjit.semantics.python.builtin_rules import EMPTY, join, to_text
from sotjit.values.atomicity import Increment
from sotjit.values.base import boolean
from sotjit.values.containers import Sequence

_INCREMENTS = {"+=": operator.add, "-=": operator.sub}


@handles("NOP")
def nothing(t: Interpreter, frame: Frame, _: Any) -> None:
    pass


@handles("POP_TOP")
def pop_top(t: Interpreter, frame: Frame, _: None) -> None:
    frame.pop()


@handles("PUSH_NULL")
def push_null(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(None)


@handles("COPY")
def copy(t: Interpreter, frame: Frame, depth: int) -> None:
    frame.push(frame.stack[-depth])


@handles("SWAP")
def swap(t: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


@handles("LOAD_CONST")
def load_const(t: Interpreter, frame: Frame, constant: Any) -> None:
    frame.push(t.heap.made(constant))


@handles("BINARY_OP")
def binary_op(t: Interpreter, frame: Frame, symbol: str) -> None:
    name = operators.BINARY[symbol.removesuffix("=")]
    left, right = frame.pop_many(2)
    frame.push(operators.binary(t, name, left, right, in_place=symbol.endswith("=")))
    is_stored = frame.instructions[frame.next].op in ("SWAP", "STORE_GLOBAL", "STORE_DEREF")
    if (
        is_stored
        and symbol in _INCREMENTS
        and all(x.cls is int or x.cls is float for x in (left, right))
    ):
        t.heap.journal.accesses.increment = Increment(
            _INCREMENTS[symbol], left, right, frame.stack[-1]
        )


@handles("COMPARE_OP")
def compare_op(t: Interpreter, frame: Frame, symbol: str) -> None:
    frame.push(operators.compare(t, operators.COMPARISONS[symbol], *frame.pop_many(2)))


@handles("IS_OP")
def is_op(t: Interpreter, frame: Frame, negated: int) -> None:
    frame.push(boolean(operators.identical(t, *frame.pop_many(2)) != negated))


@handles("CONTAINS_OP")
def contains_op(t: Interpreter, frame: Frame, negated: int) -> None:
    item, container = frame.pop_many(2)
    frame.push(boolean(operators.contains(t, container, item) != negated))


@handles("TO_BOOL")
def to_bool(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(boolean(truth_at_branch(t, frame, frame.pop(), frame.index + 1)))


@handles("UNARY_NOT")
def unary_not(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(boolean(not operators.truth(t, frame.pop())))


for _op, _name in {"NEGATIVE": "neg", "POSITIVE": "pos", "INVERT": "invert"}.items():
    handles(f"UNARY_{_op}")(
        lambda t, frame, _, name=_name: frame.push(operators.unary(t, name, frame.pop()))
    )


@handles("FORMAT")
def format_value(t: Interpreter, frame: Frame, how: tuple[int, bool]) -> None:
    conversion, has_spec = how
    spec = frame.pop() if has_spec else EMPTY
    value = frame.pop()
    if conversion:
        value = to_text(t, (str, repr, ascii)[conversion - 1], value)
    frame.push(value if value.cls is str and not has_spec else to_text(t, format, value, spec))


@handles("BUILD_STRING")
def build_string(t: Interpreter, frame: Frame, count: int) -> None:
    frame.push(join(t, EMPTY, Sequence(t.heap, tuple, frame.pop_many(count))))
