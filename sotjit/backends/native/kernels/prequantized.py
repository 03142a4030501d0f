"""Converts the inputs of a quantized export's products, which are whole floats, to words.

They need no scale, and their zero point is fixed. But an integer cannot be NaN. So each row of the
result has a zero point of its own, which is NaN if the row reads one.
"""

from __future__ import annotations

from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.quantization import (
    QuantizedImages,
    lines_of,
    walk_over,
)
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.kernels.words import ROUNDER, WordWriter, row_words
from sotjit.backends.native.llvm.dots import WORD
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size, hint


class _Converter(WordWriter):
    """Writes the conversions, and adds up all that they read, to find any NaN."""

    def __init__(self, f: KernelBuilder) -> None:
        super().__init__(f)
        self.zero, self._total = f.constant(f.element, self.lowest + 128), f.variable(f.vector_type)

    def _rounded(self, x: Register) -> Register:
        self._total.set(self._total + x)
        return x + (self.zero + ROUNDER)

    def has_met_nan(self) -> Register:
        return self._total.differs(self._total).any()

    def convert_row(self, row: Pointer, words: Pointer) -> None:
        for channel in self.f.covering_range(self.f["channels"]):
            self.store(words, channel, self._rounded((row + channel).load(self.f.lanes)))

    def convert_planes(self, line: Pointer, words: Pointer) -> None:
        """Convert a line of pixels whose channels lie in planes, to one plane for each word."""
        f, bits = self.f, self.integer.bits
        for word in f.range(0, f["words"]):
            for pixel, mask in f.vector_range(0, f["width"]):
                packed = f.constant(WORD.vector(f.lanes), 0)
                for k in range(self.kr):  # A word's spare places meet weights of 0.
                    plane = line + (word * self.kr + k).at_most(f["channels"] - 1) * f["plane"]
                    rounded = self._rounded((plane + pixel).load(f.lanes, mask))
                    packed |= (rounded.cast("bitcast", "i32") & 2**bits - 1) << k * bits
                (words.to(WORD) + (word * f["word_plane"] + pixel)).store(packed, mask)


def _add_any_nan(f: KernelBuilder, row: Pointer, stride: Register | int, place: Pointer) -> None:
    for channel in f.range(0, f["channels"]):
        place[0] = row[channel * stride].fma(0, place[0])


@kernel
def convert_rows(f: KernelBuilder) -> None:
    """`quantization.quantize_rows` for whole numbers. It writes no scales."""
    (source, _, _, words, _, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,), converter = f.integers(1), _Converter(f)
    for i in f.range(0, count):
        converter.convert_row(source + offsets[i], words + i * f["words"])
        zeros[i] = converter.zero
    with f.when(converter.has_met_nan()):
        for i in f.range(0, count):
            _add_any_nan(f, source + offsets[i], 1, zeros + i)


@kernel
def clear_image(f: KernelBuilder) -> None:
    """The task that fills one padded image, and its results' zero points, with the zero point."""
    operands, _, image = f.stage()
    (padded, zeros), converter = f.operands(operands, 2), _Converter(f)
    converter.fill(padded + image * f["size"], f["size"], converter.zero)
    for at, mask in f.vector_range(0, f["rows"]):
        (zeros + (image * f["rows"] + at)).store(converter.zero.splat(f.lanes), mask)


@kernel
def convert_image(f: KernelBuilder, is_planar: bool) -> None:
    """The task that converts one part of an image into its padded copy, and notes any NaN."""
    operands, _, task = f.stage()
    (x, padded, found), converter = f.operands(operands, 3), _Converter(f)
    for line in f.range(*lines_of(f, task)[1:]):
        source, target = x + f.table("sources")[line], padded + f.table("targets")[line]
        if is_planar:
            converter.convert_planes(source, target)
            continue
        for pixel in f.range(0, f["width"]):
            converter.convert_row(source + pixel * f["stride"], target + pixel * f["words"])
    found.to(WORD)[task] = converter.has_met_nan().cast("zext", "i32")


@kernel
def spread_nans(f: KernelBuilder) -> None:
    """The task that makes NaN the zero point of each window of an image that reads one.

    `marks` is laid out like the padded words, and `inside` is its part within the padding.
    """
    operands, _, image = f.stage()
    x, found, marks, inside, zeros = f.operands(operands, 5)
    has_nan = f.variable(WORD)
    for task in f.range(image * f["parts"], (image + 1) * f["parts"]):
        has_nan.set(has_nan | found.to(WORD)[task])
    with f.when(has_nan.differs(0)):
        for at in f.range(image * f["size"], (image + 1) * f["size"]):
            marks[at] = 0
        for line in f.range(image * f["lines"], (image + 1) * f["lines"]):
            source, target = x + f.table("sources")[line], inside + f.table("targets")[line]
            for pixel in f.range(0, f["width"]):
                place = target + pixel * f["word_stride"]
                _add_any_nan(f, source + pixel * f["stride"], f["plane"], place)
        for row in f.range(image * f["rows"], (image + 1) * f["rows"]):
            for tap in f.range(0, f["tap_count"]):
                zeros[row] += marks[f.table("positions")[row] + f.table("taps")[tap]]


def add_images(
    plan: StagePlan, x: ArrayRef, out: Strided, size: tuple[Size, ...], window: Window
) -> QuantizedImages:
    """Add the stages that convert and pad images for windows of `size`, with the results `out`.

    With less than a vector of channels, as in a model's input, vectors run along the lines.
    """
    vectors, (images, channels, *spatial) = plan.vectors, x.layout.shape
    words, shape = row_words(vectors, channels), window.padded(x.layout, out, size)
    if is_planar := hint(channels) < vectors.lanes:
        x = plan.readable(x, x.layout.strides[-1] == 1, Strided.dense(x.layout.shape))
    else:
        x = with_adjacent_channels(plan, x)
    layout = (Strided.dense if is_planar else channels_last)((images, words, *shape[2:]))
    (walk, tasks, num_threads), taps = walk_over(plan, x.layout), window.taps(layout, size)
    padded, marks, zeros, found = map(
        plan.temporary, (layout, layout, one_axis(pixels(out).size), one_axis(tasks))
    )
    unpadded = Strided.dense((images, words, *spatial))
    inside, marks_inside = (window.interior(each, unpadded) for each in (padded, marks))
    counts = dict(size=layout.axes(1).size, rows=out.axes(2).size)
    walk |= dict(targets=pixels(inside.layout).axes(0, -1).offsets(), plane=x.layout.strides[1])
    plan.add(clear_image(vectors, **counts), [padded, zeros], images, num_threads)
    body = convert_image(vectors, is_planar, **walk, words=words, word_plane=layout.strides[1])
    plan.add(body, [x, inside, found], tasks, num_threads)
    body = spread_nans(
        vectors,
        **walk,
        **counts,
        word_stride=layout.strides[-1],
        positions=window.positions(layout, out).offsets(),
        taps=taps.offsets(),
        tap_count=taps.size,
    )
    plan.add(body, [x, found, marks, marks_inside, zeros], images, 1)
    return QuantizedImages(padded, zeros, zeros)  # It has no scales.
