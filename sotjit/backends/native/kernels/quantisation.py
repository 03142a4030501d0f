"""Rounds the inputs of an integer GEMM to 8 bits, on scales that it takes from their own range.

A *row* is the channels of one pixel, or a row of a matrix. Its numbers stand for `(integer - zero)
* scale`. The range always takes in 0, and the *zero point* is whole, so zeros stay exact:

    -1.0  0.0  1.54     becomes     0  100  254     with a scale of 0.01 and a zero point of 100

A product that reads one row at a time has a scale for each row, and quantises a few rows just
before it multiplies them. The windows of a convolution mix rows, so each image has one scale.

Most of a pixel's range is often a bias that its neighbours share. So a 1x1 convolution first takes
a *centre* off each band of pixels, which is near their mean, and multiplies that more precisely.

A row with NaN or an infinity gets a scale that passes that on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.planning import ceil_div, smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.dots import WORD, reinterpret
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Type
from sotjit.graph.sizes import Size

_STEPS = 254  # One fewer than 8 bits have, as the zero point is rounded up.
_NARROWEST = 2.0**-100  # A narrower range is not stretched any further, which could overflow.
ROUNDER = 1.5 * 2**23  # A float plus this has the nearest integer in its low bits.
_SIGN = -(2**31)
_SAMPLE = 16  # About so many rows make a centre.


def row_words(vectors: Vectors, channels: Size) -> Size:
    """The words of 32 bits that a quantised row takes."""
    return ceil_div(channels, table.for_words(vectors.target).kr)


class _Levels(NamedTuple):
    """How numbers map to integers. Each lane of these vectors may belong to another row."""

    scale: Register
    zero: Register
    inverse: Register  # Of the scale.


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


def _reduce_each(
    vectors: Sequence[Register], combine: Callable[[Register, Register], Register]
) -> Register:
    """Reduce as many vectors as each has lanes. Lane i of the result belongs to vector i."""
    evens, odds = (range(start, 2 * len(vectors), 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [combine(x.shuffle(y, evens), x.shuffle(y, odds)) for x, y in pairs]
    return vectors[0]


class Quantiser:
    """Writes the code that measures and rounds rows of `f["channels"]`, which fill a vector.

    Rows are first multiplied by `factors`, and any `shifts` are added.
    """

    def __init__(
        self, f: KernelBuilder, factors: Pointer | None, shifts: Pointer | None = None
    ) -> None:
        self.f, self.factors, self.shifts = f, factors, shifts
        self.micro = table.for_words(f.vectors.target)
        self.integer = Type(f"i{WORD.bits // self.micro.kr}")
        self.lowest = 0 if self.micro.instruction.is_unsigned else -128  # The least integer.

    def _load(self, row: Pointer, channel: Register) -> Register:
        assert self.factors
        x, factor = ((each + channel).load(self.f.lanes) for each in (row, self.factors))
        return (
            x.fma(factor, (self.shifts + channel).load(x.type.lanes)) if self.shifts else x * factor
        )

    def channels(self) -> Iterator[Register]:
        """Write a loop over the vectors of a row. The last overlaps the one before it."""
        for channel in self.f.range(0, self.f["channels"], self.f.lanes):
            yield channel.at_most(self.f["channels"] - self.f.lanes)

    def measure(self, row: Pointer, extremes: _Range) -> None:
        for channel in self.channels():
            bits = self._load(row, channel).cast("bitcast", "i32")
            extremes.include(bits, bits)

    def levels(self, high: Register, low: Register) -> _Levels:
        high, low = high.cast("bitcast", "float"), low.cast("bitcast", "float")
        width = (high - low).at_least(_NARROWEST)
        inverse = _STEPS / width
        zero = (-low * inverse).intrinsic("ceil") + self.lowest
        return _Levels(width * (1 / _STEPS), zero, inverse)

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
        for channel in self.channels():
            rounded = self._load(row, channel).fma(inverse, shift)
            integers = rounded.cast("bitcast", "i32").cast("trunc", self.integer.element)
            (words.to(self.integer) + channel).store(integers)
            if negated:
                (negated + channel).store(shift - rounded)

    def fill(self, words: Pointer, count: Register, zero: Register) -> None:
        """Set every integer of `count` words to the zero point."""
        number = (zero + ROUNDER).cast("bitcast", "i32").cast("trunc", self.integer.element)
        zeros = reinterpret(number.splat(self.f.lanes * self.micro.kr), "i32")
        for at, mask in self.f.vector_range(0, count):
            (words.to(WORD) + at).store(zeros, mask)


@kernel
def find_centre(f: KernelBuilder) -> None:
    """The kernel that finds and quantises the centre of the `count` rows at `source + offsets[i]`.

    Besides its words, scale and zero point, it gives the `shifts` that take it off a row. Any
    centre would be right, so it reads only a sample of the rows, and counts NaN as 0.
    """
    (source, factors, shifts, words, scales, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,), (mean,), quantiser = f.integers(1), f.pointers(1), Quantiser(f, factors)
    step = count // _SAMPLE | 1  # An odd step meets all columns of most images.
    share = 1 / ((count + step - 1) // step).cast("sitofp", "float")
    for channel in quantiser.channels():
        total = f.variable(f.vector_type)
        for i in f.range(0, count, step):
            total.set(total + (source + (offsets[i] + channel)).load(f.lanes))
        (mean + channel).store((abs(total) < math.inf).select(total * share, 0))
    quantiser.measure(mean, extremes := _Range(f))
    scale, zero, inverse = quantiser.levels(*extremes.overall())
    quantiser.round(mean, words, inverse, zero, mean_steps := mean + f["channels"])
    for channel in quantiser.channels():
        (shifts + channel).store((mean_steps + channel).load(f.lanes) * scale)
    scales[0], zeros[0] = scale, zero


@kernel
def quantise_rows(f: KernelBuilder, is_centred: bool) -> None:
    """The kernel that quantises the `count` rows at `source + offsets[i]`, each on its own scale.

    The scales and the zero points are written a whole vector at a time.
    """
    (source, factors, shifts, words, scales, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,) = f.integers(1)
    quantiser = Quantiser(f, factors, shifts if is_centred else None)
    highs, lows = (f.array(WORD, f.lanes * f.lanes) for _ in range(2))
    inverses = f.array(f.element, f.lanes)
    for first in f.range(0, count, f.lanes):
        for i in f.range(0, f.lanes):
            extremes = _Range(f)
            with f.when(first + i < count):
                quantiser.measure(source + offsets[first + i], extremes)
            (highs + i * f.lanes).store(extremes.high)
            (lows + i * f.lanes).store(extremes.low)
        high, low = (
            _reduce_each([(each + i * f.lanes).load(f.lanes) for i in range(f.lanes)], combine)
            for each, combine in ((highs, _most_positive), (lows, _most_negative))
        )
        for place, vector in zip(
            (scales + first, zeros + first, inverses), quantiser.levels(high, low)
        ):
            place.store(vector)
        for i in f.range(first, (first + f.lanes).at_most(count)):
            target = words + i * f["words"]
            quantiser.round(source + offsets[i], target, inverses[i - first], zeros[i])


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
    quantiser, extremes = Quantiser(f, factors), _Range(f)
    for line in f.range(*lines_of(f, task)[1:]):
        for pixel in f.range(0, f["width"]):
            quantiser.measure(x + (f.table("sources")[line] + pixel * f["stride"]), extremes)
    found.to(WORD)[2 * task], found.to(WORD)[2 * task + 1] = extremes.overall()


@kernel
def start_image(f: KernelBuilder) -> None:
    """The task that chooses one image's levels, and fills its padded copy with zero points."""
    operands, _, image = f.stage()
    found, padded, *places = f.operands(operands, 2 + len(_Levels._fields))
    quantiser, extremes = Quantiser(f, None), _Range(f)
    for task in f.range(image * f["parts"], (image + 1) * f["parts"]):
        extremes.include(found.to(WORD)[2 * task], found.to(WORD)[2 * task + 1])
    levels = quantiser.levels(extremes.high, extremes.low)
    for place, vector in zip(places, levels):
        place[image] = vector[0]
    quantiser.fill(padded + image * f["size"], f["size"], levels.zero[0])


@kernel
def round_image(f: KernelBuilder) -> None:
    """The task that quantises one part of an image into its padded copy."""
    operands, _, task = f.stage()
    x, factors, padded, zeros, inverses = f.operands(operands, 5)
    quantiser = Quantiser(f, factors)
    image, first, end = lines_of(f, task)
    for line in f.range(first, end):
        source, target = x + f.table("sources")[line], padded + f.table("targets")[line]
        for pixel in f.range(0, f["width"]):
            row, words = source + pixel * f["stride"], target + pixel * f["words"]
            quantiser.round(row, words, inverses[image], zeros[image])


class QuantisedImages(NamedTuple):
    """Padded images whose channels are words, with a scale and a zero point for each image."""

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
) -> QuantisedImages:
    """Add the stages that quantise images, and pad them to `shape`."""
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
    return QuantisedImages(padded, scales, zeros)
