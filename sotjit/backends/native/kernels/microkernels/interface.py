"""What all microkernels share: the record that describes one, its parameters, and its outer loops.

Every microkernel computes one block of `c[c_rows[m] + n] (+)= sum(a[a_rows[m] + a_depth[k]] *
b[k, n])`. As `a` and `c` are addressed through tables of offsets, one microkernel serves every
layout, and also convolutions with no im2col copy.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors
from sotjit.backends.native.llvm.dots import DotInstruction
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Size
from sotjit.prims.weight_formats import WeightFormat

_STREAMS = 4


class FloatPanel(NamedTuple):
    """What a packer is given: `nr` columns of a matrix in float32, row after row."""

    elements: Pointer  # Zeros follow them, up to a whole quantization block.
    depth: Register
    row_scales: Pointer  # Only the integer formats have these.
    format: WeightFormat


class Microkernel(NamedTuple):
    """One way to compute a tile of the GEMM `c = a @ b`, of inputs `a` and weights `b`."""

    input_dtype: str  # Of `a`, as the instruction reads it.
    weight_dtype: str  # Of `b`, as it is stored.
    accumulator_dtype: str
    mr: int  # The rows of a tile.
    nr_vectors: int  # Its columns, in vectors of accumulators.
    kr: int  # How many products along the depth one instruction adds into each accumulator.
    instruction: DotInstruction
    # These write the code: of one packed panel of `b`; of the tiles of a GEMM with so many columns;
    # and of a single row of `a` times packed panels.
    packer: Callable[[KernelBuilder, Microkernel, FloatPanel, Pointer], None]
    gemm: Callable[[Vectors, Microkernel, Size], Table]
    gemv: Callable[[Vectors, Microkernel], Table]
    has_block_scales: bool  # Both operands have a scale for each block of the depth.
    # What the target must have.
    feature: str | None = None  # In LLVM's spelling.
    vector_bytes: tuple[int, ...] = (16, 32, 64)
    registers: int = 16
    lanes: int = 0  # The accumulators in one of the target's vectors. `table.select` fills it in.
    is_non_temporal: bool = False  # `gemv` reads its panels past the caches.

    @property
    def nr(self) -> int:
        """The columns of a tile, which is also the width of a packed panel of `b`."""
        return self.nr_vectors * self.lanes

    @property
    def narrow_dtype(self) -> str | None:
        """The dtype of `b` if its loads widen it to floats, as from bfloat16. Otherwise None."""
        is_widened = not self.has_block_scales and self.weight_dtype != self.input_dtype
        return self.weight_dtype if is_widened else None

    def runs_on(self, target: Target) -> bool:
        return (
            (self.feature is None or target.has(self.feature))
            and target.vector_bytes in self.vector_bytes
            and target.vector_registers >= self.registers
        )


class BlockParameters(NamedTuple):
    """The run-time parameters of a microkernel's function, which computes one block of a GEMM.

    Row `k` of panel `p` of `b` starts at `p * panel_stride + k * ldb`.
    """

    a: Pointer
    b: Pointer
    c: Pointer
    a_rows: Pointer
    a_depth: Pointer
    c_rows: Pointer
    rows: Register
    depth: Register
    columns: Register
    ldb: Register
    panel_stride: Register
    accumulate: Register


def parameters(f: KernelBuilder, micro: Microkernel) -> BlockParameters:
    """Declare the parameters that every microkernel's function takes."""
    a, b, c = f.pointers(3)
    return BlockParameters._make(
        [a, f.widening(b, micro.narrow_dtype), c, *f.pointers(3, INT), *f.integers(6)]
    )


def store_rows(
    f: KernelBuilder, places: Sequence[Pointer], rows: Sequence[Sequence[Register]], room: Register
) -> None:
    """Store rows of vectors at `places`, but no more than `room` elements of each row."""
    for is_whole in f.either(room >= len(rows[0]) * f.lanes):
        for place, row in zip(places, rows):
            for at, vector in zip(itertools.count(0, f.lanes), row):
                (place + at).store(vector, None if is_whole else f.first_lanes(room - at, f.lanes))


def groups(f: KernelBuilder, count: Register, size: int) -> Iterator[tuple[Register, int]]:
    """Write a loop over `count` items in groups of `size`, and one over the items left over.

    It yields a group's number with `size`, and then an item's number with 1.
    """
    for group in f.range(0, count // size):
        yield group, size
    for item in f.range(count - count % size, count) if size > 1 else ():
        yield item, 1


def streams(f: KernelBuilder, count: Register, most: int = _STREAMS) -> Iterator[list[Register]]:
    """Write a loop over `range(count)` that yields several far-apart indices at a time.

    One core reads memory faster as several streams than as one.
    """
    for group, size in groups(f, count, most):
        yield [group + i * (count // size) for i in range(size)]


def panel_streams(
    f: KernelBuilder, micro: Microkernel, block: BlockParameters
) -> Iterator[tuple[list[Register], list[Pointer]]]:
    """`streams` of the panels of a packed `b`, with their numbers and their addresses.

    They lie end to end, and so can be one stream.
    """
    most = 1 if f.vectors.tuning.has_fast_prefetcher else _STREAMS
    b = dataclasses.replace(block.b, is_non_temporal=micro.is_non_temporal)
    for numbers in streams(f, (block.columns + micro.nr - 1) // micro.nr, most):
        yield numbers, [b + number * block.panel_stride for number in numbers]
