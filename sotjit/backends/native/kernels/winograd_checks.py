"""The run-time tests of the data that decide whether Winograd's method is accurate enough.

The method's error is relative to all the products in a tile, and not only to those in an output's
own window. That makes no difference if all pixels are of similar size and each output uses them
all. It does beside a region of zeros or an outlier, or under a mask on the weights.

Training leaves some input channels *dead*, with tiny filters for all outputs. They add to the error
like any other, but not to an output's own terms. So they count towards the largest pixel and the
largest filter, and not towards the smallest.
"""

from __future__ import annotations

import math
import operator

from sotjit.backends.native.kernels.arrays import ArrayRef
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Type, reduce_each

_PIXEL_RATIO = 16  # Of the largest pixel of an image to the smallest, as sums over the channels.
_FILTER_RATIO = 2**12  # Of one output's largest filter to its smallest.
# A tap counts as zero if its filter is so much larger, times the square of its number of taps. Then
# as many filters have one by chance, whatever their size.
_TAP_RATIO = 2**20 / 81
_DEAD_RATIO = 256  # Of the largest input channel's filters to those of a dead one.
_ZEROS_BY_CHANCE = 2  # The filters of one output that may have such a tap.

# The flags that `inspect_filters` writes, and their number.
IRREGULAR, _HAS_DEAD, FINDINGS = range(3)


def find_live_channels(plan: StagePlan, w: ArrayRef, live: ArrayRef) -> None:
    """Add a stage that sets `live` to 0 for each dead input channel of the filters, and else 1."""
    layout = w.layout
    others = layout.axes(0, 1).concat(layout.axes(2))
    body = mark_live_channels(
        plan.vectors,
        channels=layout.shape[1],
        stride=layout.strides[1],
        taps=others.offsets(),
        count=others.size,
    )
    plan.add(body, [w, live], 1, 1)


@kernel
def mark_live_channels(f: KernelBuilder) -> None:
    w, live = f.operands(f.stage()[0], 2)
    most = f.variable(f.element)
    for channel in f.range(0, f["channels"]):
        total = f.variable(f.element)
        for i in f.range(0, f["count"]):
            total.set(total + abs(w[channel * f["stride"] + f.table("taps")[i]]))
        live[channel] = total.get()
        most.set(most.at_least(total))
    for channel in f.range(0, f["channels"]):
        live[channel] = (live[channel] * _DEAD_RATIO < most).select(f.constant(f.element, 0), 1)


def require_uniform_pixels(plan: StagePlan, image: ArrayRef, live: ArrayRef | None) -> None:
    """Add a stage that asks for the fallback if one pixel of an image is far larger than another.

    The image's channels must be adjacent, and fill at least one vector. Without `live`, all are.
    """
    layout = image.layout
    body = check_pixels(
        plan.vectors,
        live is not None,
        image_stride=layout.strides[0],
        pixels=layout.axes(2).offsets(),
        count=layout.axes(2).size,
        channels=layout.shape[1],
    )
    num_threads = plan.num_threads(layout.size // plan.vectors.lanes)
    plan.add(body, [image, plan.failed, live or image], layout.shape[0], num_threads)


@kernel
def check_pixels(f: KernelBuilder, has_live: bool) -> None:
    operands, _, task = f.stage()
    images, failed, live = f.operands(operands, 3)
    least, most = f.variable(f.element, math.inf), f.variable(f.element, 0)
    for i in f.range(0, f["count"]):
        pixel = images + task * f["image_stride"] + f.table("pixels")[i]
        total, of_live = f.variable(f.vector_type), f.variable(f.vector_type)
        for channel in f.covering_range(f["channels"]):
            total.set(total + (sizes := abs((pixel + channel).load(f.lanes))))
            if has_live:
                of_live.set(sizes.fma((live + channel).load(f.lanes), of_live))
        most.set(most.at_least(size := total.reduce(operator.add)))
        least.set(least.at_most(of_live.reduce(operator.add) if has_live else size))
    with f.when(least * _PIXEL_RATIO < most):
        failed.to(INT)[0] = 1


def _extreme_pixels(
    f: KernelBuilder, pixels: Pointer, count: int, outside: Pointer, live: Pointer | None
) -> tuple[Register, Register]:
    """Write code for the sizes of a tile's smallest and largest pixel, over the `live` channels."""
    group = min(8, f.lanes, 1 << count.bit_length() - 1)
    kind = f.element.vector(group)
    least, most = f.variable(kind, math.inf), f.variable(kind)
    for first in f.range(0, count, group):
        addresses = pixels + first.at_most(count - group)
        totals = {pixel: f.variable(f.vector_type) for pixel in f.operands(addresses, group)}
        for channel in f.covering_range(f["channels"]):
            for pixel, total in totals.items():
                size = abs((pixel + channel).load(f.lanes))
                total.set(size.fma((live + channel).load(f.lanes), total) if live else size + total)
        sizes = reduce_each([total.get() for total in totals.values()], operator.add)
        is_inside = addresses.load(group).differs(outside.value)
        least.set(least.at_most(is_inside.select(sizes, math.inf)))
        most.set(most.at_least(sizes))
    return least.reduce(Register.at_most), most.reduce(Register.at_least)


def is_uneven_tile(
    f: KernelBuilder, pixels: Pointer, count: int, outside: Pointer, findings: Pointer
) -> Register:
    """Write the test whether one of a tile's `count` pixels is far larger than another.

    `pixels` has their addresses, which are `outside` in the padding. `findings` are those of
    `inspect_filters`, and the descriptor has the number of `channels`.
    """
    smallest, most = _extreme_pixels(f, pixels, count, outside, None)
    least = f.variable(f.element, smallest)
    with f.when(findings[_HAS_DEAD] > 0):
        least.set(_extreme_pixels(f, pixels, count, outside, findings + FINDINGS)[0])
    return least * _PIXEL_RATIO < most


def inspect_filters(plan: StagePlan, w: ArrayRef, findings: ArrayRef) -> None:
    """Add the stages that test filters, and write `FINDINGS` flags and then the live channels."""
    (outputs, channels), taps = w.layout.shape[:2], w.layout.axes(2)
    find_live_channels(plan, w, findings.part(0, FINDINGS, channels))
    body = check_filters(
        plan.vectors,
        outputs=outputs,
        channels=channels,
        output_stride=w.layout.strides[0],
        input_stride=w.layout.strides[1],
        taps=taps.offsets(),
        count=taps.size,
    )
    plan.add(body, [w, findings], 1, 1)


@kernel
def check_filters(f: KernelBuilder) -> None:
    w, findings = f.operands(f.stage()[0], 2)
    findings[IRREGULAR], findings[_HAS_DEAD], live = 0, 0, findings + FINDINGS
    for channel in f.range(0, f["channels"]):
        findings[_HAS_DEAD] = findings[_HAS_DEAD].at_least(1 - live[channel])
    for output in f.range(0, f["outputs"]):
        checks = FilterChecks(f, f.element, f["count"])
        for channel in f.range(0, f["channels"]):
            taps = w + (output * f["output_stride"] + channel * f["input_stride"])
            size, least = f.variable(f.element), f.variable(f.element, math.inf)
            for i in f.range(0, f["count"]):
                size.set(size + (tap := abs(taps[f.table("taps")[i]])))
                least.set(least.at_most(tap))
            checks.add_unless_dead(size, least, live[channel])
        findings[IRREGULAR] = checks.are_irregular().select(1, findings[IRREGULAR])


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

    def add_unless_dead(self, size: Register, least: Register, live: Register) -> None:
        """Like `add`, but the filter of a dead channel counts only towards the largest."""
        self.most.set(self.most.at_least(size))
        with size.function.when(live > 0):
            self.add(size, least)

    def are_irregular(self) -> Register:
        return (self.least * _FILTER_RATIO < self.most) | (self.masked > _ZEROS_BY_CHANCE)
