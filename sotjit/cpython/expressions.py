"""Decompiles the values on a frame's stack into source expressions, from bytecode alone."""

from __future__ import annotations

import dis
import reprlib
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from sotjit.cpython.decode import ENDS_BLOCK, Instruction, Listing, per_listing

_LONGEST = 40  # Longer lists of operands become "...".
_ONLY_POP = (
    *("STORE_", "DELETE_", "POP_", "JUMP", "NOP", "END_FOR", "TO_BOOL", "MAKE_CELL", "COPY_FREE"),
    *("MAP_ADD", "DICT_", "RAISE", "RERAISE", "RETURN_VALUE"),
)
_EFFECTS = {"LOAD_CONST": 1, "MAKE_FUNCTION": 0, "SET_FUNCTION_ATTRIBUTE": -1}  # With no `raw`.
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_AND_CLEAR", "LOAD_DEREF")
_PREFIXES = {"UNARY_NEGATIVE": "-", "UNARY_POSITIVE": "+", "UNARY_INVERT": "~", "UNARY_NOT": "not "}
_DISPLAYS = {"BUILD_TUPLE": "({})", "BUILD_LIST": "[{}]", "BUILD_SET": "{{{}}}"}
_GROWN = {"LIST_APPEND": "[...]", "LIST_EXTEND": "[...]", "SET_ADD": "{...}", "SET_UPDATE": "{...}"}
_COMPREHENSIONS = {"<listcomp>": "[...]", "<setcomp>": "{...}", "<dictcomp>": "{...}"}
_TESTS = {
    ("IS_OP", 0): "is",
    ("IS_OP", 1): "is not",
    ("CONTAINS_OP", 0): "in",
    ("CONTAINS_OP", 1): "not in",
}


class Expression(NamedTuple):
    """The source text of a value on the stack, by which reports name it."""

    text: str
    compound: bool = False  # As an operand it needs brackets.
    implicit: bool = False  # A statement keeps it for itself, as `for` does its iterator.

    @property
    def operand(self) -> str:
        return f"({self.text})" if self.compound else self.text


Stack = tuple[Expression, ...]

_NULL = Expression("", implicit=True)


def on_stack(listing: Listing, index: int, depth: int) -> Expression:
    """The expression for the stack value at `depth` from the bottom, before instruction `index`."""
    stack, instruction = _stacks(listing).get(index, ()), listing.instructions[index]
    if depth == len(stack) - 1:  # One that is about to be assigned has that name.
        if instruction.op in ("STORE_FAST", "STORE_DEREF"):
            return Expression(listing.slot_names[instruction.arg])
    return stack[depth] if depth < len(stack) else _by_line(listing, index)


def _by_line(listing: Listing, index: int) -> Expression:
    return Expression(f"<the value at line {listing.lineno(index)}>")


@per_listing
def _stacks(listing: Listing) -> dict[int, Stack]:
    """The expressions on the stack before each instruction.

    Where branches join, expressions that differ merge into a conditional. Backward jumps are
    ignored.
    """
    stacks: dict[int, Stack] = {0: ()}
    waiting = {0}

    def reach(index: int, stack: Stack) -> None:
        if index not in stacks:
            stacks[index] = stack
            waiting.add(index)
        elif index in waiting:
            stacks[index] = tuple(map(_either, stacks[index], stack))

    while waiting:
        waiting.remove(index := min(waiting))
        stack, instruction = stacks[index], listing.instructions[index]
        if (handler := instruction.handler) and handler.target not in stacks:
            error = Expression("<the exception>")
            reach(
                handler.target, (*stack[: handler.depth], *[_NULL] * handler.pushes_offset, error)
            )
        if instruction.target is not None:
            keeps = instruction.op in ("JUMP", "JUMP_IF_OR_POP")
            reach(instruction.target, stack if keeps else stack[:-1])
        if instruction.op not in ENDS_BLOCK:
            reach(index + 1, _after(listing, index, stack))
    return stacks


def _either(one: Expression, other: Expression) -> Expression:
    if one == other:
        return one
    return Expression(f"{_short([one])} if ... else {_short([other])}", compound=True)


def _after(listing: Listing, index: int, stack: Stack) -> Stack:
    instruction = listing.instructions[index]
    op, arg, effect = instruction.op, instruction.arg, _effect(instruction)
    size = len(stack) + effect
    if op in _GROWN:
        return (*stack[: size - arg], Expression(_GROWN[op]), *stack[size - arg + 1 : size])
    if op.startswith(_ONLY_POP):
        return stack[:size]
    if op == "COPY":
        return (*stack, stack[-arg])
    if op == "SWAP":
        return (*stack[:-arg], stack[-1], *stack[1 - arg : -1], stack[-arg])
    if op == "UNPACK_SEQUENCE":
        items = (Expression(f"{stack[-1].operand}[{at}]") for at in reversed(range(arg)))
        return (*stack[:-1], *items)
    if op == "BEFORE_WITH":
        leave, enter = (f"{stack[-1].operand}.{name}" for name in ("__exit__", "__enter__()"))
        return (*stack[:-1], Expression(leave, implicit=True), Expression(enter))
    if op == "FOR_ITER":
        return (*stack, Expression(f"next({stack[-1].text})"))
    if op == "PUSH_EXC_INFO":
        return (*stack[:-1], Expression("<the earlier exception>", implicit=True), stack[-1])
    results = effect + 1 if op == "UNPACK_EX" else max(effect, 1)
    kept, operands = stack[: size - results], stack[size - results :]
    result = _result(listing, index, [each for each in operands if each != _NULL])
    return (*kept, *[result or _by_line(listing, index)] * results)


def _effect(instruction: Instruction) -> int:
    if instruction.op == "RETURN_GENERATOR":
        return 1  # What is sent first, which only 3.13 counts.
    if not instruction.raw:
        return _EFFECTS[instruction.op]
    return sum(dis.stack_effect(dis.opmap[name], arg, jump=False) for name, arg in instruction.raw)


def _result(listing: Listing, index: int, operands: Sequence[Expression]) -> Expression | None:
    op, arg = listing.instructions[index].op, listing.instructions[index].arg
    match op, operands:
        case "PUSH_NULL", _:
            return _NULL
        case _ if op in _VARIABLES:
            name = listing.slot_names[arg]
            return Expression(name) if name.isidentifier() else Expression("iter(...)", False, True)
        case "LOAD_GLOBAL" | "LOAD_NAME", _:
            return Expression(arg)
        case "LOAD_CONST", _ if arg is ...:
            return Expression("...")
        case "LOAD_CONST", _:
            return Expression(arg.co_name if type(arg) is CodeType else reprlib.repr(arg))
        case "MAKE_FUNCTION" | "SET_FUNCTION_ATTRIBUTE", [*_, function]:
            return function
        case "LOAD_ATTR", [owner]:
            return Expression(f"{owner.operand}.{arg}")
        case "LOAD_SUPER_ATTR", _:
            return Expression(f"super().{arg}")
        case "CALL", [function, _] if function.text in _COMPREHENSIONS:
            return Expression(_COMPREHENSIONS[function.text])
        case "CALL", [function, *args]:
            return _call(function, args, arg[1])
        case "CALL_KW", [function, *args, _]:  # The constant before it has the keywords.
            return _call(function, args, listing.instructions[index - 1].arg)
        case "CALL_FUNCTION_EX", [function, *_]:
            return Expression(f"{function.operand}(...)")
        case "BINARY_SUBSCR", [owner, key]:
            text = _short([key])
            return Expression(f"{owner.operand}[{text[1:-1] if _is_tuple(key, text) else text}]")
        case "BUILD_SLICE", _:
            return Expression(":".join("" if x.text == "None" else x.text for x in operands))
        case "BINARY_OP" | "COMPARE_OP" | "IS_OP" | "CONTAINS_OP", [left, right]:
            sign = arg.removesuffix("=") if op == "BINARY_OP" else _TESTS.get((op, arg), arg)
            sides = (_short([Expression(each.operand)]) for each in (left, right))
            return Expression(f" {sign} ".join(sides), compound=True)
        case _, [operand] if op in _PREFIXES:
            return Expression(_PREFIXES[op] + operand.operand, compound=True)
        case _ if op in _DISPLAYS:
            comma = "," * (op == "BUILD_TUPLE" and arg == 1)
            return Expression(_DISPLAYS[op].format(_short(operands) + comma))
        case "BUILD_MAP" | "BUILD_CONST_KEY_MAP", _:
            return Expression("{...}")
        case "FORMAT" | "BUILD_STRING", _:
            return Expression('f"..."')
        case "LIST_TO_TUPLE", _:
            return Expression("(...)")
        case "GET_ITER", [items]:
            return Expression(f"iter({items.text})", implicit=True)
    return None


def _call(function: Expression, args: list[Expression], keywords: Sequence[str]) -> Expression:
    positional = len(args) - len(keywords)
    named = [Expression(f"{key}={x.text}") for key, x in zip(keywords, args[positional:])]
    return Expression(f"{function.operand}({_short(args[:positional] + named)})")


def _is_tuple(key: Expression, text: str) -> bool:
    """Whether a subscript's text is one parenthesised tuple, whose parentheses can be dropped."""
    return not key.compound and text[:1] == "(" and ")" not in text[:-1] and "," in text


def _short(operands: Sequence[Expression]) -> str:
    text = ", ".join(each.text for each in operands)
    return text if len(text) <= _LONGEST and "<the " not in text else "..."
