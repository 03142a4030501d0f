"""Cuts the work of a stage into tasks, and decides how many threads share them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.formulas import NUM_THREADS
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
from sotjit.graph.sizes import Size

# Waking a thread and moving data to its cache costs some microseconds.
_CYCLES_PER_THREAD = 15_000
_TASKS_PER_THREAD = 4
_BAND_ROWS = 96  # Enough to repay reading all of a layer's weights again.


def num_threads_for(cycles: Size) -> Size:
    """How many threads are worth using for work that takes one core about this many cycles."""
    return smallest(largest(cycles // _CYCLES_PER_THREAD, 1), NUM_THREADS)


def num_tasks_for(num_threads: Size) -> Size:
    """How many tasks to cut a stage into: several for each thread, to balance their load."""
    return select(less(1, num_threads), _TASKS_PER_THREAD * num_threads, 1)


def chunk_size(size: Size, parts: Size, multiple: Size) -> Size:
    """The size, a multiple of `multiple`, of chunks such that at most `parts` cover `size`."""
    return round_up(ceil_div(size, parts), multiple)


class TaskGrid(NamedTuple):
    """A matrix of work, cut into one block for each task. Tasks are numbered row by row.

    With a `period`, the blocks start afresh after that many rows, as at each image of a batch.
    """

    rows: Size
    columns: Size
    block_rows: Size
    block_columns: Size
    period: Size | None = None

    @property
    def across(self) -> Size:
        return ceil_div(self.columns, self.block_columns)

    @property
    def tasks(self) -> Size:
        periods = 1 if self.period is None else self.rows // self.period
        return periods * self._down * self.across

    @property
    def _period(self) -> Size:
        return self.rows if self.period is None else self.period

    @property
    def _down(self) -> Size:
        return ceil_div(self._period, self.block_rows)

    def fields(self) -> dict[str, Word]:
        return self._asdict() | dict(across=self.across, down=self._down, period=self._period)


def block_bounds(f: KernelBuilder, task: Register) -> tuple[Register, Register, Register, Register]:
    """Write code for a task's first and end row, and its first and end column.

    The kernel's descriptor must have the `fields` of a `TaskGrid`.
    """
    block, start = task // f["across"], task % f["across"] * f["block_columns"]
    top = block // f["down"] * f["period"]
    first = top + block % f["down"] * f["block_rows"]
    last = (first + f["block_rows"]).at_most(top + f["period"])
    return first, last, start, (start + f["block_columns"]).at_most(f["columns"])


class Bands(NamedTuple):
    """Images cut into *bands*: runs of whole lines, of about a hundred pixels or of one line.

    The cuts follow from an image's size alone, so they may decide how a result is rounded.
    """

    images: Size
    image_rows: Size  # A row is a pixel, as in a GEMM.
    band_rows: Size  # An image's last band may have fewer.

    @classmethod
    def of(cls, shape: Sequence[Size]) -> Bands:
        """The bands of an image with the axes (batch, channels, *spatial)."""
        lines, width = math.prod(shape[2:-1]), shape[-1]
        count = largest(lines // ceil_div(_BAND_ROWS, width), 1)
        return cls(shape[0], lines * width, ceil_div(lines, count) * width)

    @property
    def total(self) -> Size:
        return self.images * ceil_div(self.image_rows, self.band_rows)

    def grid(self, columns: Size) -> TaskGrid:
        """A task for each band, with all its columns."""
        rows = self.images * self.image_rows
        return TaskGrid(rows, columns, self.band_rows, columns, self.image_rows)

    def fields(self) -> dict[str, Word]:
        return {"image_rows": self.image_rows, "band_rows": self.band_rows}


def band_around(f: KernelBuilder, row: Register) -> tuple[Register, Register]:
    """Write code for the first and the end row of the band that has `row`.

    The kernel's descriptor must have the `fields` of `Bands`.
    """
    within = row % f["image_rows"]
    start = row - within % f["band_rows"]
    return start, (start + f["band_rows"]).at_most(row - within + f["image_rows"])
