"""The kernels of `roi_align`, its gradient and `roi_pool`, on vectors of adjacent channels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from sotjit.backends.native.executable.planning import ceil_div, smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.graph.sizes import Size
from sotjit.prims.lowerings.detection import ROI_ALIGN, ROI_ALIGN_GRAD, ROI_ARGMAX

_CYCLES_PER_ELEMENT = 2
_COLUMNS = 7  # Of the table of regions.


def _whole(number: Register, most: Register) -> Register:
    """A float as an integer from 0 to `most`, even if it is NaN."""
    whole = number.function.call(most.type, f"@llvm.fptosi.sat.i64.{number.type.suffix}", number)
    return whole.at_least(0).at_most(most)


def _samples_along(
    f: KernelBuilder, region: Pointer, axis: int, bin_number: Register
) -> Iterator[list[tuple[Register, Register]]]:
    """Write a loop over a bin's samples along one axis of the image, without those outside it.

    It yields the offsets of the two nearest pixels, each with its weight.
    """
    start, step, count = (region[1 + axis + 2 * k] for k in range(3))
    size, stride = f[f"size{axis}"], f[f"stride{axis}"]
    real = lambda number: number.cast("sitofp", f.element.element)
    for sample in f.range(0, count.cast("fptosi", "i64")):
        at = start + step * (real(bin_number) + (real(sample) + 0.5) / count)
        with f.when((at >= -1) & (at <= real(size))):
            at = at.at_least(0).at_most(real(size - 1))
            low = _whole(at, size - 1)
            high, share = (low + 1).at_most(size - 1), at - real(low)
            yield [(low * stride, 1 - share), (high * stride, share)]


def _samples(
    f: KernelBuilder, images: Pointer, region: Pointer, number: Register
) -> Iterator[list[tuple[Pointer, Register]]]:
    """Write a loop over the samples of a region's bin. It yields four pixels with their weights."""
    image = images + _whole(region[0], f["images"] - 1) * f["image_stride"]
    for rows in _samples_along(f, region, 0, number // f["bins_across"]):
        for columns in _samples_along(f, region, 1, number % f["bins_across"]):
            yield [(image + (y + x), a * b) for (y, a), (x, b) in itertools.product(rows, columns)]


@kernel
def average_bins(f: KernelBuilder) -> None:
    """The task that computes all channels of some bins."""
    operands, _, task = f.stage()
    images, regions, bins = f.operands(operands, 3)
    for number in f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"]):
        region, out = regions + number // f["bins"] * _COLUMNS, bins + number * f["channels"]
        for at, mask in f.vector_range(0, f["channels"]):
            (out + at).store(f.constant(f.vector_type, 0), mask)
        for pixels in _samples(f, images, region, number % f["bins"]):
            for at, mask in f.vector_range(0, f["channels"]):
                total = (out + at).load(f.lanes, mask)
                for pixel, weight in pixels:
                    total = (pixel + at).load(f.lanes, mask).fma(weight, total)
                (out + at).store(total, mask)
        share = 1 / (region[5] * region[6])
        for at, mask in f.vector_range(0, f["channels"]):
            (out + at).store((out + at).load(f.lanes, mask) * share, mask)


@kernel
def spread_bins(f: KernelBuilder) -> None:
    """The task that adds some channels of every bin's gradient to the pixels that it sampled."""
    operands, _, task = f.stage()
    images, regions, bins = f.operands(operands, 3)
    vectors = (f["channels"] + f.lanes - 1) // f.lanes
    first, stop = ((task + k) * vectors // f["tasks"] * f.lanes for k in range(2))
    for number in f.range(0, f["count"]):
        region, g = regions + number // f["bins"] * _COLUMNS, bins + number * f["channels"]
        share = 1 / (region[5] * region[6])
        for pixels in _samples(f, images, region, number % f["bins"]):
            for at, mask in f.vector_range(first, stop.at_most(f["channels"])):
                part = (g + at).load(f.lanes, mask) * share
                for pixel, weight in pixels:
                    (pixel + at).store(part.fma(weight, (pixel + at).load(f.lanes, mask)), mask)


@kernel
def find_maxima(f: KernelBuilder) -> None:
    """The task that searches all channels of some bins."""
    operands, _, task = f.stage()
    images, bins, out = f.operands(operands, 3)
    least = float(np.finfo(f"float{f.element.bits}").min)
    limits = f["images"] - 1, f["size0"], f["size1"], f["size0"], f["size1"]
    for number in f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"]):
        image, top, left, bottom, right = (
            _whole(bins[number * len(limits) + k], most) for k, most in enumerate(limits)
        )
        for at, mask in f.vector_range(0, f["channels"]):
            best, place = f.variable(f.vector_type, least), f.variable(f.vector_type, -1)
            for y in f.range(top, bottom):
                row = images + (image * f["image_stride"] + y * f["stride0"] + at)
                for x in f.range(left, right):
                    pixel = (row + x * f["stride1"]).load(f.lanes, mask)
                    wins = pixel > best.get()
                    here = (y * f["size1"] + x).cast("sitofp", f.element.element).splat(f.lanes)
                    place.set(wins.select(here, place.get()))
                    best.set(wins.select(pixel, best.get()))
            (out + (number * f["channels"] + at)).store(place.get(), mask)


def _image_fields(images: ArrayRef) -> dict[str, Size]:
    sizes, strides = images.layout
    names = "images", "size0", "size1", "channels", "image_stride", "stride0", "stride1"
    return dict(zip(names, (*sizes, *strides)))


def _add_stage(plan: StagePlan, images: ArrayRef, bins: ArrayRef, spreads: bool) -> None:
    (count, down, across, channels), regions = bins.layout.shape, plan.operands[1]
    most = ceil_div(channels, plan.vectors.lanes) if spreads else count * down * across
    tasks = smallest(plan.num_threads(bins.layout.size * _CYCLES_PER_ELEMENT), most)
    body = (spread_bins if spreads else average_bins)(
        plan.vectors,
        **_image_fields(images),
        bins=down * across,
        bins_across=across,
        count=count * down * across,
        tasks=tasks,
    )
    plan.add(body, [images, plan.readable(regions, *regions.as_dense), bins], tasks, tasks)


@implements(ROI_ALIGN)
def roi_align(vectors: Vectors, images: Strided, regions: Strided, out: Strided) -> PlannedLaunch:
    plan = StagePlan(vectors, [images, regions, out])
    source, _, target = plan.operands
    source = plan.readable(source, images.strides[-1] == 1, Strided.dense(images.shape))
    with plan.writable(target, *target.as_dense) as bins:
        _add_stage(plan, source, bins, spreads=False)
    return plan.finish()


@implements(ROI_ALIGN_GRAD)
def roi_align_grad(vectors: Vectors, g: Strided, regions: Strided, out: Strided) -> PlannedLaunch:
    plan = StagePlan(vectors, [g, regions, out])
    source, _, target = plan.operands
    bins = plan.readable(source, *source.as_dense)
    with plan.writable(target, *target.as_dense) as images:
        plan.copy(None, images)
        _add_stage(plan, images, bins, spreads=True)
    return plan.finish()


@implements(ROI_ARGMAX)
def roi_argmax(vectors: Vectors, images: Strided, bins: Strided, out: Strided) -> PlannedLaunch:
    plan = StagePlan(vectors, [images, bins, out])
    source, table, target = plan.operands
    source = plan.readable(source, images.strides[-1] == 1, Strided.dense(images.shape))
    table = plan.readable(table, *table.as_dense)
    tasks = smallest(plan.num_threads(out.size * _CYCLES_PER_ELEMENT), out.shape[0])
    body = find_maxima(vectors, **_image_fields(source), count=out.shape[0], tasks=tasks)
    with plan.writable(target, *target.as_dense) as places:
        plan.add(body, [source, table, places], tasks, tasks)
    return plan.finish()
