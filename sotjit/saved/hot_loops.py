"""Decides when a saved model's `while` loop becomes one native call, and keeps those calls.

Python runs a loop's first turns, which compiles its fragments. Once the loop has run enough turns
at the same sizes to pay for it, those are joined (loop_assembly.py), and the executable runs the
remaining turns. Later calls with these sizes use it from the first turn.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from sotjit import errors
from sotjit.backends.native import target_for
from sotjit.config import Options
from sotjit.host import locks
from sotjit.host.interrupts import reraise_if_signalled
from sotjit.saved import loop_assembly
from sotjit.saved.fragments import MOST_NUMBERS
from sotjit.saved.loop_assembly import AssembledLoop, NotNative, Sites
from sotjit.saved.program import (
    Ops,
    Plain,
    Program,
    While,
    assigned_in,
    read_first,
    statements,
    used_in,
)

_TURNS_TO_PAY = 16  # Assembling takes about as long as Python's share of so many turns.
_MOST_VARIANTS = 32


@dataclasses.dataclass
class _Variant:
    """A loop at one set of sizes."""

    turns: int = 0  # About how many Python has run.
    due: float = _TURNS_TO_PAY  # It doubles with each failure to assemble.
    assembled: AssembledLoop | None = None


def may_be_native(loop: While, program: Program) -> bool:
    """Whether the loop needs no array of tensors, and changes no integer that decides a size."""
    changing = program.sizing & assigned_in(loop.body)
    return not any(
        isinstance(each, Plain)
        or (isinstance(each, Ops) and not changing.isdisjoint(read_first(each.calls)))
        for each in statements(loop.body)
    )


class HotLoop:
    """The native forms of one `while` statement, by the sizes at its head."""

    def __init__(self, loop: While, program: Program, sites: Sites, options: Options) -> None:
        self.loop, self.sites, self.options = loop, sites, options
        self.variants: dict[Hashable, _Variant] = {}
        sizing = program.sizing - assigned_in(loop.body)
        slots = (loop.live & used_in(loop)) - (set(program.weights.values()) - sizing)
        self.slots = [(slot.number, slot in sizing) for slot in slots]

    def finish(self, values: list[Any], turn: int) -> bool:
        """Run the turns from this one on natively if that is possible, and say whether it was."""
        if turn & (
            turn - 1
        ):  # Only powers of two look, so a loop that stays in Python loses little.
            return False
        if (key := self._key(values)) not in self.variants and len(self.variants) >= _MOST_VARIANTS:
            self.variants = {}
        variant = self.variants.setdefault(key, _Variant())
        variant.turns += max(turn // 2, 1)
        if not variant.assembled and variant.turns >= variant.due:
            self._assemble(variant, values)
        start = time.perf_counter()
        if not (variant.assembled and variant.assembled.run(values)):
            return False
        for fragment in variant.assembled.fragments[:1]:  # A report gives the first all the time.
            if (info := fragment.info) and info.watchers:
                info.count_call(time.perf_counter() - start)
        return True

    def _assemble(self, variant: _Variant, values: Sequence[Any]) -> None:
        with locks.COMPILE:
            try:
                target = target_for(self.options)
                variant.assembled = loop_assembly.assemble(self.loop, self.sites, values, target)
            except NotNative:
                variant.due *= 2
            except Exception as error:
                reraise_if_signalled(error)
                variant.due = math.inf
                errors.report_internal(error, "a loop of a saved model")

    def _key(self, values: Sequence[Any]) -> Hashable:
        return tuple([_type_of(values[number], is_read) for number, is_read in self.slots])


def _type_of(value: object, is_read: bool) -> Hashable:
    """All that the choice of a fragment can depend on."""
    if not isinstance(value, paddle.Tensor):
        return None
    contents = is_read and value.size <= MOST_NUMBERS and value.numpy().tobytes()
    return value.dtype, contents, *value.shape
