"""Sliding-window kernels that treat each channel alone.

These are pooling, its gradient, and the gradients of a depthwise convolution. All share one loop
over output pixels, `slide`, with vectors along the channels. A *rule* writes the code for one
pixel. A *tap* is one position within the window.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sotjit.backends.native.executable.planning import (
    ceil_div,
    less,
    select,
)
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.kernels.tasks import TaskGrid, block_bounds, chunk_size
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    stride_label,
    tap_major,
    tap_records,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Variable
from sotjit.graph.sizes import Size
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Pool
from sotjit.prims.primitives import Primitive

_GROUP = 4  # Vectors of channels that go through the taps together.


@dataclass
class _PixelChannels:
    """What a rule uses to write the code for a few vectors of channels of one output pixel."""

    f: KernelBuilder
    record: Pointer
    corner: Register
    offset: Register
    channel: Register
    count: int
    mask: Register | None

    def taps(self, inside: bool = True) -> Iterator[tuple[Register, Register]]:
        """Write a loop over the window's taps that are inside the image, or else in the padding.

        It yields each tap's offset in the image and its number within the window.
        """
        bounds = (0, self.record[0]) if inside else (self.record[0], self.f["taps"])
        for i in self.f.range(*bounds):
            yield self.corner + self.record[2 * i + 1], self.record[2 * i + 2]

    def load(self, row: Pointer) -> list[Register]:
        width = self.f.lanes
        return [(row + self.channel + i * width).load(width, self.mask) for i in range(self.count)]

    def store(self, row: Pointer, values: Sequence[Register]) -> None:
        for i, value in enumerate(values):
            (row + self.channel + i * self.f.lanes).store(value, self.mask)

    def add(self, row: Pointer, values: Sequence[Register]) -> None:
        self.store(row, [old + value for old, value in zip(self.load(row), values)])

    def variables(self, initial: float) -> list[Variable]:
        return [self.f.variable(self.f.vector_type, initial) for _ in range(self.count)]

    def tap_count(self) -> Register:
        """The number of the window's taps that lie inside the image, as a float."""
        return self.record[0].cast("sitofp", self.f.element.element)


# Each rule gets the image, the output (or their gradients) and one more array.
def _input_grad(pixel: _PixelChannels, dx: Pointer, dout: Pointer, w: Pointer) -> None:
    grads = pixel.load(dout + pixel.offset)
    for place, tap in pixel.taps():
        pixel.add(
            dx + place,
            [
                grad * weight
                for grad, weight in zip(grads, pixel.load(w + tap * pixel.f["columns"]))
            ],
        )


def _weight_grad(pixel: _PixelChannels, x: Pointer, dout: Pointer, dw: Pointer) -> None:
    grads = pixel.load(dout + pixel.offset)
    for place, tap in pixel.taps():
        pixel.add(
            dw + tap * pixel.f["columns"],
            [grad * value for grad, value in zip(grads, pixel.load(x + place))],
        )
    for _, tap in pixel.taps(inside=False):
        pixel.add(dw + tap * pixel.f["columns"], [grad * 0 for grad in grads])


def _maxima(pixel: _PixelChannels, x: Pointer) -> list[Variable]:
    """Write code for the window's maximum in each channel.

    Like Paddle's loop, it starts from the lowest float32, and forgets a NaN at the next tap.
    """
    tops = pixel.variables(float(np.finfo("float32").min))
    for place, _ in pixel.taps():
        for top, value in zip(tops, pixel.load(x + place)):
            top.set((top > value).select(top, value))
    return tops


def _max(pixel: _PixelChannels, x: Pointer, out: Pointer, _: Pointer) -> None:
    pixel.store(out + pixel.offset, _maxima(pixel, x))


def _argmax(pixel: _PixelChannels, x: Pointer, out: Pointer, _: Pointer) -> None:
    f, tops = pixel.f, pixel.variables(float(np.finfo("float32").min))
    winners = pixel.variables(-1)
    for place, tap in pixel.taps():
        number = tap.cast("sitofp", f.element.element)
        for top, winner, value in zip(tops, winners, pixel.load(x + place)):
            winner.set((value > top).select(number, winner))
            top.set(((value > top) | value.differs(value)).select(value, top))
    results = [top.differs(top).select(-1, winner) for top, winner in zip(tops, winners)]
    pixel.store(out + pixel.offset, results)


def _max_grad(pixel: _PixelChannels, dx: Pointer, dout: Pointer, x: Pointer) -> None:
    tops, grads = _maxima(pixel, x), pixel.load(dout + pixel.offset)
    for place, _ in pixel.taps():
        hits = [top.equals(value) for top, value in zip(tops, pixel.load(x + place))]
        pixel.add(dx + place, [hit.select(grad, 0) for hit, grad in zip(hits, grads)])
        for top, hit in zip(tops, hits):  # Only the first of equal maxima has a gradient.
            top.set(hit.select(np.nan, top))


def _sum(pixel: _PixelChannels, x: Pointer, out: Pointer, _: Pointer, mean: bool = False) -> None:
    sums = pixel.variables(0)
    for place, _tap in pixel.taps():
        for total, value in zip(sums, pixel.load(x + place)):
            total.set(total + value)
    pixel.store(
        out + pixel.offset, [total / pixel.tap_count() if mean else total for total in sums]
    )


def _sum_grad(
    pixel: _PixelChannels, dx: Pointer, dout: Pointer, _: Pointer, mean: bool = False
) -> None:
    grads = [grad / pixel.tap_count() if mean else grad for grad in pixel.load(dout + pixel.offset)]
    for place, _tap in pixel.taps():
        pixel.add(dx + place, grads)


_Rule = Callable[[_PixelChannels, Pointer, Pointer, Pointer], None]
_POOLS: dict[str, _Rule] = {
    "max": _max,
    "argmax": _argmax,
    "sum": _sum,
    "avg": functools.partial(_sum, mean=True),
}
_POOL_GRADS: dict[str, _Rule] = {
    "max": _max_grad,
    "sum": _sum_grad,
    "avg": functools.partial(_sum_grad, mean=True),
}


@kernel
def slide(f: KernelBuilder, rule: _Rule) -> None:
    """The task that applies `rule` to one block of output pixels and channels.

    Its third operand moves on by `other_stride` for each task, so that tasks can have their own
    sums.
    """
    operands, _, task = f.stage()
    image, out, other = f.operands(operands, 3)
    first, last, start, stop = block_bounds(f, task)
    other, places = other + task * f["other_stride"], f.table("pixels")
    grouped = stop - (stop - start) % (_GROUP * f.lanes)
    kinds, corners = f.table("kinds"), f.table("corners")
    for i in f.range(first, last):
        pixel = functools.partial(
            _PixelChannels, f, f.table("records") + kinds[i], corners[i], places[i]
        )
        for channel in f.range(start, grouped, _GROUP * f.lanes):
            rule(pixel(channel, _GROUP, None), image, out, other)
        for channel, mask in f.vector_range(grouped, stop):
            rule(pixel(channel, 1, mask), image, out, other)


def _add_slide(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
    block: Callable[[Size], tuple[Size, Size]],
    other_stride: Size = 0,
) -> None:
    """Add a stage that runs `rule` for every output pixel, with a window of the given `size`.

    `block` maps the number of threads to the pixels and channels of one task.
    """
    image, out = arrays[0].layout, arrays[1].layout
    kinds, records = tap_records(image, out, size, window, 1)
    taps, channels = math.prod(size), out.shape[1]
    num_threads = plan.num_threads(out.size * taps // plan.vectors.lanes)
    blocks = TaskGrid(pixels(out).size, channels, *block(num_threads))
    body = slide(
        plan.vectors.for_rows_of(channels),
        rule,
        **blocks.fields(),
        corners=window.positions(image, out).offsets(-window.margin(image)),
        kinds=kinds,
        records=records,
        pixels=pixels(out).offsets(),
        taps=taps,
        other_stride=other_stride,
    )
    plan.add(body, arrays, blocks.tasks, num_threads)


def _add_gather(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
) -> None:
    """Add the stages of a rule that reads a window of the image and writes one output pixel."""
    x, out, other = arrays
    x, shape, count = with_adjacent_channels(plan, x), out.layout.shape, pixels(out.layout).size
    block = lambda num_threads: (chunk_size(count, num_threads, 1), shape[1])
    with plan.writable(out, has_adjacent_channels(out.layout), channels_last(shape)) as target:
        _add_slide(plan, rule, (x, target, other), size, window, block)


def _add_scatter(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
) -> None:
    """Add the stages of a rule that adds each output pixel's gradient to its window of the image.

    Windows overlap, so each thread takes whole images or whole channels.
    """
    dx, dout, other = arrays
    dout, count = with_adjacent_channels(plan, dout), pixels(dout.layout).size
    images, channels = dx.layout.shape[:2]

    def block(num_threads: Size) -> tuple[Size, Size]:
        few, group = less(images, num_threads), _GROUP * plan.vectors.lanes
        return (
            select(few, count, ceil_div(images, num_threads) * (count // images)),
            select(few, chunk_size(channels, num_threads, group), channels),
        )

    dense = channels_last(dx.layout.shape)
    with plan.writable(dx, _same_places(dx.layout, dense), dense) as target:
        plan.copy(None, target)
        _add_slide(plan, rule, (target, dout, other), size, window, block)


def _same_places(first: Strided, second: Strided) -> bool:
    return first.broadcast(first.shape) == second.broadcast(second.shape)


def _tap_major_weights(plan: StagePlan, w: ArrayRef) -> ArrayRef:
    """A copy of depthwise weights in which the channels of each tap are adjacent."""
    return plan.readable(w, False, tap_major(w.layout.shape))


def add_depthwise_input_grad(plan: StagePlan, window: Window) -> None:
    dout, w, dx = plan.operands
    _add_scatter(
        plan, _input_grad, (dx, dout, _tap_major_weights(plan, w)), w.layout.shape[2:], window
    )


def add_depthwise_weight_grad(plan: StagePlan, window: Window) -> None:
    """Add the stages for the gradient of a depthwise convolution's weights.

    They sum over ranges of pixels and then over the ranges, which serves both threads and accuracy.
    """
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    dw, count = plan.operands[2], pixels(dout.layout).size
    shape, size = dw.layout.shape, dw.layout.size
    length = chunk_size(count, 32, 256)
    ranges = ceil_div(count, length)
    partial = plan.temporary(channels_last((1, size, ranges)))
    plan.copy(None, partial)
    block = lambda num_threads: (length, shape[0])
    _add_slide(plan, _weight_grad, (x, dout, partial), shape[2:], window, block, size)
    total = plan.temporary(one_axis(size))
    arrays = partial, total.view(channels_last((1, size, 1))), partial
    _add_gather(plan, _sum, arrays, (ranges,), Window((1,), (0,), (1,)))
    plan.copy(total.view(tap_major(shape)), dw)


def _label(prim: Primitive, attrs: Pool, args: Shapes, result: Sequence[Size]) -> str:
    return f"{attrs.kind} {prim} {dims(attrs.kernel)}{stride_label(attrs.window)}"


@implements(prims.POOL, _label)
def pool(vectors: Vectors, x: Strided, out: Strided, *, attrs: Pool) -> PlannedLaunch:
    """Plan a pooling."""
    plan = StagePlan(vectors, [x, out])
    image, result = plan.operands
    _add_gather(
        plan, _POOLS[attrs.kind], (image, result, image), attrs.kernel, Window(*attrs.window)
    )
    return plan.finish()


@implements(prims.POOL_GRAD, _label)
def pool_grad(
    vectors: Vectors, x: Strided, dout: Strided, dx: Strided, *, attrs: Pool
) -> PlannedLaunch:
    """Plan the gradient of pooling for its input. Only max pooling reads `x`, the input itself."""
    plan = StagePlan(vectors, [x, dout, dx])
    image, grads, result = plan.operands
    dense = channels_last(dx.shape)
    image = plan.readable(image, attrs.kind != "max" or _same_places(x, dense), dense)
    _add_scatter(
        plan, _POOL_GRADS[attrs.kind], (result, grads, image), attrs.kernel, Window(*attrs.window)
    )
    return plan.finish()
