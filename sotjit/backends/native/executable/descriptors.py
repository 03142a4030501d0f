"""Descriptors: the tables of 64-bit words from which launches and kernels read what to do.

Machine code contains no sizes, so one compile serves every shape. Sizes, strides and the addresses
of other tables are words in a descriptor instead. A planner builds it as a tree of the objects
below, and `image` flattens that into one array. For a kernel over `n` rows, where `n` is a symbol:

    planned:  Table([Code("scan_rows", ...), 64, 2 * n, Table([7, 8])])

    stored:   word 10  0      relocation: the address of scan_rows
              word 11  64
              word 12  0      relocation: the formula 2 * n
              word 13  14     relocation: a word's position, to become its address
              word 14  7
              word 15  8

    bound:    with n = 5, words 10 to 13 are &scan_rows, 64, 10 and &words[14]

Code addresses are filled in when the executable is loaded, and the rest when a call has new sizes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sotjit.backends.native.executable.formulas import Formula
from sotjit.backends.native.executable.planning import Condition
from sotjit.graph.sizes import Size, Sym


@dataclass(frozen=True)
class Code:
    """A word for the address of the function `name`, whose IR `write(*arguments)` returns.

    Nothing is written or compiled until the executable is built, and equal records share their
    code.
    """

    name: str
    write: Callable[..., str]
    arguments: tuple[Hashable, ...]


class Table:
    """A word for the address of a list of further words."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.words = tuple(words)


class TableGenerator(enum.IntEnum):
    """The function of `runtime/tables.c` that fills an `OffsetTable`."""

    GRID = 0
    WINDOWS = 1


@dataclass(frozen=True)
class OffsetTable:
    """A word for the address of `length` offsets, which the runner computes for a call's sizes."""

    generator: TableGenerator
    length: Size
    parameters: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class SelectedAddress:
    """A word for one of two addresses, chosen in each call by a condition on its sizes."""

    condition: Sym
    if_true: Address
    if_false: Address


Address: TypeAlias = "Table | OffsetTable | SelectedAddress | None"
Word: TypeAlias = "Size | Formula | Code | Address"


def select_address(condition: Condition, if_true: Address, if_false: Address) -> Address:
    """One of two addresses: chosen now if the condition is known, and otherwise in each call."""
    if isinstance(condition, Sym):
        return SelectedAddress(condition, if_true, if_false)
    return if_true if condition else if_false


def length_prefixed(items: Sequence[Word]) -> Table:
    """A table with the number of items and then the items: a `List` or `Numbers` struct in C."""
    return Table([len(items), *items])
