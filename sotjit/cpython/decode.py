"""Turns each CPython version's bytecode into one instruction set.

The set keeps CPython's stack layout and most of its names. Fused opcodes are split, and opcodes
that differ only in spelling are merged. Each instruction remembers how to say itself in real
bytecode.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeVar

VERSION = sys.version_info[:2]
NULL_BELOW_CALLABLE = VERSION < (3, 13)
Raw = tuple[str, int | None]  # A real opcode's name and argument.

_RENAMED = {
    "RESUME": "NOP",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "INTRINSIC_UNARY_POSITIVE": "UNARY_POSITIVE",
    "INTRINSIC_LIST_TO_TUPLE": "LIST_TO_TUPLE",
    "INTRINSIC_STOPITERATION_ERROR": "STOPITERATION_ERROR",
}
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
_FORMATS = {"FORMAT_SIMPLE": (0, False), "FORMAT_WITH_SPEC": (0, True)}
# What FOR_ITER jumps to and then skips when the iterator is exhausted.
LOOP_END = {(3, 11): [], (3, 12): ["END_FOR"], (3, 13): ["END_FOR", "POP_TOP"]}[VERSION]
# For finding runs of instructions with a regular expression.
_LETTERS = dict.fromkeys(("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"), "L")
_LETTERS |= {"COPY": "C", "BINARY_SUBSCR": "I", "LOAD_ATTR": "A", "BINARY_OP": "O", "SWAP": "W"}
_LETTERS |= {"STORE_SUBSCR": "S", "STORE_ATTR": "T"}
_PUSHES = {"L": 1, "A": 0, "I": -1, "O": -1}  # The net effect on the stack.
_READS = str.maketrans("ST", "IA")  # For each store, the read of the same place.
ENDS_BLOCK = ("JUMP", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE")

T = TypeVar("T")


class ExceptionHandler(NamedTuple):
    """An exception table entry: jump to instruction `target`, with the stack cut to `depth`."""

    target: int
    depth: int
    pushes_offset: bool


@dataclass(slots=True)
class Instruction:
    """One instruction of the version-independent set. `raw` is the real bytecode that does it."""

    op: str
    arg: Any = None  # For a jump, `target` holds the destination.
    raw: tuple[Raw, ...] = ()
    target: int | None = None
    handler: ExceptionHandler | None = None
    offset: int | None = None  # In the real code; None for the later parts of a split opcode.
    lineno: int | None = None
    # It is a later part of a statement such as `counts[k] += 1`. Nothing may come between it and
    # the instruction before, as CPython lets no other thread in there.
    is_joined: bool = False


class Listing:
    """A code object decoded into instructions. It refers to the code object only weakly."""

    def __init__(self, code: CodeType) -> None:
        self._original = weakref.ref(code, functools.partial(_listings.pop, id(code)))
        self._copy = code.replace()  # A suspended frame's function may be given other code.
        self.analyses: dict[object, Any] = {}
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slot_names = (*code.co_varnames, *cells, *code.co_freevars)
        self.instructions = _decode(code)

    @property
    def code(self) -> CodeType:
        return self._original() or self._copy

    def lineno(self, index: int) -> int:
        return self.instructions[index].lineno or self.code.co_firstlineno

    def location(self, index: int) -> tuple[int | None, int | None, int | None, int | None]:
        """An instruction's first and last line, and its first and last column."""
        later = (x.offset for x in self.instructions[index + 1 :] if x.offset is not None)
        last_unit = next(later, len(self._copy.co_code)) // 2 - 1
        return next(itertools.islice(self._copy.co_positions(), last_unit, None))


_listings: dict[int, Listing] = {}  # By identity, as code from different files can compare equal.


def decode(code: CodeType) -> Listing:
    if (listing := _listings.get(id(code))) is None:
        listing = _listings.setdefault(id(code), Listing(code))
    return listing


def per_listing(analyse: Callable[[Listing], T]) -> Callable[[Listing], T]:
    """Cache an analysis of a listing on that listing, so that both are freed together."""

    @functools.wraps(analyse)
    def cached(listing: Listing) -> T:
        if analyse not in listing.analyses:
            listing.analyses[analyse] = analyse(listing)
        return listing.analyses[analyse]

    return cached


def exception_table(code: CodeType) -> list[Any]:
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]


def _decode(code: CodeType) -> list[Instruction]:
    result: list[Instruction] = []
    index_at: dict[int, int] = {}
    prefixes: list[dis.Instruction] = []
    lines: dict[int | None, int | None] = {}  # So that a line's instructions share one number.
    for real in dis.get_instructions(code):
        index_at[real.offset] = len(result)
        if real.opname in _PREFIXES:
            prefixes.append(real)
            continue
        parts = list(_normalise(code, real, prefixes))
        parts[0].offset = (prefixes[0] if prefixes else real).offset
        lineno = real.positions and real.positions.lineno
        for part in parts:
            part.lineno, part.raw = lines.setdefault(lineno, lineno), _shared(part.raw)
        result += parts
        prefixes = []
    for instruction in result:
        if instruction.target is not None:
            skipped = {"FOR_ITER": len(LOOP_END), "SEND": int(VERSION > (3, 11))}
            instruction.target = index_at[instruction.target] + skipped.get(instruction.op, 0)
    for entry in exception_table(code):
        handler = ExceptionHandler(index_at[entry.target], entry.depth, entry.lasti)
        for instruction in result[index_at[entry.start] : index_at.get(entry.end)]:
            instruction.handler = handler
    for instruction in result:
        instruction.handler = _written_handler(result, instruction.handler)
    _join_updates(result)
    return result


@functools.lru_cache(maxsize=2**11)
def _shared(raw: tuple[Raw, ...]) -> tuple[Raw, ...]:
    """Intern real bytecode, as the thousands of instructions of a model have little variety."""
    return raw


def _join_updates(instructions: list[Instruction]) -> None:
    """Set `is_joined` within updates like `a[k] += n`, so that no graph break splits them.

    It covers updates of an item or attribute that contain no call, `a[k] = a[k] + n` too.
    """
    letters = "".join(_LETTERS.get(each.op, " ") for each in instructions)
    spans = [x.span() for x in re.finditer(r"CCI[LAIO]+OWWS|CA[LAIO]+OWT", letters)]
    for store in re.finditer(r"(?<=[LAI])[ST]", letters):
        place = _operands_start(letters, store.start(), 1 + (store[0] == "S"))
        value = None if place is None else _operands_start(letters, place, 1)
        if value is not None and place is not None:
            keys = [
                (letters[k].translate(_READS), instructions[k].arg)
                for k in range(value, store.end())
            ]
            read = keys[place - value :]
            if any(keys[k : k + len(read)] == read for k in range(place - value)):
                spans.append((value, store.end()))
    targets = {each.target for each in instructions}
    for start, end in spans:
        first, *others = instructions[start:end]
        is_straight = targets.isdisjoint(range(start + 1, end))
        if is_straight and all(
            x.handler == first.handler and x.lineno == first.lineno for x in others
        ):
            for instruction in others:
                instruction.is_joined = True


def _operands_start(letters: str, end: int, count: int) -> int | None:
    """The index of the first instruction that computes the top `count` stack values at `end`.

    It is None unless all the instructions between are loads, subscripts or binary operators.
    """
    while count and end and letters[end - 1] in _PUSHES:
        end -= 1
        count -= _PUSHES[letters[end]]
    return None if count else end


def _written_handler(
    instructions: list[Instruction], handler: ExceptionHandler | None
) -> ExceptionHandler | None:
    """The exception handler that the source code has, skipping those 3.12 adds to generators."""
    while handler and instructions[handler.target].op in ("CLEANUP_THROW", "STOPITERATION_ERROR"):
        handler = instructions[handler.target].handler
    return handler


def _plain(name: str, arg: int | None = None) -> Instruction:
    return Instruction(name, arg, ((name, arg),))


def _with_null(load: Instruction, wanted: object) -> list[Instruction]:
    """A load instruction, followed if `wanted` by the push of the NULL that a call needs."""
    if not wanted:
        return [load]
    return [load, _plain("PUSH_NULL"), *([_plain("SWAP", 2)] if NULL_BELOW_CALLABLE else [])]


def _normalise(
    code: CodeType, real: dis.Instruction, prefixes: list[dis.Instruction]
) -> Iterator[Instruction]:
    name, arg, value = real.opname, real.arg or 0, real.argval
    raw: tuple[Raw, ...] = ((name, real.arg),)
    if name.startswith("CALL_INTRINSIC") and real.argrepr in _RENAMED:
        yield Instruction(_RENAMED[real.argrepr], None, raw)
    elif name == "CALL":
        names = [code.co_consts[p.arg or 0] for p in prefixes if p.opname == "KW_NAMES"]
        before = tuple((p.opname, p.arg) for p in prefixes if p.opname != "EXTENDED_ARG")
        yield Instruction("CALL", (arg, names[0] if names else ()), before + raw)
    elif name == "LOAD_GLOBAL":
        yield from _with_null(Instruction(name, value, ((name, arg & ~1),)), arg & 1)
    elif name == "LOAD_METHOD":
        yield from _with_null(Instruction("LOAD_ATTR", value, (("LOAD_ATTR", arg),)), True)
    elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and VERSION > (3, 11):
        yield from _with_null(Instruction(name, value, ((name, arg & ~1),)), arg & 1)
    elif name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST"):
        first, second = re.findall("[A-Z]+_FAST", name)
        yield from (_plain(first, arg >> 4), _plain(second, arg & 15))
    elif name == "RETURN_CONST":
        yield from (Instruction("LOAD_CONST", value), _plain("RETURN_VALUE"))
    elif name in ("BINARY_SLICE", "STORE_SLICE"):
        yield from (_plain("BUILD_SLICE", 2), _plain(name.replace("SLICE", "SUBSCR")))
    elif name == "BINARY_OP":
        yield Instruction(name, real.argrepr, raw)
    elif name == "COMPARE_OP" and VERSION >= (3, 13) and arg & 16:
        yield from (Instruction(name, value, ((name, arg & ~16),)), _plain("TO_BOOL"))
    elif name == "FORMAT_VALUE":
        yield Instruction("FORMAT", (arg & 3, bool(arg & 4)), raw)
    elif name == "CONVERT_VALUE" or name in _FORMATS:
        yield Instruction("FORMAT", _FORMATS.get(name, (arg, False)), raw)
    elif name == "MAKE_FUNCTION":
        yield Instruction(name)
        yield from (Instruction("SET_FUNCTION_ATTRIBUTE", f) for f in (8, 4, 2, 1) if arg & f)
    elif name == "RERAISE":  # Its argument would restore an offset into other code.
        yield _plain(name, 0)
    elif real.opcode in dis.hasjrel:
        yield _jump(name, value)
    else:
        by_value = real.opcode in dis.hasconst or real.opcode in dis.hasname or name == "COMPARE_OP"
        yield Instruction(_RENAMED.get(name, name), value if by_value else real.arg, raw)


def _jump(name: str, offset: int) -> Instruction:
    """Decode any jump opcode.

    Its real form is a forward jump, whose distance is filled in later.
    """
    forward = name.replace("BACKWARD", "FORWARD").removesuffix("_NO_INTERRUPT")
    op, arg = forward.replace("_FORWARD", ""), None
    if op.endswith("NONE"):
        op, arg = "POP_JUMP_IF_NONE", "NOT" not in op
    elif "_IF_" in op:
        op, arg = re.sub("_TRUE|_FALSE", "", op), "TRUE" in op
    return Instruction(op, arg, ((forward, 0),), target=offset)
