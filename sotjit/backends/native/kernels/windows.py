"""The geometry of a window that slides over an image, as in convolution and pooling.

Images have the logical axes (batch, channels, *spatial). A *tap* is one position within a window.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import OffsetTable, TableGenerator
from sotjit.backends.native.executable.planning import ceil_div, excess, largest, smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, GridAxis, Strided, grid
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.registry import dims
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import WindowShape


class Window(WindowShape):
    """A window's strides, padding and dilations, with methods for the layouts that they imply."""

    def positions(self, image: Strided, out: Strided) -> Strided:
        """The layout of each window's first tap in a padded `image`, by the pixels of `out`."""
        strides = (spacing * stride for spacing, stride in zip(self.strides, image.strides[2:]))
        return Strided((out.shape[0], *out.shape[2:]), (image.strides[0], *strides))

    def taps(self, image: Strided, kernel: Sequence[Size]) -> Strided:
        """The layout of one window's taps in `image`, relative to its first tap."""
        strides = (spacing * stride for spacing, stride in zip(self.dilations, image.strides[2:]))
        return Strided(tuple(kernel), tuple(strides))

    def padded(self, image: Strided, out: Strided, kernel: Sequence[Size]) -> tuple[Size, ...]:
        """The shape of `image` with enough padding on both sides for all the windows of `out`."""
        axes = zip(image.shape[2:], out.shape[2:], kernel, *self)
        return image.shape[:2] + tuple(
            before + size + excess((count - 1) * stride + (taps - 1) * dilation + 1, before + size)
            for size, count, taps, stride, before, dilation in axes
        )

    def is_pointwise(self, image: Strided, w: Strided, out: Strided) -> bool:
        """Whether each result reads one pixel of the image, and never padding."""
        return w.axes(2).size == 1 and self.padded(image, out, w.shape[2:]) == image.shape

    def margin(self, image: Strided) -> Size:
        """The offset of the first real pixel in a padded image with this layout."""
        return sum(before * stride for before, stride in zip(self.padding, image.strides[2:]))

    def interior(self, padded: ArrayRef, image: Strided) -> ArrayRef:
        """The part of a padded array that holds the image itself."""
        return padded.view(Strided(image.shape, padded.layout.strides), self.margin(padded.layout))


class Run(NamedTuple):
    """`length` neighbouring output pixels, and the window's geometry along their axis."""

    length: int
    taps: int
    stride: int
    dilation: int

    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each input pixel, counted from the run's first, the (output, tap) pairs using it."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.length):
            for tap in range(self.taps):
                readers.setdefault(pixel * self.stride + tap * self.dilation, []).append(
                    (pixel, tap)
                )
        return dict(sorted(readers.items()))


def channels_last(shape: Sequence[Size], pixel_stride: Size | None = None) -> Strided:
    """The NHWC memory layout for an image of the logical shape (batch, channels, *spatial)."""
    images, channels, *spatial = shape
    first, *others, _ = Strided.dense((images, *spatial, pixel_stride or channels)).strides
    return Strided(tuple(shape), (first, 1, *others))


def tap_major(shape: tuple[Size, ...]) -> Strided:
    """The layout of a depthwise convolution's weights with their channels adjacent."""
    layout = channels_last((1, shape[0], *shape[2:]))
    return layout.permute(1, 0, *range(2, len(shape)))


def has_adjacent_channels(image: Strided) -> bool:
    return image.axes(1, 2).flat_stride == 1


def pixels(image: Strided) -> Strided:
    """The layout of an image's pixels, which is all its axes but the channels."""
    return image.axes(0, 1).concat(image.axes(2))


def with_adjacent_channels(plan: StagePlan, image: ArrayRef) -> ArrayRef:
    layout = image.layout
    return plan.readable(image, has_adjacent_channels(layout), channels_last(layout.shape))


class _Slide(NamedTuple):
    """A window's positions along one axis of an image: the `Slide` struct of `runtime/tables.c`."""

    kinds: Size
    head: Size
    tail: Size
    taps: Size
    stride: Size
    before: Size
    dilation: int
    extent: Size
    spacing: Size


def tap_records(
    image: Strided, out: Strided, size: tuple[Size, ...], window: Window, weight_stride: Size
) -> tuple[OffsetTable, OffsetTable]:
    """Two run-time tables that tell which taps of each window lie inside an unpadded image.

    The first gives each output pixel the offset of its record in the second. All pixels away from
    the border share one record. A record holds the number of taps inside the image, and then each
    tap's offsets in the image and in the weights, those inside first.
    """
    slides = []
    for count, extent, spacing, taps, stride, before, dilation in zip(
        out.shape[2:], *image.axes(2), size, *window
    ):
        head = smallest(count - 1, ceil_div(before, stride))
        inside = ceil_div(extent + before - (taps - 1) * dilation, stride)
        tail = largest(head + 1, smallest(count, inside))
        kinds = head + 1 + count - tail
        slides.append(_Slide(kinds, head, tail, taps, stride, before, dilation, extent, spacing))
    records = Strided.dense([*(slide.kinds for slide in slides), 1 + 2 * math.prod(size)])
    axes = [GridAxis(out.shape[0], 0, out.shape[0], out.shape[0])]
    for count, stride, slide in zip(out.shape[2:], records.strides, slides):
        axes.append(GridAxis(count, stride, slide.head, slide.tail))
    parameters = weight_stride, len(slides), *itertools.chain(*slides)
    return grid(0, axes), OffsetTable(TableGenerator.WINDOWS, records.size, parameters)


def stride_label(window: WindowShape) -> str:
    """The end of a launch's label, such as ", stride 2x2". It is empty if all strides are 1."""
    return f", stride {dims(window.strides)}" if any(n != 1 for n in window.strides) else ""
