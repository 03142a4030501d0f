"""The geometry of a window that slides over an image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Filled, Filler
from sotjit.backends.native.executable.planning import ceil_div, excess, largest, smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, GridAxis, Strided, grid
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import WindowShape


class Window(WindowShape):
    """A window, with the layouts that it gives rise to as it goes over an image."""

    def positions(self, image: Strided, out: Strided) -> Strided:
        """Where the window of each pixel of `out` starts in a padded image."""
        steps = (step * stride for step, stride in zip(self.strides, image.strides[2:]))
        return Strided((out.shape[0], *out.shape[2:]), (image.strides[0], *steps))

    def taps(self, image: Strided, kernel: Sequence[Size]) -> Strided:
        """Where each element of the window lies from its start."""
        steps = (step * stride for step, stride in zip(self.dilations, image.strides[2:]))
        return Strided(tuple(kernel), tuple(steps))

    def padded(self, image: Strided, out: Strided, kernel: Sequence[Size]) -> tuple[Size, ...]:
        """The shape of the image with its padding."""
        axes = zip(image.shape[2:], out.shape[2:], kernel, *self)
        return image.shape[:2] + tuple(
            before + size + excess((count - 1) * stride + (taps - 1) * dilation + 1, before + size)
            for size, count, taps, stride, before, dilation in axes
        )

    def margin(self, image: Strided) -> Size:
        """How far the first pixel lies from the start of the padding."""
        return sum(before * stride for before, stride in zip(self.padding, image.strides[2:]))

    def interior(self, padded: ArrayRef, image: Strided) -> ArrayRef:
        return padded.view(Strided(image.shape, padded.layout.strides), self.margin(padded.layout))


def channels_last(shape: Sequence[Size], pixel_stride: Size | None = None) -> Strided:
    """The layout of an image of logical shape (batch, channels, *spatial)."""
    images, channels, *spatial = shape
    first, *others, _ = Strided.dense((images, *spatial, pixel_stride or channels)).strides
    return Strided(tuple(shape), (first, 1, *others))


def tap_major(shape: tuple[Size, ...]) -> Strided:
    """The layout of a depthwise convolution's weights with their channels adjacent."""
    layout = channels_last((1, shape[0], *shape[2:]))
    return layout.permute(1, 0, *range(2, len(shape)))


def has_adjacent_channels(image: Strided) -> bool:
    return image.axes(1, 2).step == 1


def pixels(image: Strided) -> Strided:
    return image.axes(0, 1).times(image.axes(2))


def with_adjacent_channels(plan: StagePlan, image: ArrayRef) -> ArrayRef:
    layout = image.layout
    return plan.readable(image, has_adjacent_channels(layout), channels_last(layout.shape))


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


def tap_records(
    image: Strided, out: Strided, size: tuple[Size, ...], window: Window, weight_step: Size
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
    parameters = weight_step, len(slides), *itertools.chain(*slides)
    return grid(0, axes), Filled(Filler.WINDOWS, records.size, parameters)
