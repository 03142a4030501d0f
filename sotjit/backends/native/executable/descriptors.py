"""Descriptors: the tables of words from which a step and its kernels read what to do.

A word is a number, which may be symbolic, or stands for an address. Nothing here has an address
yet, and nothing is compiled; `image` lays it all out.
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
    """The address of the function `name`, in the LLVM module that `write(*arguments)` gives."""

    name: str
    write: Callable[..., str]
    arguments: tuple[Hashable, ...]


class Table:
    """The address of some words."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.words = tuple(words)


class Filler(enum.IntEnum):
    """The functions of `runtime/tables.c`, which says what each takes and writes."""

    GRID = 0
    WINDOWS = 1


@dataclass(frozen=True)
class Filled:
    """The address of `length` words that the runner works out from the sizes of a call."""

    filler: Filler
    length: Size
    parameters: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class SelectedAddress:
    """One of two addresses."""

    condition: Sym
    if_true: Address
    if_false: Address


Address: TypeAlias = "Table | Filled | SelectedAddress | None"
Word: TypeAlias = "Size | Formula | Code | Address"


def choice(condition: Condition, if_true: Address, if_false: Address) -> Address:
    if isinstance(condition, Sym):
        return SelectedAddress(condition, if_true, if_false)
    return if_true if condition else if_false


def counted(items: Sequence[Word]) -> Table:
    """A list: its length, and then its words."""
    return Table([len(items), *items])
