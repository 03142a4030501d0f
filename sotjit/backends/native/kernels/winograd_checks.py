"""The run-time tests of the data that decide whether Winograd's method is accurate enough.

The method's error is relative to all the products in a tile, and not only to those in an output's
own window. That makes no difference if all pixels are of similar size and each output uses them
all. It does beside a region of zeros or an outlier, or under a mask on the weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from sotjit.backends.native.kernels.arrays import ArrayRef
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.llvm.irbuilder import INT, Register

_PIXEL_RATIO = 16  # Of the largest pixel of an image to the smallest, as sums over the channels.
_FILTER_RATIO = 2**12  # Of one output's largest filter to its smallest.
_TAP_RATIO = 2**20  # A tap counts as zero if its filter is so much larger.
_ZEROS_BY_CHANCE = 2  # The filters of one output that may have such a tap.


def require_uniform_pixels(plan: StagePlan, image: ArrayRef) -> None:
    """Add a stage that asks for the fallback if one pixel of an image is far larger than another.

    The image's channels must be adjacent, and a whole number of vectors.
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
            total.set(total + abs((pixel + channel).load(f.lanes)))
        size = total.reduce(operator.add)
        least.set(least.at_most(size))
        most.set(most.at_least(size))
    with f.when(least * _PIXEL_RATIO < most):
        failed.to(INT)[0] = 1


class FilterChecks:
    """Writes the test that an output channel's filters are of similar size and have no mask.

    Each lane follows one output channel. Call `add` for each of its filters, and then
    `are_irregular`.
    """

    def __init__(self, f: KernelBuilder) -> None:
        self.least, self.most = f.variable(f.vector_type, math.inf), f.variable(f.vector_type)
        self.masked = f.variable(f.vector_type)

    def add(self, taps: Sequence[Register]) -> None:
        sizes = list(map(abs, taps))
        size, least = sum(sizes[1:], sizes[0]), functools.reduce(Register.at_most, sizes)
        self.least.set(self.least.at_most(size))
        self.most.set(self.most.at_least(size))
        self.masked.set((least * _TAP_RATIO < size).select(self.masked + 1, self.masked))

    def are_irregular(self) -> Register:
        return (self.least * _FILTER_RATIO < self.most) | (self.masked > _ZEROS_BY_CHANCE)
