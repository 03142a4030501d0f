"""Windows that treat each channel alone: depthwise convolution and pooling, with gradients."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.executable.descriptors import Filled, Filler
from sotjit.backends.native.executable.planning import (
    ceil_div,
    largest,
    less,
    round_up,
    select,
    smallest,
)
from sotjit.backends.native.kernels.arrays import Array, GridAxis, Strided, grid, line
from sotjit.backends.native.kernels.epilogue import Epilogue, finisher
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.plan import Plan, Step
from sotjit.backends.native.kernels.tasks import Blocks, block_of, share
from sotjit.backends.native.kernels.windows import (
    Sweep,
    channels_last,
    has_adjacent_channels,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Variable
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import PoolKind

_GROUP = 4  # Vectors of channels that go through the taps together.
_RUN = 3  # Pixels of a convolution that share each load of the weights.
_CHUNK_ELEMENTS = 4096  # An epilogue finds this many results still in the first-level cache.


class _Slide(NamedTuple):
    """A window's way along one axis, as `runtime/tables.c` reads and explains it."""

    kinds: Size
    head: Size
    tail: Size
    taps: Size
    stride: Size
    before: Size
    dilation: int
    extent: Size
    step: Size


def _records(
    image: Strided, out: Strided, size: tuple[Size, ...], window: Sweep
) -> tuple[Filled, Filled]:
    """For each output pixel, which record it has; then the records. Most pixels share one.

    A record counts the taps inside the image. Each tap's offsets in the image and in the weights
    follow, for those inside first.
    """
    slides = []
    for count, extent, step, taps, stride, before, dilation in zip(
        out.shape[2:], *image.axes(2), size, *window
    ):
        head = smallest(count - 1, ceil_div(before, stride))
        inside = ceil_div(extent + before - (taps - 1) * dilation, stride)
        tail = largest(head + 1, smallest(count, inside))
        kinds = head + 1 + count - tail
        slides.append(_Slide(kinds, head, tail, taps, stride, before, dilation, extent, step))
    records = Strided.dense([*(slide.kinds for slide in slides), 1 + 2 * math.prod(size)])
    axes = [GridAxis(out.shape[0], 0, out.shape[0], out.shape[0])]
    for count, stride, slide in zip(out.shape[2:], records.strides, slides):
        axes.append(GridAxis(count, stride, slide.head, slide.tail))
    parameters = out.shape[1], len(slides), *itertools.chain(*slides)
    return grid(0, axes), Filled(Filler.WINDOWS, records.size, parameters)


@dataclass
class _Site:
    """A few vectors of channels of one output pixel, while its kernel is being written."""

    f: Kernel
    record: Pointer
    corner: Register
    pixel: Register
    run: list[tuple[Register, Register]]  # For each such pixel: its window's shift and its place.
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
def _convolve(site: _Site, x: Pointer, out: Pointer, w: Pointer) -> None:
    sums = [site.variables(0) for _ in site.run]
    for place, tap in site.taps():
        weights = site.load(w + tap)
        for totals, (shift, _) in zip(sums, site.run):
            for total, value, weight in zip(totals, site.load(x + shift + place), weights):
                total.set(value.fma(weight, total))
    for _, tap in site.taps(inside=False):  # Padding times an infinite weight is NaN.
        for total, weight in zip(itertools.chain(*sums), itertools.cycle(site.load(w + tap))):
            total.set(weight.fma(0, total))
    for totals, (_, pixel) in zip(sums, site.run):
        site.store(out + pixel, totals)


def _input_grad(site: _Site, dx: Pointer, dout: Pointer, w: Pointer) -> None:
    slopes = site.load(dout + site.pixel)
    for place, tap in site.taps():
        site.add(dx + place, [slope * weight for slope, weight in zip(slopes, site.load(w + tap))])


def _weight_grad(site: _Site, x: Pointer, dout: Pointer, dw: Pointer) -> None:
    slopes = site.load(dout + site.pixel)
    for place, tap in site.taps():
        site.add(dw + tap, [slope * value for slope, value in zip(slopes, site.load(x + place))])
    for _, tap in site.taps(inside=False):
        site.add(dw + tap, [slope * 0 for slope in slopes])


def _maxima(site: _Site, x: Pointer) -> list[Variable]:
    """As Paddle's loop, which starts from the lowest float and forgets a NaN at the next tap."""
    tops = site.variables(float(np.finfo("float32").min))
    for place, _ in site.taps():
        for top, value in zip(tops, site.load(x + place)):
            top.set((top > value).select(top, value))
    return tops


def _max(site: _Site, x: Pointer, out: Pointer, _: Pointer) -> None:
    site.store(out + site.pixel, _maxima(site, x))


def _max_grad(site: _Site, dx: Pointer, dout: Pointer, x: Pointer) -> None:
    tops, slopes = _maxima(site, x), site.load(dout + site.pixel)
    for place, _ in site.taps():
        hits = [top.equals(value) for top, value in zip(tops, site.load(x + place))]
        site.add(dx + place, [hit.select(slope, 0) for hit, slope in zip(hits, slopes)])
        for top, hit in zip(tops, hits):  # Only the first of equal maxima has a gradient.
            top.set(hit.select(np.nan, top))


def _sum(site: _Site, x: Pointer, out: Pointer, _: Pointer, mean: bool = False) -> None:
    sums = site.variables(0)
    for place, _tap in site.taps():
        for total, value in zip(sums, site.load(x + place)):
            total.set(total + value)
    site.store(out + site.pixel, [total / site.share() if mean else total for total in sums])


def _sum_grad(site: _Site, dx: Pointer, dout: Pointer, _: Pointer, mean: bool = False) -> None:
    slopes = [slope / site.share() if mean else slope for slope in site.load(dout + site.pixel)]
    for place, _tap in site.taps():
        site.add(dx + place, slopes)


_Rule = Callable[[_Site, Pointer, Pointer, Pointer], None]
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

    def visit(i: Register, length: int) -> None:
        run = [(corners[i + j] - corners[i], places[i + j]) for j in range(length)]
        site = functools.partial(
            _Site, f, f.table("records") + kinds[i], corners[i], places[i], run
        )
        for channel in f.range(start, grouped, _GROUP * f.lanes):
            rule(site(channel, _GROUP, None), image, out, other)
        for channel, mask in f.vectors(grouped, stop):
            rule(site(channel, 1, mask), image, out, other)

    for chunk in f.range(first, last, f["chunk"]):
        end = (chunk + f["chunk"]).at_most(last)
        advance = f.variable(INT, 1)
        for i in f.range(chunk, end, advance):
            if rule is not _convolve:
                visit(i, 1)
                continue
            alike = i + _RUN <= end
            for j in range(1, _RUN):
                alike &= kinds[(i + j).at_most(end - 1)].equals(kinds[i])
            for whole in f.either(alike):
                visit(i, _RUN if whole else 1)
            advance.set(alike.select(_RUN, 1))
        with f.when(f["finish"].differs(0)):
            f.invoke(f["finish"], out, operands + 3, places + chunk, end - chunk, 0, start, stop)


def _add_slide(
    plan: Plan,
    rule: _Rule,
    arrays: tuple[Array, Array, Array],
    size: tuple[Size, ...],
    window: Sweep,
    block: Callable[[Size], tuple[Size, Size]],
    epilogue: Epilogue | None = None,
    other_stride: Size = 0,
) -> None:
    """`block` gives the pixels and channels of each task, from the number of threads."""
    image, out = arrays[0].layout, arrays[1].layout
    kinds, records = _records(image, out, size, window)
    taps, channels = math.prod(size), out.shape[1]
    team = plan.team(out.size * taps // plan.vectors.lanes)
    blocks = Blocks(pixels(out).size, channels, *block(team))
    body = slide(
        plan.vectors,
        rule,
        **blocks.fields(),
        corners=window.positions(image, out).offsets(-window.margin(image)),
        kinds=kinds,
        records=records,
        pixels=pixels(out).offsets(),
        taps=taps,
        chunk=round_up(ceil_div(_CHUNK_ELEMENTS, channels), _RUN),
        finish=finisher(plan.vectors, epilogue),
        other_stride=other_stride,
    )
    plan.add(body, [*arrays, *plan.extras], blocks.tasks, team)


def _gather(
    plan: Plan,
    rule: _Rule,
    arrays: tuple[Array, Array, Array],
    size: tuple[Size, ...],
    window: Sweep,
    epilogue: Epilogue | None = None,
) -> None:
    """Compute the output from the image."""
    x, out, other = arrays
    x, shape, count = with_adjacent_channels(plan, x), out.layout.shape, pixels(out.layout).size
    block = lambda team: (share(count, team, 1), shape[1])
    with plan.writable(out, has_adjacent_channels(out.layout), channels_last(shape)) as target:
        _add_slide(plan, rule, (x, target, other), size, window, block, epilogue)


def _scatter(
    plan: Plan,
    rule: _Rule,
    arrays: tuple[Array, Array, Array],
    size: tuple[Size, ...],
    window: Sweep,
) -> None:
    """Compute the image's gradient. Windows overlap, so threads take whole images or channels."""
    dx, dout, other = arrays
    dout, count = with_adjacent_channels(plan, dout), pixels(dout.layout).size
    images, channels = dx.layout.shape[:2]

    def block(team: Size) -> tuple[Size, Size]:
        few, group = less(images, team), _GROUP * plan.vectors.lanes
        return (
            select(few, count, ceil_div(images, team) * (count // images)),
            select(few, share(channels, team, group), channels),
        )

    dense = channels_last(dx.layout.shape)
    with plan.writable(dx, _same_places(dx.layout, dense), dense) as target:
        plan.copy(None, target)
        _add_slide(plan, rule, (target, dout, other), size, window, block)


def _same_places(first: Strided, second: Strided) -> bool:
    return first.broadcast(first.shape) == second.broadcast(second.shape)


def _by_tap(plan: Plan, w: Array) -> Array:
    """The weights with their channels adjacent."""
    return plan.readable(w, False, _tap_major(w.layout.shape))


def _tap_major(shape: tuple[Size, ...]) -> Strided:
    layout = channels_last((1, shape[0], *shape[2:]))
    return layout.permute(1, 0, *range(2, len(shape)))


def add_depthwise(plan: Plan, window: Sweep, epilogue: Epilogue | None) -> None:
    x, w, out = plan.operands
    _gather(plan, _convolve, (x, out, _by_tap(plan, w)), w.layout.shape[2:], window, epilogue)


def add_depthwise_input_grad(plan: Plan, window: Sweep) -> None:
    dout, w, dx = plan.operands
    _scatter(plan, _input_grad, (dx, dout, _by_tap(plan, w)), w.layout.shape[2:], window)


def add_depthwise_weight_grad(plan: Plan, window: Sweep) -> None:
    """Sums over ranges of pixels, then over the ranges: both for threads and for accuracy."""
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    dw, count = plan.operands[2], pixels(dout.layout).size
    shape, size = dw.layout.shape, dw.layout.size
    length = share(count, 32, 256)
    ranges = ceil_div(count, length)
    partial = plan.temporary(channels_last((1, size, ranges)))
    plan.copy(None, partial)
    block = lambda team: (length, shape[0])
    _add_slide(plan, _weight_grad, (x, dout, partial), shape[2:], window, block, None, size)
    total = plan.temporary(line(size))
    arrays = partial, total.view(channels_last((1, size, 1))), partial
    _gather(plan, _sum, arrays, (ranges,), Sweep((1,), (0,), (1,)))
    plan.copy(total.view(_tap_major(shape)), dw)


def pool(
    vectors: Vectors,
    x: Strided,
    out: Strided,
    kind: PoolKind,
    size: tuple[Size, ...],
    window: Sweep,
) -> Step:
    plan = Plan(vectors, [x, out])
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
    window: Sweep,
) -> Step:
    """The gradient of `pool`. Only "max" reads `x`."""
    plan = Plan(vectors, [x, dout, dx])
    image, slopes, result = plan.operands
    dense = channels_last(x.shape)
    image = plan.readable(image, kind != "max" or _same_places(x, dense), dense)
    _scatter(plan, _POOLS[kind][1], (result, slopes, image), size, window)
    return plan.step()
