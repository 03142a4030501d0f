"""The geometry of a window that slides over an image."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.executable.planning import excess
from sotjit.backends.native.kernels.arrays import Array, Strided
from sotjit.backends.native.kernels.plan import Plan
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import Window


class Sweep(Window):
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

    def interior(self, padded: Array, image: Strided) -> Array:
        return padded.view(Strided(image.shape, padded.layout.strides), self.margin(padded.layout))


def channels_last(shape: Sequence[Size], pixel_stride: Size | None = None) -> Strided:
    """The layout of an image of logical shape (batch, channels, *spatial)."""
    images, channels, *spatial = shape
    first, *others, _ = Strided.dense((images, *spatial, pixel_stride or channels)).strides
    return Strided(tuple(shape), (first, 1, *others))


def has_adjacent_channels(image: Strided) -> bool:
    return image.axes(1, 2).step == 1


def pixels(image: Strided) -> Strided:
    return image.axes(0, 1).times(image.axes(2))


def with_adjacent_channels(plan: Plan, image: Array) -> Array:
    layout = image.layout
    return plan.readable(image, has_adjacent_channels(layout), channels_last(layout.shape))
