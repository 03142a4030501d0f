"""The fragments and sites of a saved model: compiled runs of ops, and where they are cached."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from sotjit.backends.native import UnlinkedGraph
from sotjit.backends.native.callable_graph import CallableGraph
from sotjit.diagnostics.events import FragmentInfo
from sotjit.graph import sizes
from sotjit.graph.ir import leaves
from sotjit.saved.donation import InPlace
from sotjit.saved.program import OpCall, Program, Slot, read_first
from sotjit.saved.tracing import TraceInput, symbol_name

MOST_NUMBERS = 16  # In a tensor whose elements become symbols.


def run_eagerly(calls: Sequence[OpCall], values: list[Any]) -> None:
    for call in calls:
        results = list(leaves(call.target(*call.arguments(values))))
        if any(call.results[len(results) :]):  # As when `unbind` gets a shorter axis.
            raise IndexError(f"{call.name} gives {len(results)} results, not {len(call.results)}")
        for slot in call.dead:
            values[slot.number] = None
        for result, tensor in zip(call.results, results):
            if result:
                values[result.number] = tensor


@dataclass(eq=False)
class ProgramFragment:
    """Compiled code for the next `length` op calls of a program.

    With no `code`, they run eagerly.
    """

    length: int
    conditions: str = "True"
    code: UnlinkedGraph | Callable[..., Sequence[Any]] | None = None
    inputs: Sequence[int] = ()  # The numbers of slots, as are `outputs` and `released`.
    symbols: Sequence[int] = ()  # Positions among the site's.
    outputs: Sequence[int] = ()
    released: Sequence[int] = ()
    in_place: InPlace | None = None
    info: FragmentInfo | None = None  # For reports in this process. It is not pickled.

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__} | {"info": None}

    def link(self, numbers: Sequence[int]) -> None:
        """Compile the guards and load the code, for a call in this process with these symbols."""
        self._test = compile(self.conditions, "<sotjit guards>", "eval")
        self._function: Any = self.code
        self.callable: CallableGraph | None = None
        self.hints = numbers
        if type(self.code) is UnlinkedGraph:
            self._function, self.callable = self.code.link_with_segments()

    def fits(self, numbers: Sequence[int]) -> bool:
        if self.conditions == "True":
            return True
        symbols = {symbol_name(position): number for position, number in enumerate(numbers)}
        return eval(self._test, sizes.NAMESPACE | symbols)

    def run(self, values: list[Any], numbers: Sequence[int]) -> None:
        given = values
        if self.in_place:
            given, numbers = self.in_place.donate(values, numbers)
        tensors = [given[number] for number in self.inputs]
        results = self._function(*tensors, *[numbers[position] for position in self.symbols])
        for number in self.released:
            values[number] = None
        for number, tensor in zip(self.outputs, results):
            values[number] = tensor
        if self.in_place:
            for slot, tensor in self.in_place.results(given, numbers).items():
                values[slot.number] = tensor


class ProgramSite:
    """A position in a straight run of op calls, with the fragments that start there."""

    def __init__(self, calls: Sequence[OpCall], program: Program, dynamic: bool) -> None:
        self.calls, weights = calls, set(program.weights.values())
        self.fragments: dict[Hashable, list[ProgramFragment]] = {}
        # For each operand: its declared sizes, whether to read its elements, and if as symbols.
        self.operands: list[tuple[Slot, Sequence[int | None] | None, bool, bool]] = []
        for slot in read_first(calls):
            if slot in program.sizing or slot not in weights:
                spec, varies = program.specs[slot.number], dynamic and slot not in weights
                declared = spec.shape if spec else None
                self.operands.append((slot, declared, slot in program.sizing, varies))

    def describe(self, values: Sequence[Any]) -> tuple[tuple[Hashable, ...], list[int]]:
        """The cache key for the current tensors, and the values of its symbols.

        The key has the dtypes and fixed sizes, with None for each symbolic one.
        """
        key, numbers = [], list[int]()

        def pattern(real: Sequence[int], free: Sequence[bool]) -> tuple[int | None, ...]:
            numbers.extend(n for n, is_free in zip(real, free) if is_free)
            return tuple([None if is_free else n for n, is_free in zip(real, free)])

        for slot, declared, is_read, varies in self.operands:
            tensor, contents = values[slot.number], None
            real = tensor.shape
            if declared is None or len(declared) != len(real):
                declared = [None] * len(real)
            if is_read and tensor.size <= MOST_NUMBERS:
                shape, data = tuple(real), tensor.numpy().ravel().tolist()
                contents = pattern(data, [varies and n >= 0 for n in data])
            else:
                # A size that is not the declared one will probably change again.
                shape = pattern(real, [varies and 0 < n != own for n, own in zip(real, declared)])
            key.append((tensor.dtype, TraceInput(slot, shape, contents)))
        return tuple(key), numbers

    def find(self, key: Hashable, numbers: Sequence[int]) -> ProgramFragment | None:
        return next((each for each in self.fragments.get(key, ()) if each.fits(numbers)), None)

    @property
    def count(self) -> int:
        return sum(map(len, self.fragments.values()))
