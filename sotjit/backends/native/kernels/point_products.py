"""The GEMMs of `frozen_conv`: (tiles by channels) @ (channels by outputs) at each point.

These GEMMs are small and many, and their operands together outgrow L2. So all three lie in the
order of their use, and the microkernel prefetches the next GEMM's operands while it multiplies.

    a: [point][tile][channel]     b: [point][panel][channel][output]     c: [point][tile][output]
"""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import Pointer, Register

_MOST_ROWS = 12


class RegisterTile(NamedTuple):
    """The part of `c` that the microkernel keeps in registers: `mr` rows by `nr` columns."""

    mr: int
    nr: int

    @classmethod
    def for_columns(cls, vectors: Vectors, columns: int) -> RegisterTile:
        """The widest tile of those that cover `columns` with the least waste."""
        count, sums = -(-columns // vectors.lanes), vectors.target.vector_registers * 3 // 4
        widths = (4, 3, 5, 2) if sums >= 24 else (2, 3)
        width = 1 if count == 1 else min(widths, key=lambda n: -count % n)
        return cls(min(sums // width, _MOST_ROWS) // 2 * 2, width * vectors.lanes)


@kernel
def multiply_at_points(f: KernelBuilder, tile: RegisterTile, kc: int) -> None:
    """The kernel that runs every point's GEMM for one block of tiles and of channels.

    The rows of `a` lie `kc` apart. It rounds `rows` up to half a register tile.
    """
    a, b, c = f.pointers(3)
    rows, depth, accumulate = f.integers(3)
    (mr, nr), panel_size = tile, depth * tile.nr
    # Together, the strips of one panel prefetch the next panel.
    strips = (rows + mr - 1) // mr
    share = ((strips + nr - 1) // strips).at_most(2 * f.lanes)

    def strip(left: Pointer, right: Pointer, target: Pointer, ahead: Pointer, height: int) -> None:
        columns = range(0, nr, f.lanes)
        places = [target + i * f["columns"] + j for i in range(height) for j in columns]
        sums = [f.variable(f.vector_type) for _ in places]
        for place in places:
            place.prefetch()
        for k in f.range(0, depth):
            (ahead + k * share).prefetch()
            (left + f["a_point"] + k * height).prefetch()
            factors = [(right + k * nr + j).load(f.lanes) for j in columns]
            for i in range(height):
                element = (left + k)[i * kc].splat(f.lanes)
                for total, factor in zip(sums[i * len(factors) :], factors):
                    total.add_product(element, factor)
        with f.when(accumulate.differs(0)):
            for place, total in zip(places, sums):
                total.set(total + place.load(f.lanes))
        for place, total in zip(places, sums):
            place.store(total)

    def strips_of(left: Pointer, right: Pointer, target: Pointer) -> None:
        for number in f.range(0, strips):
            first: Register = number * mr
            ahead = right + panel_size + number * depth * share
            for is_tall in f.either(first + mr // 2 < rows):
                height = mr if is_tall else mr // 2
                strip(left + first * kc, right, target + first * f["columns"], ahead, height)

    for point in f.range(0, f["points"]):
        for column in f.range(0, f["columns"], nr):
            right = b + (point * f["b_point"] + column * depth)
            strips_of(a + point * f["a_point"], right, c + (point * f["c_point"] + column))
