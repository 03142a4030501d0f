"""Rounds the inputs of an integer GEMM to 8 bits, on scales that it takes from their own range.

A *row* is the channels of one pixel, or a row of a matrix. Its numbers stand for `(integer - zero)
* scale`. The range always takes in 0, and the *zero point* is whole, as it pads an image:

    -1.0  0.0  1.54     becomes     0  100  254     with a scale of 0.01 and a zero point of 100

A product that reads one row at a time has a scale for each row, and quantizes a few rows just
before it multiplies them. The windows of a convolution mix rows, so each image has one scale.

Most of a pixel's range is often a bias that its neighbours share. So a 1x1 convolution first takes
a *centre* off each band of pixels, which is near their mean, and multiplies that more precisely.

A row with NaN or an infinity gets a scale that passes that on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.planning import ceil_div, smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.kernels.words import ROUNDER, WordWriter, row_words
from sotjit.backends.native.llvm.dots import WORD
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, reduce_each
from sotjit.graph.sizes import Size

_STEPS = 254  # One fewer than 8 bits have, as the zero point is rounded up.
_NARROWEST = 2.0**-100  # A narrower range is not stretched any further, which could overflow.
_SIGN = -(2**31)
_SAMPLE = 16  # At most so many rows make a centre.


class _Levels(NamedTuple):
    """How numbers map to integers. Each lane of these vectors may belong to another row."""

    scale: Register
    zero: Register
    inverse: Register  # Of the scale.

    @classmethod
    def between(cls, f: KernelBuilder, high: Register, low: Register) -> _Levels:
        """The levels for the extremes of a `_Range`."""
        high, low = high.cast("bitcast", "float"), low.cast("bitcast", "float")
        width = (high - low).at_least(_NARROWEST)
        inverse = _STEPS / width
        zero = (-low * inverse).intrinsic("ceil") + WordWriter(f).lowest
        return cls(width * (1 / _STEPS), zero, inverse)


class _Range:
    """The running extremes of some floats, lane by lane.

    They are compared as bits. As signed integers the largest is the most positive float, and as
    unsigned ones the most negative. NaN beats every number, where a float comparison would drop it.
    """

    def __init__(self, f: KernelBuilder) -> None:
        self.high, self.low = (f.variable(WORD.vector(f.lanes), start) for start in (0, _SIGN))

    def include(self, high: Register, low: Register) -> None:
        self.high.set(_most_positive(self.high, high))
        self.low.set(_most_negative(self.low, low))

    def overall(self) -> tuple[Register, Register]:
        return self.high.reduce(_most_positive), self.low.reduce(_most_negative)


def _most_positive(x: Register, y: Register) -> Register:
    return x.intrinsic("smax", y)


def _most_negative(x: Register, y: Register) -> Register:
    return x.intrinsic("umax", y)


class _Quantizer:
    """Writes the code that measures and rounds rows of `f["channels"]`, which fill a vector.

    Rows are first multiplied by `factors`, and any `shifts` are added.
    """

    def __init__(self, f: KernelBuilder, factors: Pointer, shifts: Pointer | None = None) -> None:
        self.f, self.factors, self.shifts = f, factors, shifts

    def _load(self, row: Pointer, channel: Register) -> Register:
        x, factor = ((each + channel).load(self.f.lanes) for each in (row, self.factors))
        return (
            x.fma(factor, (self.shifts + channel).load(x.type.lanes)) if self.shifts else x * factor
        )

    def measure(self, row: Pointer, extremes: _Range) -> None:
        for channel in self.f.covering_range(self.f["channels"]):
            bits = self._load(row, channel).cast("bitcast", "i32")
            extremes.include(bits, bits)

    def round(
        self,
        row: Pointer,
        words: Pointer,
        inverse: Register,
        zero: Register,
        negated: Pointer | None = None,
    ) -> None:
        """Store a row's integers in `words`. `negated` also gets `zero - integer`, as floats."""
        inverse, shift = inverse.splat(self.f.lanes), (zero + ROUNDER).splat(self.f.lanes)
        for channel in self.f.covering_range(self.f["channels"]):
            rounded = self._load(row, channel).fma(inverse, shift)
            WordWriter(self.f).store(words, channel, rounded)
            if negated:
                (negated + channel).store(shift - rounded)


@kernel
def find_centre(f: KernelBuilder) -> None:
    """The kernel that finds and quantizes the centre of the `count` rows at `source + offsets[i]`.

    Besides its words, scale and zero point, it gives the `shifts` that take it off a row. Any
    centre would be right, so it reads only a sample of the rows, and counts NaN as 0. It weights
    each by the inverse square of its range, so that a large row does not widen the small ones'.
    """
    (source, factors, shifts, words, scales, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,), (mean,), quantizer = f.integers(1), f.pointers(1), _Quantizer(f, factors)
    step, weights = (count + _SAMPLE - 1) // _SAMPLE | 1, f.array(f.element, _SAMPLE)
    samples = (count + step - 1) // step  # An odd step meets all columns of most images.
    least, total = f.variable(f.element, math.inf), f.variable(f.element, _NARROWEST)
    for k in f.range(0, samples):
        quantizer.measure(source + offsets[k * step], extremes := _Range(f))
        weights[k] = _Levels.between(f, *extremes.overall()).scale
        least.set(least.at_most(weights[k]))
    for k in f.range(0, samples):
        share = least / weights[k]
        weights[k] = (share > 0).select(share * share, 0)
        total.set(total + weights[k])
    for channel in f.covering_range(f["channels"]):
        sums = f.variable(f.vector_type)
        for k in f.range(0, samples):
            sums.set((source + (offsets[k * step] + channel)).load(f.lanes).fma(weights[k], sums))
        (mean + channel).store((abs(sums) < math.inf).select(sums / total, 0))
    quantizer.measure(mean, extremes := _Range(f))
    scale, zero, inverse = _Levels.between(f, *extremes.overall())
    quantizer.round(mean, words, inverse, zero, mean_steps := mean + f["channels"])
    for channel in f.covering_range(f["channels"]):
        (shifts + channel).store((mean_steps + channel).load(f.lanes) * scale)
    scales[0], zeros[0] = scale, zero


@kernel
def quantize_rows(f: KernelBuilder, is_centred: bool) -> None:
    """The kernel that quantizes the `count` rows at `source + offsets[i]`, each on its own scale.

    The scales and the zero points are written a whole vector at a time.
    """
    (source, factors, shifts, words, scales, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,) = f.integers(1)
    quantizer = _Quantizer(f, factors, shifts if is_centred else None)
    highs, lows = (f.array(WORD, f.lanes * f.lanes) for _ in range(2))
    inverses = f.array(f.element, f.lanes)
    for first in f.range(0, count, f.lanes):
        for i in f.range(0, f.lanes):
            extremes = _Range(f)
            with f.when(first + i < count):
                quantizer.measure(source + offsets[first + i], extremes)
            (highs + i * f.lanes).store(extremes.high)
            (lows + i * f.lanes).store(extremes.low)
        high, low = (
            reduce_each([(each + i * f.lanes).load(f.lanes) for i in range(f.lanes)], combine)
            for each, combine in ((highs, _most_positive), (lows, _most_negative))
        )
        for place, vector in zip(
            (scales + first, zeros + first, inverses), _Levels.between(f, high, low)
        ):
            place.store(vector)
        for i in f.range(first, (first + f.lanes).at_most(count)):
            target = words + i * f["words"]
            quantizer.round(source + offsets[i], target, inverses[i - first], zeros[i])


def lines_of(f: KernelBuilder, task: Register) -> tuple[Register, Register, Register]:
    """A task's image, and its first and end line, counted over all images."""
    image, part = task // f["parts"], task % f["parts"]
    first, end = (image * f["lines"] + n * f["lines"] // f["parts"] for n in (part, part + 1))
    return image, first, end


@kernel
def measure_image(f: KernelBuilder) -> None:
    """The task that finds the extremes of one part of an image."""
    operands, _, task = f.stage()
    x, factors, found = f.operands(operands, 3)
    quantizer, extremes = _Quantizer(f, factors), _Range(f)
    for line in f.range(*lines_of(f, task)[1:]):
        for pixel in f.range(0, f["width"]):
            quantizer.measure(x + (f.table("sources")[line] + pixel * f["stride"]), extremes)
    found.to(WORD)[2 * task], found.to(WORD)[2 * task + 1] = extremes.overall()


@kernel
def start_image(f: KernelBuilder) -> None:
    """The task that chooses one image's levels, and fills its padded copy with zero points."""
    operands, _, image = f.stage()
    found, padded, *places = f.operands(operands, 2 + len(_Levels._fields))
    extremes = _Range(f)
    for task in f.range(image * f["parts"], (image + 1) * f["parts"]):
        extremes.include(found.to(WORD)[2 * task], found.to(WORD)[2 * task + 1])
    levels = _Levels.between(f, extremes.high, extremes.low)
    for place, vector in zip(places, levels):
        place[image] = vector[0]
    WordWriter(f).fill(padded + image * f["size"], f["size"], levels.zero[0])


@kernel
def round_image(f: KernelBuilder) -> None:
    """The task that quantizes one part of an image into its padded copy."""
    operands, _, task = f.stage()
    x, factors, padded, zeros, inverses = f.operands(operands, 5)
    quantizer = _Quantizer(f, factors)
    image, first, end = lines_of(f, task)
    for line in f.range(first, end):
        source, target = x + f.table("sources")[line], padded + f.table("targets")[line]
        for pixel in f.range(0, f["width"]):
            row, words = source + pixel * f["stride"], target + pixel * f["words"]
            quantizer.round(row, words, inverses[image], zeros[image])


class QuantizedImages(NamedTuple):
    """Padded images of words, with a scale and a zero point for each image, or each result."""

    words: ArrayRef
    scales: ArrayRef
    zeros: ArrayRef


def walk_over(plan: StagePlan, image: Strided) -> tuple[dict[str, Word], Size, Size]:
    """The fields with which tasks share out the lines of images, and their tasks and threads."""
    lines, num_threads = image.axes(2, -1).size, plan.num_threads(image.size // 4)
    parts = smallest(ceil_div(num_tasks_for(num_threads), image.shape[0]), lines)
    fields: dict[str, Word] = dict(
        parts=parts,
        lines=lines,
        sources=pixels(image).axes(0, -1).offsets(),
        width=image.shape[-1],
        stride=image.strides[-1],
        channels=image.shape[1],
    )
    return fields, image.shape[0] * parts, num_threads


def add_images(
    plan: StagePlan, x: ArrayRef, factors: ArrayRef, shape: Sequence[Size], window: Window
) -> QuantizedImages:
    """Add the stages that quantize images, and pad them to `shape`."""
    x, vectors = with_adjacent_channels(plan, x), plan.vectors
    (images, channels, *spatial), (walk, tasks, num_threads) = (
        x.layout.shape,
        walk_over(plan, x.layout),
    )
    words = row_words(vectors, channels)
    padded = plan.temporary(channels_last((images, words, *shape[2:])))
    inside = window.interior(padded, Strided.dense((images, words, *spatial)))
    found = plan.temporary(one_axis(2 * tasks))
    scales, zeros, inverses = (plan.temporary(one_axis(images)) for _ in _Levels._fields)
    plan.add(measure_image(vectors, **walk), [x, factors, found], tasks, num_threads)
    body = start_image(vectors, parts=walk["parts"], size=padded.layout.axes(1).size)
    plan.add(body, [found, padded, scales, zeros, inverses], images, num_threads)
    targets = pixels(inside.layout).axes(0, -1).offsets()
    body = round_image(vectors, **walk, targets=targets, words=words)
    plan.add(body, [x, factors, inside, zeros, inverses], tasks, num_threads)
    return QuantizedImages(padded, scales, zeros)
