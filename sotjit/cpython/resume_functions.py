"""Emits resume functions: bytecode that restores a suspended frame and runs part of it in CPython.

    def f(x):                    def f():                  # Written as Python.
        y = x + 1                    x, y = state[1], state[2]
        print(y)  # Break.           result = print(y)     # Its operands come from the state too.
        return y                     return result, exit   # Where tracing goes on.

A resume function has the original's name, file, lines and local variables, so tracebacks, warnings
and `locals()` cannot tell them apart. It finds its values in the state, which holds each suspended
frame's function, local slots and stack. The state arrives in an extra closure cell, which leaves
the numbering of the original's variables as it is.

There are four kinds. `run_instruction` is the one above, `run_rest` runs the frame to its end,
`run_raise` raises an exception in it, and `run_call` is for a caller of the frame that broke.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from bytecode import ConcreteBytecode, ConcreteInstr
from bytecode.concrete import ExceptionTableEntry
from bytecode.instr import InstrLocation

from sotjit.cpython import _objects
from sotjit.cpython.decode import (
    ENDS_BLOCK,
    LOOP_END,
    NULL_BELOW_CALLABLE,
    VERSION,
    Instruction,
    Listing,
    exception_table,
)

STATE_CELL = ".state"
Runner = Callable[[list[Any]], Any]


class Position(NamedTuple):
    """Where a frame is suspended. `filled` is false for each local or stack slot that is NULL."""

    listing: Listing
    instruction: int
    filled: tuple[bool, ...]

    @property
    def size(self) -> int:
        """The number of items that this frame takes in the state."""
        return 1 + len(self.filled)

    @property
    def line(self) -> tuple[str, int]:
        return self.listing.code.co_filename, self.listing.lineno(self.instruction)


# Given where a frame goes on and how much of the state stays, names that exit. A resume function
# that takes the exit returns the values to append to the state, and then the name.
Exits = Callable[[Position, int], object]


def run_instruction(position: Position, start: int, exits: Exits) -> Runner:
    """A resume function that runs the one instruction at `position`, and returns an exit.

    Instructions joined to that one run too. The frame's values begin at `state[start]`.
    """
    out = _ResumeFunctionBuilder(position, start, exits)
    instruction = out.instruction
    depth = len(out.stack)
    later = position.listing.instructions[position.instruction + 1 :]
    run = [instruction, *itertools.takewhile(lambda each: each.is_joined, later)]
    raw = [part for each in run for part in each.raw]
    effect = sum(dis.stack_effect(dis.opmap[n], arg, jump=False) for n, arg in raw)
    kept = depth + effect - 1 if instruction.op.startswith("CALL") else depth
    out.push_stack(real_nulls_from=kept)
    begin, last = out.size, len(out.code) + len(raw)
    out.add("NOP")  # If an inlined callee raises, 3.13 looks up the handler of the unit before.
    for name, arg in raw:
        out.add(name, arg)
    end = out.size

    def leave(index: int, new_depth: int) -> None:
        filled = (out.stack[:kept] + (True,) * new_depth)[:new_depth]
        out.leave(index, 0, filled)

    if instruction.op not in ENDS_BLOCK:
        leave(position.instruction + len(run), depth + effect)
    if instruction.target is not None:
        out.code[last].arg = out.size - end
        if instruction.op == "FOR_ITER":
            for name in LOOP_END:
                out.add(name)
        leave(instruction.target, depth - (instruction.op not in ("JUMP", "JUMP_IF_OR_POP")))
    out.catch(begin, end)
    return out.finish()


def run_raise(position: Position, start: int, exits: Exits) -> Runner:
    """A resume function that raises an exception as if from the instruction at `position`.

    The exception is the item after this frame in the state.
    """
    out = _ResumeFunctionBuilder(position, start, exits)
    out.fetch(start + position.size)
    begin = out.size
    out.add("RAISE_VARARGS", 1)
    out.catch(begin, out.size)
    return out.finish()


def run_call(position: Position, start: int, exits: Exits, callee: Runner, returns: bool) -> Runner:
    """A resume function for a frame that is suspended in a call, which calls `callee` in turn.

    If `returns`, the callee gives the call's result, and this frame exits to its next instruction.
    Otherwise the callee gives an exit, which is passed on.
    """
    out = _ResumeFunctionBuilder(position, start, exits)
    callable_ = ("LOAD_CONST", out.constant(callee))
    for name, arg in [("PUSH_NULL", None), callable_][:: 1 if NULL_BELOW_CALLABLE else -1]:
        out.add(name, arg)
    out.add("COPY", 3)
    begin = out.size
    for name in ("PRECALL", "CALL") if VERSION == (3, 11) else ("CALL",):
        out.add(name, 1)
    end = out.size
    out.add("SWAP", 2)
    out.add("POP_TOP")
    if returns:
        out.leave(position.instruction + 1, len(out.stack), (True,))
    else:
        out.add("RETURN_VALUE")
    out.catch(begin, end)
    return out.finish()


def run_rest(position: Position, start: int) -> Runner:
    """A resume function that runs the frame from `position` to its end, and returns its result."""
    out = _ResumeFunctionBuilder(position, start, None)
    out.push_stack(real_nulls_from=0, release=True)  # So that `del` frees a value.
    begin = out.size
    rest = position.listing.instructions[position.instruction :]
    for instruction in rest:
        if instruction.offset is not None:
            break
        for name, arg in instruction.raw:
            out.add(name, arg)
    end = out.size
    out.add("JUMP_FORWARD", (instruction.offset or 0) // 2)
    shift, original = out.size, position.listing.code
    if end > begin and (handler := out.instruction.handler):
        target = shift + (position.listing.instructions[handler.target].offset or 0) // 2
        out.protect(begin, end, target, handler.depth, handler.pushes_offset)
    for entry in exception_table(original):
        begin, end, target = (shift + at // 2 for at in (entry.start, entry.end, entry.target))
        out.protect(begin, end, target, entry.depth, entry.lasti)
    return out.finish(then=original)


def is_resume_function(code: CodeType) -> bool:
    return STATE_CELL in code.co_freevars


class _ResumeFunctionBuilder:
    """Assembles the bytecode of one resume function.

    The constructor emits the prologue, which restores the locals and leaves the state on top of the
    stack.
    """

    def __init__(self, position: Position, start: int, exits: Any) -> None:
        listing = position.listing
        self.position, self.start, self.exits = position, start, exits
        self.instruction: Instruction = listing.instructions[position.instruction]
        self.code: list[ConcreteInstr] = []
        self.table: list[ExceptionTableEntry] = []
        self.constants = list(listing.code.co_consts)
        self.size = 0  # In code units.
        slots = len(listing.slot_names)
        self.locals, self.stack = position.filled[:slots], position.filled[slots:]
        self.stack_start = start + 1 + slots

        own = slots - len(listing.code.co_freevars)
        cells = [s for s in range(own) if listing.slot_names[s] in listing.code.co_cellvars]
        self.add("COPY_FREE_VARS", slots - own + 1)
        for slot in cells:  # Without this, locals() would not look into the cells.
            self.add("MAKE_CELL", slot)
        self.add("RESUME", 2)  # This kind lets no signal in, for which no handler is set yet.
        self.add("LOAD_DEREF", slots)
        self.add("DELETE_DEREF", slots)
        for slot in range(own):
            if self.locals[slot]:
                self.fetch(start + 1 + slot)
                self.add("STORE_FAST", slot)
            elif slot in cells or slot < min(listing.code.co_argcount, 1):
                self.add("DELETE_FAST", slot)

    def add(self, name: str, arg: int | None = None) -> None:
        instruction = ConcreteInstr(name) if arg is None else ConcreteInstr(name, arg)
        self.code.append(instruction)
        self.size += instruction.size // 2 + instruction.use_cache_opcodes()

    def constant(self, value: object) -> int:
        self.constants.append(value)
        return len(self.constants) - 1

    def fetch(self, index: int) -> None:
        self.add("COPY", 1)
        self.add("LOAD_CONST", self.constant(index))
        self.add("BINARY_SUBSCR")

    def push_stack(self, real_nulls_from: int, release: bool = False) -> None:
        """Emit code that replaces the state, on top of the stack, with the frame's saved stack.

        Empty slots below `real_nulls_from` get a placeholder, as a real NULL could not be returned
        in a tuple. `release` also removes the frame's values from the state.
        """
        for depth, filled in enumerate(self.stack):
            if filled or depth < real_nulls_from:
                self.fetch(self.stack_start + depth)
            else:
                self.add("PUSH_NULL")
            self.add("SWAP", 2)
        if release:
            self.add("LOAD_CONST", self.constant(self.start))
            self.add("LOAD_CONST", self.constant(None))
            self.add("BUILD_SLICE", 2)
            self.add("DELETE_SUBSCR")
        else:
            self.add("POP_TOP")

    def leave(self, index: int, kept: int, pushed: tuple[bool, ...]) -> None:
        """Emit a return of the exit to instruction `index`, with the values now on the stack.

        The bottom `kept` values of the saved stack stay in the state, below those.
        """
        after = Position(self.position.listing, index, self.locals + self.stack[:kept] + pushed)
        self.add("LOAD_CONST", self.constant(self.exits(after, self.stack_start + kept)))
        self.add("BUILD_TUPLE", len(pushed) + 1)
        self.add("RETURN_VALUE")

    def catch(self, begin: int, end: int) -> None:
        """Emit a handler for the code from `begin` to `end` that exits to the original's handler.

        It emits nothing if the original instruction has no handler.
        """
        if handler := self.instruction.handler:
            self.protect(begin, end, self.size, 0, False)
            if handler.pushes_offset:
                self.add("LOAD_CONST", self.constant(0))
                self.add("SWAP", 2)
            self.leave(handler.target, handler.depth, (True,) * (1 + handler.pushes_offset))

    def protect(self, begin: int, end: int, target: int, depth: int, pushes_offset: bool) -> None:
        self.table.append(ExceptionTableEntry(begin, end - 1, target, depth, pushes_offset))

    def finish(self, then: CodeType | None = None) -> Runner:
        original = self.position.listing.code
        if then:  # The original's line table counts from the first line.
            where = InstrLocation(original.co_firstlineno, original.co_firstlineno, None, None)
        else:
            line, last, column, last_column = self.position.listing.location(
                self.position.instruction
            )
            line = line or original.co_firstlineno
            where = InstrLocation(line, line if column is None else last, column, last_column)
        assembly = ConcreteBytecode(exception_table=self.table)
        assembly.first_lineno = original.co_firstlineno
        for instruction in self.code:
            instruction.location = where
            cache = ConcreteInstr("CACHE", 0, location=where)
            assembly.extend([instruction, *[cache] * instruction.use_cache_opcodes()])
        made = assembly.to_code(stacksize=0, compute_exception_stack_depths=False)
        code = original.replace(
            co_code=made.co_code + (then.co_code if then else b""),
            co_linetable=made.co_linetable + (then.co_linetable if then else b""),
            co_exceptiontable=made.co_exceptiontable,
            co_consts=tuple(self.constants),
            co_freevars=(*original.co_freevars, STATE_CELL),
            co_stacksize=original.co_stacksize + 4,
            co_argcount=min(original.co_argcount, 1),  # super() wants a first argument.
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=original.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        )
        return partial(_objects.enter, code, self.start)
