"""Adds slots and statements to a `Program`, for the importers of both formats and for passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sotjit.saved.program import Block, OpCall, Ops, Plain, Program, Slot, Spec, Unsupported


class ProgramBuilder:
    def __init__(self, program: Program | None = None, block: Block | None = None) -> None:
        """By default it writes the body of an empty program."""
        self.program = program or Program({}, {}, [], [], [])
        self.block = self.program.body if block is None else block
        self.results: list[Slot] = []  # Of the current op.
        self.gives_lists = False  # Whether any of them is in a list.

    def new_slot(self, spec: Spec | None = None) -> Slot:
        self.program.specs.append(spec)
        return Slot(len(self.program.specs) - 1)

    def spec(self, slot: Slot) -> Spec:
        if (spec := self.program.specs[slot.number]) is None:
            raise Unsupported("it has a tensor of no stated type")
        return spec

    def call(self, target: Callable[..., Any], *args: Any, results: Sequence[Slot] = ()) -> Slot:
        """Append an op call, and return its first result's slot.

        By default it has one new result.
        """
        is_last, results = results is self.results, results or [self.new_slot()]
        self.append(OpCall(target, args, tuple(results), is_last and self.gives_lists))
        return results[0]

    def append(self, call: OpCall) -> None:
        if not (self.block and isinstance(self.block[-1], Ops)):
            self.block.append(Ops([]))
        last = self.block[-1]
        assert isinstance(last, Ops)
        last.calls.append(call)

    def last(self, target: Callable[..., Any], *args: Any) -> None:
        """Append the op call that produces the results of the op which is being converted."""
        self.call(target, *args, results=self.results)

    def plain(self, function: Callable[..., Any], *args: Any, result: Slot | None) -> None:
        self.block.append(Plain(OpCall(function, args, (result,))))
