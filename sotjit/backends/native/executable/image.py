"""Lays descriptors out as one array of words, and notes which of them must be relocated."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from sotjit.backends.native.executable.data import Relocations
from sotjit.backends.native.executable.descriptors import (
    Address,
    Code,
    OffsetTable,
    SelectedAddress,
    Table,
    Word,
    length_prefixed,
)
from sotjit.backends.native.executable.formulas import Formula, Formulas, IntOrFormula

_OWN_WORDS = 2  # The start of a `Header` in `runtime/program.h`, before the caller's words.


class WordImage:
    """A tree of descriptors, flattened into one array of words that begins with `header`.

    The contents of each `OffsetTable` are not stored. The runner appends them for a call's sizes.
    """

    def __init__(self, header: Sequence[Word], formulas: Formulas) -> None:
        self.formulas, self.words = formulas, [0] * (_OWN_WORDS + len(header))
        self.codes: dict[Code, int] = {}
        self._code: list[int] = []
        self._numbers: list[int] = []
        self._addresses: dict[int, Address] = {}  # By the position of the word that holds it.
        self._starts: dict[Address, IntOrFormula] = {None: 0}
        self._filled: dict[OffsetTable, None] = {}

        self._write(_OWN_WORDS, header)
        fills = [Table([each.generator, each, *each.parameters]) for each in self._filled]
        self._write(1, [length_prefixed(fills)])
        end: IntOrFormula = len(self.words)
        for each in self._filled:
            self._starts[each], end = end, formulas.apply("add", end, each.length)
        self.words[0] = formulas.formula(end).position
        for position, address in self._addresses.items():
            self._write(position, [self._start(address)])

    def to_bytes(self) -> bytes:
        return array("q", self.words).tobytes()

    def relocations(self) -> Relocations:
        fields = self._code, self._numbers, self._addresses
        return Relocations(*(array("q", field).tobytes() for field in fields))

    def _write(self, start: int, words: Sequence[Word]) -> None:
        for position, word in enumerate(words, start):
            if type(word) is int:
                self.words[position] = word
            elif isinstance(word, Table | OffsetTable | SelectedAddress):
                self._addresses[position] = word
                self._place(word)
            elif isinstance(word, Code):
                self._code += position, self.codes.setdefault(word, len(self.codes))
            elif word is not None:
                if isinstance(number := self.formulas.of(word), Formula):
                    self._numbers += position, number.position
                else:
                    self.words[position] = number

    def _place(self, address: Address) -> None:
        if isinstance(address, OffsetTable):
            self._filled[address] = None
        elif isinstance(address, SelectedAddress):
            self._place(address.if_true)
            self._place(address.if_false)
        elif address is not None and address not in self._starts:
            start = self._starts[address] = len(self.words)
            self.words += [0] * len(address.words)
            self._write(start, address.words)

    def _start(self, address: Address) -> IntOrFormula:
        if not isinstance(address, SelectedAddress):
            return self._starts[address]
        starts = self._start(address.if_true), self._start(address.if_false)
        return self.formulas.apply("select", address.condition, *starts)
