"""Lowerings of resizing, grid sampling and adaptive pooling.

These read an image at computed coordinates. The coordinates are rounded as in Paddle's kernels,
since a difference in the last bit can pick another pixel.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive


class _Tap(NamedTuple):
    """One term of an interpolation along an axis: the source pixel's position, and its weight."""

    position: Expr
    weight: Expr


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def _floor(x: Expr) -> Expr:
    return p.pointwise(prims.FLOOR, x)


def _line(rank: int, axis: int, length: Size) -> ExprShape:
    return p.resized((1,) * rank, axis, length)


# Resizing


@lowers("nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp", FLOATS)
def interpolate(
    x: Expr,
    out_size: Expr | None,
    scale_tensor: Expr | None,
    data_format: str,
    scale: Sequence[float],
    method: str,
    align_corners: bool,
    align_mode: int,
    out: Meta,
) -> Expr:
    axes = range(2, x.rank) if data_format[1] == "C" else range(1, x.rank - 1)
    sides = [(x.shape[axis], out.shape[axis]) for axis in axes]
    if method == "nearest" and not (align_corners or scale_tensor):
        if repeats := _exact_repeats(sides, scale):
            return _repeated(x, axes, repeats)
    # Given both, Paddle steps by the factor, and may read on into the next line.
    p.require(out_size is None or not (scale or scale_tensor))
    # For an output of length 1, Paddle's gradient uses another pixel than its result does.
    p.require(not (method == "linear" and x.tracked and sizes.bounds(sides[0][1])[0] < 2))
    # Paddle copies an image that keeps its size, whatever the factor, so no NaN spreads.
    change = sum((new - old) * (new - old) for old, new in sides)
    may_stay = not any(sizes.apply("ne", *pair) is True for pair in sides)
    factors = _factors(scale_tensor, scale, len(axes))
    for axis, factor in reversed(list(zip(axes, factors))):
        line = _line(x.rank, axis, out.shape[axis])
        old, new = (p.size(n, "float32", line) for n in (x.shape[axis], out.shape[axis]))
        if align_corners:
            ratio = (old - 1) / (new - 1)
        else:
            ratio = p.broadcast(p.cast(1 / factor, "float32"), line) if factor else old / new
        if align_corners or len(axes) == 2:
            ratio = p.where(new > 1, ratio, 0)
        if factor and may_stay:
            ratio = p.where(p.size(change, "int64", line).equals(0), 1, ratio)
        at = p.cast(p.iota(line, axis), "float32")
        if method == "nearest":
            source = p.cast(ratio * at, "float64") + 0.5 if align_corners else ratio * at
            x = p.gather(x, p.cast(source, "int64"), axis)
            continue
        if method == "bicubic":
            taps = _cubic_taps(ratio, at, not align_corners, x.dtype)
        else:
            precise = method == "linear" or (method == "bilinear" and axis == axes[0])
            taps = _linear_taps(ratio, at, align_mode == 0 and not align_corners, precise)
        pixels = [p.gather(x, tap.position, axis) for tap in taps]
        x = _total(pixel * p.cast(tap.weight, x.dtype) for pixel, tap in zip(pixels, taps))
        if may_stay:
            own = pixels[len(taps) // 2 - 1]
            x = p.where(p.size(change, "int64", x.shape).equals(0), own, x)
    return x


def _factors(tensor: Expr | None, scale: Sequence[float], count: int) -> Sequence[Expr | None]:
    """A resize's scale factor for each spatial axis, in float64, or None where none was given."""
    if tensor is None:
        return [p.const(factor, "float64") for factor in scale] or [None] * count
    listed = p.cast(p.reshape(tensor, (math.prod(tensor.shape),)), "float64")
    return [p.narrow(listed, 0, 0 if listed.shape == (1,) else k, 1) for k in range(count)]


def _exact_repeats(sides: Sequence[tuple[Size, Size]], scale: Sequence[float]) -> list[int] | None:
    """How often a nearest-neighbour resize repeats each pixel along each axis, or None.

    Only powers of two qualify, as their reciprocals need no rounding.
    """
    repeats = [sizes.hint(new) // sizes.hint(old) for old, new in sides]
    whole = all(new == old * n and n & (n - 1) == 0 for (old, new), n in zip(sides, repeats))
    return repeats if whole and list(scale) in ([], repeats) else None


def _repeated(x: Expr, axes: Sequence[int], repeats: Sequence[int]) -> Expr:
    """Upsample by repeating pixels, with channels last so that whole vectors are copied."""
    channels = 1 if axes[0] == 2 else -1
    x = p.move_axis(x, channels, -1)
    pairs = list(zip(x.shape, (1, *repeats, 1)))
    spaced = p.reshape(x, [n for side, _ in pairs for n in (side, 1)])
    spread = p.broadcast(spaced, tuple(n for pair in pairs for n in pair))
    return p.move_axis(p.reshape(spread, [side * n for side, n in pairs]), -1, channels)


def _centre(ratio: Expr, at: Expr, dtype: str) -> Expr:
    """The coordinate in the source image of the centre of each output pixel."""
    return p.cast(ratio, dtype) * (p.cast(at, dtype) + 0.5) - 0.5


def _linear_taps(ratio: Expr, at: Expr, centred: bool, precise: bool) -> list[_Tap]:
    """The two source pixels and weights of a linear interpolation along one axis.

    Paddle 3.3 picks centred pixels in float64, but computes their weights in float64 only along
    some axes, for which `precise` is set.
    """
    source = ratio * at
    below = p.cast(source, "int64")
    if centred:
        exact = p.maximum(_centre(ratio, at, versions.COORDINATE_DTYPE), 0)
        below = p.cast(exact, "int64")
        source = (
            p.cast(exact, "float32") if precise else p.maximum(_centre(ratio, at, "float32"), 0)
        )
    share = source - p.cast(below, "float32")
    return [_Tap(below, 1 - share), _Tap(below + 1, share)]


_SHARPNESS = -0.75  # The free parameter of Keys' cubic convolution.


def _cubic_taps(ratio: Expr, at: Expr, centred: bool, dtype: str) -> list[_Tap]:
    def near(distance: Expr) -> Expr:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1

    def far(distance: Expr) -> Expr:
        inner = (_SHARPNESS * distance - 5 * _SHARPNESS) * distance + 8 * _SHARPNESS
        return inner * distance - 4 * _SHARPNESS

    source = p.cast(_centre(ratio, at, "float64") if centred else ratio * at, dtype)
    below = _floor(p.cast(source, "float32"))
    share = source - p.cast(below, dtype)
    weights = far(share + 1), near(share), near(1 - share), far(1 - share + 1)
    return [_Tap(p.cast(below, "int64") + k, weight) for k, weight in enumerate(weights, -1)]


# Sampling

# (images, a location in pixels for each spatial axis from the last): linear interpolation at those
# points, with zeros outside the image. It has no gradient.
SAMPLE = Primitive(
    "sample",
    Kind.COMPOUND,
    1,
    FLOATS,
    optional=None,
    shapes_fit=lambda _, out, images, *locations: (
        out[:2] == images[:2] and len(locations) == len(images) - 2
    ),
)


@lowers("grid_sample", FLOATS)
def grid_sample(x: Expr, grid: Expr, mode: str, padding_mode: str, align_corners: bool) -> Expr:
    """Lower `grid_sample`. The grid lists coordinates from the image's last axis: x, y, then z."""
    p.require(x.dtype == grid.dtype)
    sides, points = x.shape[:1:-1], (x.shape[0], 1, math.prod(grid.shape[1:-1]))
    locations = [
        _source_location(
            p.reshape(p.narrow(grid, -1, k, 1), points), side, padding_mode, align_corners
        )
        for k, side in enumerate(sides)
    ]
    if mode != "nearest" and not (x.tracked or grid.tracked):
        return Expr(SAMPLE, (x, *locations), (*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    pixels = p.reshape(x, (*x.shape[:2], math.prod(sides)))

    def read(positions: Sequence[Expr]) -> Expr:
        """Gather the pixels at integer coordinates, with 0 outside the image."""
        inside, flat = [], []
        for k, (position, side) in enumerate(zip(positions, sides)):
            inside.append((position >= 0) & (position < p.size(side, x.dtype, points)))
            flat.append(p.cast(position, "int64") * p.size(math.prod(sides[:k]), "int64", points))
        return p.where(
            functools.reduce(operator.and_, inside), p.gather(pixels, _total(flat), 2), 0
        )

    if mode == "nearest":
        p.require(x.rank == 4)
        picked = read([_round_to_even(p.detach(location)) for location in locations])
        return p.custom(picked, [picked, grid], lambda g: [g, p.const(0, g.dtype, grid.shape)])
    pairs = []
    for location in locations:
        below = _floor(p.detach(location))
        pairs.append((_Tap(below, below + 1 - location), _Tap(below + 1, location - below)))
    terms = []
    for corner in itertools.product(*pairs[::-1]):
        positions, weights = zip(*corner[::-1])
        terms.append(functools.reduce(operator.mul, weights, read(positions)))
    return _total(terms)


def _round_to_even(x: Expr) -> Expr:
    below = _floor(x)
    is_odd = (_floor(below * 0.5) * 2).differs(below)
    return p.where((x - below > 0.5) | ((x - below).equals(0.5) & is_odd), below + 1, below)


def _source_location(coordinate: Expr, side: Size, padding_mode: str, align_corners: bool) -> Expr:
    """Convert a grid coordinate in [-1, 1] to pixels, reflected or clamped by `padding_mode`."""
    last = p.size(side - 1, coordinate.dtype, coordinate.shape)
    span = last if align_corners else last + 1
    slope = span * 0.5
    location = (p.detach(coordinate) + 1) * slope
    location = location if align_corners else location - 0.5
    if padding_mode == "reflection":
        signed, period = location if align_corners else location + 0.5, span * 2
        ahead = p.absolute(signed) - _floor(p.absolute(signed) / period) * period
        turns = period - ahead < ahead
        slope = p.where((signed < 0) ^ turns, -slope, slope)
        location = p.where(turns, period - ahead, ahead)
        location = p.where(last.equals(0), 0, location) if align_corners else location - 0.5
    if padding_mode == "border" or (padding_mode == "reflection" and not align_corners):
        clamped = p.clamp(location, 0, last)
        location, slope = clamped, p.masked(slope, clamped.equals(location))
    return p.custom(location, [coordinate], lambda g: [g * slope])


# Adaptive pooling


def adaptive_windows(rank: int, axis: int, old: Size, new: Size) -> tuple[Expr, Expr, Expr]:
    """The starts, stops and positions of the windows that pool an axis from `old` to `new`.

    They have one more axis after `axis`, which for the positions spans the longest window.
    """
    line, longest = _line(rank, axis, new), (old + 2 * new - 2) // new
    windows = p.resized(line, axis, new, 1)
    scaled = p.iota(windows, axis) * p.size(old, "int64", windows)
    start = p.pointwise(prims.QUOTIENT, scaled, new)
    stop = p.pointwise(prims.QUOTIENT, scaled + p.size(old + new - 1, "int64", windows), new)
    return start, stop, start + p.iota(p.resized(line, axis, new, longest), axis + 1)


def adaptive_average(x: Expr, shape: ExprShape) -> Expr:
    """Adaptive average pooling to a shape that does not divide the input's.

    The windows then overlap and differ in length.
    """
    counts = p.const(1, "int64")
    for axis in range(2, x.rank):
        old, new = x.shape[axis], shape[axis]
        line = _line(x.rank, axis, new)
        if new == 1:
            x, counts = p.reduce(prims.SUM, x, [axis]), counts * p.size(old, "int64", line)
            continue
        start, stop, positions = adaptive_windows(x.rank, axis, old, new)
        longest = positions.shape[axis + 1]
        taps = p.gather(x, p.reshape(positions, _line(x.rank, axis, new * longest)), axis)
        taps = p.where(positions < stop, p.reshape(taps, p.resized(x.shape, axis, new, longest)), 0)
        x = p.reshape(p.reduce(prims.SUM, taps, [axis + 1]), p.resized(x.shape, axis, new))
        counts = counts * p.reshape(stop - start, line)
    return x / p.cast(counts, x.dtype)
