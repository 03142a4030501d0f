"""Cuts the work of a stage into tasks, and decides how many threads share them."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.planning import (
    ceil_div,
    largest,
    less,
    round_up,
    select,
    smallest,
)
from sotjit.backends.native.kernels.kernel import KernelBuilder
from sotjit.backends.native.llvm.irbuilder import Register
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Size

# Waking a thread and moving data to its cache costs some microseconds.
_CYCLES_PER_THREAD = 15_000
_TASKS_PER_THREAD = 4


def num_threads_for(cycles: Size, target: Target) -> Size:
    """How many threads are worth using for work that takes one core about this many cycles."""
    if target.threads == 1:
        return 1
    return smallest(largest(cycles // _CYCLES_PER_THREAD, 1), target.threads)


def num_tasks_for(num_threads: Size) -> Size:
    """How many tasks to cut a stage into: several for each thread, to balance their load."""
    return select(less(1, num_threads), _TASKS_PER_THREAD * num_threads, 1)


def chunk_size(size: Size, parts: Size, multiple: Size) -> Size:
    """The size, a multiple of `multiple`, of chunks such that at most `parts` cover `size`."""
    return round_up(ceil_div(size, parts), multiple)


class TaskGrid(NamedTuple):
    """A matrix of work, cut into one block for each task. Tasks are numbered row by row."""

    rows: Size
    columns: Size
    block_rows: Size
    block_columns: Size

    @property
    def across(self) -> Size:
        return ceil_div(self.columns, self.block_columns)

    @property
    def tasks(self) -> Size:
        return ceil_div(self.rows, self.block_rows) * self.across

    def fields(self) -> dict[str, Word]:
        return {**self._asdict(), "across": self.across}


def block_bounds(f: KernelBuilder, task: Register) -> tuple[Register, Register, Register, Register]:
    """Write code for a task's first and end row, and its first and end column.

    The kernel's descriptor must have the `fields` of a `TaskGrid`.
    """
    first, start = task // f["across"] * f["block_rows"], task % f["across"] * f["block_columns"]
    last = (first + f["block_rows"]).at_most(f["rows"])
    return first, last, start, (start + f["block_columns"]).at_most(f["columns"])
