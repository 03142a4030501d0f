"""The run-time tests of the data that decide whether Winograd's method is accurate enough.

The method's error is relative to all the products in a tile, and not only to those in an output's
own window. That makes no difference if all pixels are of similar size and each output uses them
all. It does beside a region of zeros or an outlier, or under a mask on the weights.
"""

from __future__ import annotations

import math
import operator

from sotjit.backends.native.kernels.arrays import ArrayRef
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.llvm.irbuilder import INT, Register, Type

_PIXEL_RATIO = 16  # Of the largest pixel of an image to the smallest, as sums over the channels.
_FILTER_RATIO = 2**12  # Of one output's largest filter to its smallest.
# A tap counts as zero if its filter is so much larger, times the square of its number of taps. Then
# as many filters have one by chance, whatever their size.
_TAP_RATIO = 2**20 / 81
_ZEROS_BY_CHANCE = 2  # The filters of one output that may have such a tap.


def require_uniform_pixels(plan: StagePlan, image: ArrayRef) -> None:
    """Add a stage that asks for the fallback if one pixel of an image is far larger than another.

    The image's channels must be adjacent, and fill at least one vector.
    """
    layout = image.layout
    body = check_pixels(
        plan.vectors,
        image_stride=layout.strides[0],
        pixels=layout.axes(2).offsets(),
        count=layout.axes(2).size,
        channels=layout.shape[1],
    )
    plan.add(
        body,
        [image, plan.failed],
        layout.shape[0],
        plan.num_threads(layout.size // plan.vectors.lanes),
    )


@kernel
def check_pixels(f: KernelBuilder) -> None:
    operands, _, task = f.stage()
    images, failed = f.operands(operands, 2)
    least, most = f.variable(f.element, math.inf), f.variable(f.element, 0)
    for i in f.range(0, f["count"]):
        pixel, total = (
            images + task * f["image_stride"] + f.table("pixels")[i],
            f.variable(f.vector_type),
        )
        for channel in f.range(0, f["channels"], f.lanes):
            total.set(total + abs((pixel + channel.at_most(f["channels"] - f.lanes)).load(f.lanes)))
        size = total.reduce(operator.add)
        least.set(least.at_most(size))
        most.set(most.at_least(size))
    with f.when(least * _PIXEL_RATIO < most):
        failed.to(INT)[0] = 1


class FilterChecks:
    """Writes the test that an output channel's filters are of similar size and have no mask.

    Each lane of `kind` follows one output channel. Call `add` for each of its filters, which have
    so many `taps`, and then `are_irregular`.
    """

    def __init__(self, f: KernelBuilder, kind: Type, taps: Register | int) -> None:
        self.least, self.most, self.masked = (
            f.variable(kind, math.inf),
            f.variable(kind),
            f.variable(kind),
        )
        squared = taps * taps
        self.ratio = _TAP_RATIO * (
            squared.cast("sitofp", kind.element) if isinstance(squared, Register) else squared
        )

    def add(self, size: Register, least: Register) -> None:
        """Take a filter's sum of magnitudes, and the least of those."""
        self.least.set(self.least.at_most(size))
        self.most.set(self.most.at_least(size))
        self.masked.set((least * self.ratio < size).select(self.masked + 1, self.masked))

    def are_irregular(self) -> Register:
        return (self.least * _FILTER_RATIO < self.most) | (self.masked > _ZEROS_BY_CHANCE)
