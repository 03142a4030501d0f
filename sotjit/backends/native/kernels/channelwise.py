"""Windows that treat each channel alone: pooling, its gradient and a depthwise convolution's."""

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
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, line
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.tasks import TaskGrid, block_of, share
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    tap_major,
    tap_records,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Variable
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import PoolKind

_GROUP = 4  # Vectors of channels that go through the taps together.


@dataclass
class _PixelChannels:
    """A few vectors of channels of one output pixel, while its kernel is being written."""

    f: Kernel
    record: Pointer
    corner: Register
    pixel: Register
    channel: Register
    count: int
    mask: Register | None

    def taps(self, inside: bool = True) -> Iterator[tuple[Register, Register]]:
        """Loop over the taps, with their offsets in the image and in the weights."""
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
        return [self.f.variable(self.f.wide, initial) for _ in range(self.count)]

    def share(self) -> Register:
        return self.record[0].cast("sitofp", self.f.element.element)


# Each rule gets the image, the output (or their gradients) and one more array.
def _input_grad(site: _PixelChannels, dx: Pointer, dout: Pointer, w: Pointer) -> None:
    slopes = site.load(dout + site.pixel)
    for place, tap in site.taps():
        site.add(dx + place, [slope * weight for slope, weight in zip(slopes, site.load(w + tap))])


def _weight_grad(site: _PixelChannels, x: Pointer, dout: Pointer, dw: Pointer) -> None:
    slopes = site.load(dout + site.pixel)
    for place, tap in site.taps():
        site.add(dw + tap, [slope * value for slope, value in zip(slopes, site.load(x + place))])
    for _, tap in site.taps(inside=False):
        site.add(dw + tap, [slope * 0 for slope in slopes])


def _maxima(site: _PixelChannels, x: Pointer) -> list[Variable]:
    """As Paddle's loop, which starts from the lowest float and forgets a NaN at the next tap."""
    tops = site.variables(float(np.finfo("float32").min))
    for place, _ in site.taps():
        for top, value in zip(tops, site.load(x + place)):
            top.set((top > value).select(top, value))
    return tops


def _max(site: _PixelChannels, x: Pointer, out: Pointer, _: Pointer) -> None:
    site.store(out + site.pixel, _maxima(site, x))


def _max_grad(site: _PixelChannels, dx: Pointer, dout: Pointer, x: Pointer) -> None:
    tops, slopes = _maxima(site, x), site.load(dout + site.pixel)
    for place, _ in site.taps():
        hits = [top.equals(value) for top, value in zip(tops, site.load(x + place))]
        site.add(dx + place, [hit.select(slope, 0) for hit, slope in zip(hits, slopes)])
        for top, hit in zip(tops, hits):  # Only the first of equal maxima has a gradient.
            top.set(hit.select(np.nan, top))


def _sum(site: _PixelChannels, x: Pointer, out: Pointer, _: Pointer, mean: bool = False) -> None:
    sums = site.variables(0)
    for place, _tap in site.taps():
        for total, value in zip(sums, site.load(x + place)):
            total.set(total + value)
    site.store(out + site.pixel, [total / site.share() if mean else total for total in sums])


def _sum_grad(
    site: _PixelChannels, dx: Pointer, dout: Pointer, _: Pointer, mean: bool = False
) -> None:
    slopes = [slope / site.share() if mean else slope for slope in site.load(dout + site.pixel)]
    for place, _tap in site.taps():
        site.add(dx + place, slopes)


_Rule = Callable[[_PixelChannels, Pointer, Pointer, Pointer], None]
_POOLS: dict[str, tuple[_Rule, _Rule]] = {
    "max": (_max, _max_grad),
    "sum": (_sum, _sum_grad),
    "avg": (functools.partial(_sum, mean=True), functools.partial(_sum_grad, mean=True)),
}


@kernel
def slide(f: Kernel, rule: _Rule) -> None:
    """Apply a rule to a range of pixels and channels. `other` may differ from task to task."""
    operands, _, task = f.stage()
    image, out, other = f.operands(operands, 3)
    first, last, start, stop = block_of(f, task)
    other, places = other + task * f["other_stride"], f.table("pixels")
    grouped = stop - (stop - start) % (_GROUP * f.lanes)
    kinds, corners = f.table("kinds"), f.table("corners")
    for i in f.range(first, last):
        site = functools.partial(
            _PixelChannels, f, f.table("records") + kinds[i], corners[i], places[i]
        )
        for channel in f.range(start, grouped, _GROUP * f.lanes):
            rule(site(channel, _GROUP, None), image, out, other)
        for channel, mask in f.vector_range(grouped, stop):
            rule(site(channel, 1, mask), image, out, other)


def _add_slide(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
    block: Callable[[Size], tuple[Size, Size]],
    other_stride: Size = 0,
) -> None:
    """`block` gives the pixels and channels of each task, from the number of threads."""
    image, out = arrays[0].layout, arrays[1].layout
    kinds, records = tap_records(image, out, size, window, out.shape[1])
    taps, channels = math.prod(size), out.shape[1]
    num_threads = plan.num_threads(out.size * taps // plan.vectors.lanes)
    blocks = TaskGrid(pixels(out).size, channels, *block(num_threads))
    body = slide(
        plan.vectors,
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


def _gather(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
) -> None:
    """Compute the output from the image."""
    x, out, other = arrays
    x, shape, count = with_adjacent_channels(plan, x), out.layout.shape, pixels(out.layout).size
    block = lambda num_threads: (share(count, num_threads, 1), shape[1])
    with plan.writable(out, has_adjacent_channels(out.layout), channels_last(shape)) as target:
        _add_slide(plan, rule, (x, target, other), size, window, block)


def _scatter(
    plan: StagePlan,
    rule: _Rule,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    size: tuple[Size, ...],
    window: Window,
) -> None:
    """Compute the image's gradient. Windows overlap, so threads take whole images or channels."""
    dx, dout, other = arrays
    dout, count = with_adjacent_channels(plan, dout), pixels(dout.layout).size
    images, channels = dx.layout.shape[:2]

    def block(num_threads: Size) -> tuple[Size, Size]:
        few, group = less(images, num_threads), _GROUP * plan.vectors.lanes
        return (
            select(few, count, ceil_div(images, num_threads) * (count // images)),
            select(few, share(channels, num_threads, group), channels),
        )

    dense = channels_last(dx.layout.shape)
    with plan.writable(dx, _same_places(dx.layout, dense), dense) as target:
        plan.copy(None, target)
        _add_slide(plan, rule, (target, dout, other), size, window, block)


def _same_places(first: Strided, second: Strided) -> bool:
    return first.broadcast(first.shape) == second.broadcast(second.shape)


def _by_tap(plan: StagePlan, w: ArrayRef) -> ArrayRef:
    """The weights with their channels adjacent."""
    return plan.readable(w, False, tap_major(w.layout.shape))


def add_depthwise_input_grad(plan: StagePlan, window: Window) -> None:
    dout, w, dx = plan.operands
    _scatter(plan, _input_grad, (dx, dout, _by_tap(plan, w)), w.layout.shape[2:], window)


def add_depthwise_weight_grad(plan: StagePlan, window: Window) -> None:
    """Sums over ranges of pixels, then over the ranges: both for threads and for accuracy."""
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    dw, count = plan.operands[2], pixels(dout.layout).size
    shape, size = dw.layout.shape, dw.layout.size
    length = share(count, 32, 256)
    ranges = ceil_div(count, length)
    partial = plan.temporary(channels_last((1, size, ranges)))
    plan.copy(None, partial)
    block = lambda num_threads: (length, shape[0])
    _add_slide(plan, _weight_grad, (x, dout, partial), shape[2:], window, block, size)
    total = plan.temporary(line(size))
    arrays = partial, total.view(channels_last((1, size, 1))), partial
    _gather(plan, _sum, arrays, (ranges,), Window((1,), (0,), (1,)))
    plan.copy(total.view(tap_major(shape)), dw)


def pool(
    vectors: Vectors,
    x: Strided,
    out: Strided,
    kind: PoolKind,
    size: tuple[Size, ...],
    window: Window,
) -> PlannedLaunch:
    plan = StagePlan(vectors, [x, out])
    image, result = plan.operands
    _gather(plan, _POOLS[kind][0], (image, result, image), size, window)
    return plan.step()


def pool_grad(
    vectors: Vectors,
    x: Strided,
    dout: Strided,
    dx: Strided,
    kind: PoolKind,
    size: tuple[Size, ...],
    window: Window,
) -> PlannedLaunch:
    """The gradient of `pool`. Only "max" reads `x`."""
    plan = StagePlan(vectors, [x, dout, dx])
    image, slopes, result = plan.operands
    dense = channels_last(x.shape)
    image = plan.readable(image, kind != "max" or _same_places(x, dense), dense)
    _scatter(plan, _POOLS[kind][1], (result, slopes, image), size, window)
    return plan.step()
