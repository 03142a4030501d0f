"""Depthwise convolution, with vectors along the channels.

The sums of a *run* of neighbouring output pixels along the last axis stay in registers, so each
input that is loaded serves several taps. The other axes select a *line* of the image, and are
walked through tables of offsets.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from sotjit.backends.native.executable.planning import ceil_div
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, EpilogueWriter
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import TaskGrid, block_bounds, num_tasks_for
from sotjit.backends.native.kernels.windows import (
    Run,
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    tap_major,
    tap_records,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Variable
from sotjit.backends.native.tuning import CACHE_LINE_BYTES

_RUN = 8  # As many sums as hide the latency of two units that multiply and add.
_MOST_TAPS = 16  # Along the last axis. Beyond that, the code would be too long.


def suits(vectors: Vectors, w: Strided, groups: int) -> bool:
    """Whether a convolution is depthwise, and has at least a vector of channels."""
    return groups >= vectors.lanes and w.shape[:2] == (groups, 1)


class _OutputLine(NamedTuple):
    """A line of output pixels: its record from `tap_records`, and its offsets in both images."""

    record: Pointer
    corner: Register
    place: Register


@kernel
def convolve_lines(f: KernelBuilder, run: Run, epilogue: Epilogue | None) -> None:
    """The task that computes a block of lines of a depthwise convolution, run by run."""
    operands, _, task = f.stage()
    x, w, out = f.operands(operands, 3)
    writer = epilogue and EpilogueWriter(f, epilogue, operands + 3)
    readers, zeros = run.readers(), f.array(f.element, f.lanes)
    zeros.store(f.constant(f.vector_type, 0))
    sources = f.array(INT, len(readers))

    def add_taps(sums: list[Variable], weights: Pointer, inputs: Iterable[Pointer]) -> None:
        factors = [(weights + tap * f["channels"]).load(f.lanes) for tap in range(run.taps)]
        for source, users in zip(inputs, readers.values()):
            value = source.load(f.lanes)
            for pixel, tap in users:
                sums[pixel].add_product(value, factors[tap])

    def prefetch(at: _OutputLine, left: Register, channel: Register) -> None:
        """Fetch a share of the next run's inputs, whose order the hardware does not foresee."""
        span = run.length * run.stride
        ahead = at.corner + (left + span) * f["x_stride"] + channel * span
        for k in f.range(0, at.record[0]):
            for n in range(0, span * f.lanes, CACHE_LINE_BYTES // f.vectors.itemsize):
                (x + (ahead + at.record[2 * k + 1]) + n).prefetch()

    def write(at: _OutputLine, start: Register, channel: Register, inside: bool) -> None:
        record, nothing = at.record, f.variable(f.vector_type)
        for k in f.range(record[0], f["line_taps"]):  # Padding times an infinite weight is NaN.
            for tap in range(run.taps):
                weight = (w + (record[2 * k + 2] + tap * f["channels"] + channel)).load(f.lanes)
                nothing.set(weight.fma(0, nothing))
        sums = [f.variable(f.vector_type, nothing) for _ in range(run.length)]
        left = start * run.stride - f["before"]
        corner = at.corner + channel + left * f["x_stride"]
        prefetch(at, left, channel)
        for k in f.range(0, record[0]):
            row = x + (corner + record[2 * k + 1])
            inputs = (row + offset * f["x_stride"] for offset in readers)
            if not inside:
                inputs = (
                    Pointer(sources[n].differs(0).select(place.value, zeros.value), f.element)
                    for n, place in enumerate(inputs)
                )
            add_taps(sums, w + (record[2 * k + 2] + channel), inputs)
        finish = writer and writer.at(channel)
        for pixel in reversed(range(run.length)):  # Those past the end are overwritten.
            column = start + pixel if inside else (start + pixel).at_most(f["width"] - 1)
            place, value = at.place + column * f["out_stride"], sums[pixel].get()
            (out + (place + channel)).store(finish(value, place) if finish else value)

    first, end, *_ = block_bounds(f, task)
    for i in f.range(first // f["width"], end // f["width"]):
        record = f.table("records") + f.table("kinds")[i]
        at = _OutputLine(record, f.table("corners")[i], f.table("places")[i])
        for column in f.range(0, f["width"], run.length):
            # The last run and the last vector overlap those before them.
            start = column.at_most(f["width"] - run.length).at_least(0)
            left = start * run.stride - f["before"]
            fits = (left >= 0) & (left + max(readers) < f["extent"]) & (f["width"] >= run.length)
            for inside in f.either(fits):
                for n, offset in enumerate(() if inside else readers):
                    is_pixel = (left + offset >= 0) & (left + offset < f["extent"])
                    sources[n] = is_pixel.cast("zext", "i64")
                for channel in f.covering_range(f["channels"]):
                    write(at, start, channel, inside)


def _tap_major_weights(plan: StagePlan, w: ArrayRef, frozen: bool) -> ArrayRef:
    layout = tap_major(w.layout.shape)
    if not frozen:
        return plan.readable(w, False, layout)
    fill = lambda once, source, target: once.copy(source.view(w.layout), target.view(layout))
    return plan.packed(("by tap", w.layout), layout.size, fill)


def add_depthwise(plan: StagePlan, window: Window, epilogue: Epilogue | None, frozen: bool) -> None:
    """Add the stages of a depthwise convolution that has at least one vector of channels."""
    x, w, result = plan.operands
    x, shape, size = with_adjacent_channels(plan, x), result.layout.shape, w.layout.shape[2:]
    with plan.writable(
        result, has_adjacent_channels(result.layout), channels_last(shape)
    ) as target:
        image, out, taps, stride = x.layout, target.layout, size[-1], window.strides[-1]
        if isinstance(taps, int) and isinstance(stride, int) and taps <= _MOST_TAPS:
            run = Run(_RUN, taps, stride, window.dilations[-1])
        else:  # Each pixel is a line of its own.
            run, size = Run(1, 1, 1, 1), (*size, 1)
            image, out = image.concat(one_axis(1)), out.concat(one_axis(1))
            window = Window((*window.strides, 1), (*window.padding, 0), (*window.dilations, 1))
        across = Window(window.strides[:-1], window.padding[:-1], window.dilations[:-1])
        image_lines, lines, channels = image.axes(0, -1), out.axes(0, -1), shape[1]
        kinds, records = tap_records(image_lines, lines, size[:-1], across, run.taps * channels)
        num_threads = plan.num_threads(out.size * math.prod(size) // plan.vectors.lanes)
        count, width = pixels(lines).size, out.shape[-1]
        block = ceil_div(count, num_tasks_for(num_threads)) * width
        grid = plan.bands.grid(1) if plan.bands else TaskGrid(count * width, 1, block, 1)
        body = convolve_lines(
            plan.vectors,
            run,
            epilogue,
            **grid.fields(),
            corners=across.positions(image_lines, lines).offsets(-across.margin(image_lines)),
            places=pixels(lines).offsets(),
            kinds=kinds,
            records=records,
            line_taps=math.prod(size[:-1]),
            channels=channels,
            before=window.padding[-1],
            extent=image.shape[-1],
            x_stride=image.strides[-1],
            width=width,
            out_stride=out.strides[-1],
        )
        arrays = [x, _tap_major_weights(plan, w, frozen), target, *plan.extras]
        plan.add(body, arrays, grid.tasks, num_threads)
