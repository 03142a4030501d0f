"""Finds a code object's statements and loops, along the paths that it takes with no exception."""

from __future__ import annotations

import bisect
import dis
from typing import NamedTuple

from sotjit.cpython.decode import ENDS_BLOCK, Instruction, Listing, per_listing

# The stack effects that `dis` does not give, or not alike in all versions.
_EFFECTS = {
    "LOAD_CONST": 1,
    "MAKE_FUNCTION": 0,
    "SET_FUNCTION_ATTRIBUTE": -1,
    "RETURN_GENERATOR": 1,
}


class Stack(NamedTuple):
    """The shape of a frame's stack before an instruction."""

    depth: int
    blocks: int  # How many of the items belong to enclosing `for` and `with` statements.
    iterators: tuple[int, ...]  # Where those of the running `for` loops lie, comprehensions' too.

    def resized(self, change: int) -> Stack:
        depth = self.depth + change
        return Stack(depth, min(self.blocks, depth), tuple(k for k in self.iterators if k < depth))


class ControlFlow:
    """Instructions are named by their indices in the listing. Exception handlers are left out."""

    def __init__(self, listing: Listing) -> None:
        instructions = listing.instructions
        self.stacks = _stacks(instructions)
        jumps = [(k, to) for k in sorted(self.stacks) if (to := instructions[k].target) is not None]
        last_jumps = {to: k for k, to in jumps if to <= k}
        self.loops = [range(to, last_jumps[to] + 1) for to in sorted(last_jumps)]
        targets = {to for _, to in jumps}
        self.statements = [
            k
            for k, stack in sorted(self.stacks.items())
            if stack.depth == stack.blocks and _starts_line(instructions, k, k in targets)
        ]
        entries = (k for k in self.stacks if instructions[k].op == "BEFORE_WITH")
        self.with_statements = {*map(self.statement_of, entries)}
        self._offsets = [(x.offset, k) for k, x in enumerate(instructions) if x.offset is not None]

    def index_at(self, offset: int) -> int:
        """The instruction that a frame with this `f_lasti` is running."""
        return self._offsets[bisect.bisect(self._offsets, offset, key=lambda x: x[0]) - 1][1]

    def statement_of(self, index: int) -> int | None:
        """The first instruction of the statement. Of a compound one, only the header counts."""
        before = bisect.bisect(self.statements, index)
        return self.statements[before - 1] if before and index in self.stacks else None

    def loops_around(self, index: int) -> list[range]:
        """The instructions of each loop that has this one, outermost first."""
        return [loop for loop in self.loops if index in loop]


control_flow = per_listing(ControlFlow)


def _starts_line(instructions: list[Instruction], index: int, is_target: bool) -> bool:
    before, this = instructions[index - 1], instructions[index]
    if this.offset is None or this.lineno is None or this.op == "NOP":
        return False
    return is_target or before.lineno != this.lineno or before.op == "NOP"


def _stacks(instructions: list[Instruction]) -> dict[int, Stack]:
    found: dict[int, Stack] = {}
    pending = [(0, Stack(0, 0, ()))]
    while pending:
        index, stack = pending.pop()
        if index in found:
            continue
        found[index], instruction = stack, instructions[index]
        op, (depth, blocks, iterators) = instruction.op, stack
        if instruction.target is not None:
            pending.append(
                (instruction.target, stack.resized(-(op not in ("JUMP", "JUMP_IF_OR_POP"))))
            )
        if op in ("FOR_ITER", "BEFORE_WITH") and depth == blocks + 1:
            blocks = depth
        if op == "FOR_ITER":
            iterators += (depth - 1,)
        if op not in ENDS_BLOCK:
            pending.append(
                (index + 1, Stack(depth, blocks, iterators).resized(_effect(instruction)))
            )
    return found


def _effect(instruction: Instruction) -> int:
    if instruction.op in _EFFECTS:
        return _EFFECTS[instruction.op]
    return sum(dis.stack_effect(dis.opmap[name], arg, jump=False) for name, arg in instruction.raw)
