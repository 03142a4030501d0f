"""The kernel of `grid_sample`: linear interpolation of an image at given locations.

A vector of points at a time, it finds the offsets and weights of the pixels around each, which are
its *corners*. Those serve all channels. If the channels are adjacent, each point then loads whole
vectors of them. Otherwise each channel gathers its pixels, with one point in each lane.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import all_of, less
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.kernels.tasks import TaskGrid, block_bounds, chunk_size
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type
from sotjit.prims.lowerings.resampling import SAMPLE

_CYCLES_PER_RESULT = 2
_PAIR = Type("double")  # It holds two float32 pixels.


class _Corner(NamedTuple):
    """One of the pixels around each of a vector of points, or its place along one axis."""

    offset: Register  # That of some pixel of the image, even if this one is outside.
    weight: Register
    inside: Register


_Corners: TypeAlias = Sequence[Sequence[_Corner]]  # By corner, and then by axis from the last.
_Loads: TypeAlias = Callable[[Pointer], list[Register]]  # From a channel to each corner's pixels.
_Gather: TypeAlias = Callable[[KernelBuilder, _Corners], _Loads]


def _neighbours(f: KernelBuilder, location: Register, axis: int) -> Iterator[_Corner]:
    side, stride = (f.table(name)[axis] for name in ("sides", "strides"))
    below, end = location.intrinsic("floor"), side.cast("sitofp", f.element.element)
    for position, weight in (below, below + 1 - location), (below + 1, location - below):
        inside = (position >= 0) & (position < end)
        index = inside.select(position, 0).cast("fptosi", "i32").cast("zext", "i64")
        yield _Corner(index * stride, weight, inside)


def _interpolate(pixels: Sequence[Register], weights: Sequence[Sequence[Register]]) -> Register:
    """The weighted sum of the corners' pixels, in the order in which Paddle computes it."""
    terms = (functools.reduce(operator.mul, each, pixel) for pixel, each in zip(pixels, weights))
    return functools.reduce(operator.add, terms)


def _spilled(f: KernelBuilder, vector: Register) -> Pointer:
    """An array with the lanes of a vector, for scalar code to read."""
    array = f.array(vector.type.vector(0), f.lanes)
    array.store(vector)
    return array


def _by_point(
    f: KernelBuilder, x: Pointer, out: Pointer, corners: _Corners, count: Register
) -> None:
    """Write code for `count` points, with vectors along their adjacent channels."""
    offsets = [_spilled(f, _is_inside(each).select(_offset(each), -1)) for each in corners]
    weights = [[_spilled(f, along.weight) for along in each] for each in corners]
    for k in f.range(0, count):
        starts = [each[k] for each in offsets]
        factors = [[along[k].splat(f.lanes) for along in each] for each in weights]
        for channel, mask in f.vector_range(0, f["channels"]):
            loaded = ((x + (start.at_least(0) + channel)).load(f.lanes, mask) for start in starts)
            pixels = [(start < 0).select(0, pixel) for start, pixel in zip(starts, loaded)]
            (out + (k * f["out_point"] + channel)).store(_interpolate(pixels, factors), mask)


def _gather(f: KernelBuilder, corners: _Corners) -> _Loads:
    """Write code for the corners' offsets, and return a function that writes their loads."""
    offsets = [_spilled(f, _offset(each)) for each in corners]
    return lambda plane: [f.vector([plane[at[k]] for k in range(f.lanes)]) for at in offsets]


def _gather_pairs(f: KernelBuilder, corners: _Corners) -> _Loads:
    """As `_gather`, with one load for two pixels that are adjacent in a row of at least two."""
    left, right = corners[0][0], corners[1][0]
    column = left.offset.at_most(f.table("sides")[0] - 2)
    offsets = [_spilled(f, _offset(each[1:]) + column) for each in corners[::2]]
    takes_second = left.offset > column, right.offset > column

    def loads(plane: Pointer) -> list[Register]:
        pixels = []
        for at in offsets:
            pairs = (
                f.emit(_PAIR, f"load {_PAIR}, {plane + at[k]}, align 4") for k in range(f.lanes)
            )
            floats = f.element.vector(2 * f.lanes)
            both = f.emit(floats, f"bitcast {f.vector([*pairs])} to {floats}")
            first, second = (both.shuffle(both, range(k, 2 * f.lanes, 2)) for k in (0, 1))
            pixels += [each.select(second, first) for each in takes_second]
        return pixels

    return loads


def _by_channel(
    f: KernelBuilder, x: Pointer, out: Pointer, corners: _Corners, count: Register, loads: _Loads
) -> None:
    """Write code for `count` adjacent points, with vectors along them."""
    inside = [*map(_is_inside, corners)]
    weights = [[along.weight for along in each] for each in corners]
    for channel in f.range(0, f["channels"]):
        plane, row = x + channel * f["x_channel"], out + channel * f["out_channel"]
        pixels = [keep.select(each, 0) for keep, each in zip(inside, loads(plane))]
        value = _interpolate(pixels, weights)
        for is_whole in f.either(count >= f.lanes):
            if is_whole:
                row.store(value)
            else:
                f.store_first([row], [value], count)


def _offset(corner: Sequence[_Corner]) -> Register:
    return functools.reduce(operator.add, (along.offset for along in corner))


def _is_inside(corner: Sequence[_Corner]) -> Register:
    return functools.reduce(operator.and_, (along.inside for along in corner))


@kernel
def sample_points(f: KernelBuilder, rank: int, gather: _Gather | None) -> None:
    """The task that samples a range of the points of a range of images, which have `rank` axes.

    It gathers pixels with `gather`, or without that loads vectors of channels.
    """
    operands, _, task = f.stage()
    x, out, *locations = f.operands(operands, 2 + rank)
    first, last, start, stop = block_bounds(f, task)
    for image in f.range(first, last):
        for point in f.range(start, stop, f.lanes):
            count = (stop - point).at_most(f.lanes)
            at, mask = image * f["columns"] + point, f.first_lanes(count, f.lanes)
            pairs = [
                [*_neighbours(f, (each + at).load(f.lanes, mask), axis)]
                for axis, each in enumerate(locations)
            ]
            corners = [x[::-1] for x in itertools.product(*pairs[::-1])]
            places = (
                x + image * f["x_image"],
                out + (image * f["out_image"] + point * f["out_point"]),
            )
            if gather:
                _by_channel(f, *places, corners, count, gather(f, corners))
            else:
                _by_point(f, *places, corners, count)


def _plan(vectors: Vectors, layouts: Sequence[Strided], gather: _Gather | None) -> PlannedLaunch:
    plan, (x, out, *_) = StagePlan(vectors, layouts), layouts
    image, result, *locations = plan.operands
    locations = [plan.readable(each, *each.as_dense) for each in locations]
    (images, channels), points = x.shape[:2], out.axes(2)
    is_usable = not gather or points.flat_stride == 1
    with plan.writable(result, is_usable, Strided.dense(out.shape)) as target:
        num_threads = plan.num_threads(out.size * _CYCLES_PER_RESULT)
        share = chunk_size(points.size, num_threads, vectors.lanes)
        blocks = TaskGrid(images, points.size, images, share)
        body = sample_points(
            vectors,
            len(locations),
            gather,
            **blocks.fields(),
            sides=Table(x.shape[:1:-1]),
            strides=Table(x.strides[:1:-1]),
            channels=channels,
            x_image=x.strides[0],
            x_channel=x.strides[1],
            out_image=target.layout.strides[0],
            out_channel=target.layout.strides[1],
            out_point=target.layout.axes(2).flat_stride or 0,
        )
        plan.add(body, [image, target, *locations], blocks.tasks, num_threads)
    return plan.finish()


@implements(SAMPLE, result_like=0, any_order=True)
def sample(vectors: Vectors, x: Strided, out: Strided, *locations: Strided) -> PlannedLaunch:
    """Plan the sampling of the images `x`, with one of `locations` for each spatial axis."""
    plan = functools.partial(_plan, vectors, [x, out, *locations])
    if x.strides[1] == out.strides[1] == 1 and out.axes(2).flat_stride is not None:
        return plan(None)
    has_pairs = all_of(vectors.dtype == "float32", x.strides[-1] == 1, less(1, x.shape[-1]))
    return select_launch(has_pairs, lambda _: plan(_gather_pairs), lambda _: plan(_gather))
