"""Cuts any window into *pieces* of 3x3 taps, which Winograd's method can transform.

    a b c d e        a b c   d e 0      A piece is a convolution of the image shifted by its place
    f g h i j   ->   f g h   i j 0      in the window, and the pieces' results add up. So they count
    k l m n o        k l m   n o 0      as further input channels, and share the output transform.

A result of a 5x5 window takes 9 multiplications in place of 25, and of a 9x9 one 21 for 81.

The input channels of a piece are rounded up to whole vectors. The last vector ends at the last
channel, and the filters are zero for the channels that it repeats.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.planning import ceil_div, round_up
from sotjit.backends.native.kernels import winograd_checks
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.graph.sizes import Size

SIDE = 3


class Pieces(NamedTuple):
    """How a convolution's windows are cut."""

    window: tuple[Size, ...]
    channels: Size  # Of the input.
    lanes: int

    @classmethod
    def of(cls, vectors: Vectors, w: Strided) -> Pieces:
        return cls(w.shape[2:], w.shape[1], vectors.lanes)

    @property
    def grid(self) -> tuple[Size, ...]:
        return tuple(ceil_div(taps, SIDE) for taps in self.window)

    @property
    def width(self) -> Size:
        """The channels of one piece."""
        return round_up(self.channels, self.lanes)

    @property
    def depth(self) -> Size:
        """The channels of all pieces together."""
        return math.prod(self.grid) * self.width

    @property
    def is_whole(self) -> bool:
        """Whether the filters are 3x3, and one piece as they are."""
        return self.window == (3, 3) and self.channels == self.width

    def fields(self) -> dict[str, Word]:
        return {"pieces_across": self.grid[1], "piece_width": self.width, "channels": self.channels}


def cut(
    plan: StagePlan, w: ArrayRef, pieces: Pieces, flipped: bool, live: ArrayRef | None
) -> ArrayRef:
    """Add the stages that copy filters into pieces, of the shape (outputs, depth, 3, 3).

    With `live`, they also find the live channels, and test the filters.
    """
    if live:
        winograd_checks.find_live_channels(plan, w, live)
    outputs, _, height, width = w.layout.shape
    result = plan.temporary(Strided.dense((outputs, pieces.depth, SIDE, SIDE)))
    plan.copy(None, result)
    body = cut_filters(
        plan.vectors,
        flipped,
        live is not None,
        **pieces.fields(),
        **dict(zip(("output_stride", "input_stride", "y_stride", "x_stride"), w.layout.strides)),
        height=height,
        width=width,
        depth=pieces.depth,
    )
    plan.add(body, [w, result, live or result], outputs, plan.num_threads(4 * w.layout.size))
    return result


@kernel
def cut_filters(f: KernelBuilder, flipped: bool, checks_data: bool) -> None:
    """The task that copies one output's filters. If they fail `FilterChecks`, one gets a NaN."""
    operands, _, output = f.stage()
    w, result, live = f.operands(operands, 3)
    w, result = w + output * f["output_stride"], result + output * f["depth"] * SIDE**2
    checks = winograd_checks.FilterChecks(f, f.element, f["height"] * f["width"])
    in_whole_vectors = f["channels"] & -f.lanes
    for channel in f.range(0, f["channels"]):
        place = (channel < in_whole_vectors).select(
            channel, channel + f["piece_width"] - f["channels"]
        )
        size, least = f.variable(f.element), f.variable(f.element, math.inf)
        for y in f.range(0, f["height"]):
            for x in f.range(0, f["width"]):
                i, j = (f["height"] - 1 - y, f["width"] - 1 - x) if flipped else (y, x)
                tap = w[channel * f["input_stride"] + i * f["y_stride"] + j * f["x_stride"]]
                piece = y // SIDE * f["pieces_across"] + x // SIDE
                start = (piece * f["piece_width"] + place) * SIDE**2
                result[start + y % SIDE * SIDE + x % SIDE] = tap
                size.set(size + abs(tap))
                least.set(least.at_most(abs(tap)))
        if checks_data:
            checks.add_unless_dead(size, least, live[channel])
    if checks_data:
        result[0] = checks.are_irregular().select(math.nan, result[0])
