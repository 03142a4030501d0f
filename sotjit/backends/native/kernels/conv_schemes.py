"""The *schemes* by which a tile of a convolution takes fewer multiplications.

A scheme is three linear transforms. Two take a tile of the image and a filter to *points*, where
they are multiplied one by one. The third takes the products to a tile of the result.

| Window         | Scheme               | Result | Points | For each result, in place of |
| -------------- | -------------------- | ------ | ------ | ---------------------------- |
| 2x2            | `Winograd`           | 4x4    | 25     | 1.6 for 4                    |
| 3x3            | `Winograd`           | 4x4    | 36     | 2.3 for 9                    |
| 3x3, stride 2  | `Winograd` by phases | 4x4    | 81     | 5.1 for 9                    |
| 5x5            | `Winograd`           | 4x4    | 64     | 4 for 25                     |
| 9x9            | `Fourier`            | 8x8    | 382    | 6 for 81                     |
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.kernels import butterflies, toom_cook
from sotjit.backends.native.kernels.butterflies import Complex, as_complex
from sotjit.backends.native.llvm.irbuilder import Register

_Values: TypeAlias = Sequence[Register]
_Linear: TypeAlias = Callable[[_Values], list[Register]]

FOURIER_SPAN = 16
_SIDES = 4, 3, 2  # Of Winograd's tiles. With 6, it gains a tenth and rounds seven times as much.
_LONGEST_SEGMENT = 5  # A longer one would round too much.


class Columns(NamedTuple):
    """A transform that is applied so many `times`, each time to `width` more columns of a tile."""

    times: int
    width: int
    points: int  # That each application makes, or takes.
    apply: _Linear


class Transform(NamedTuple):
    """A transform between a tile of `shape` and points.

    On the way to points, `row` is applied to each row, and then `columns` to the columns of that
    result. On the way back, the order is the reverse.
    """

    shape: tuple[int, int]
    row: _Linear
    columns: tuple[Columns, ...]


class _Axis(NamedTuple):
    """Winograd's method along one axis, for `tile` results.

    The taps are cut into *segments*, whose results add up. With a stride, the taps of a segment lie
    that far apart, and so it is a convolution of stride 1 over one *phase* of the pixels:

        y[i] = g0 d[2i] + g2 d[2i + 2]        a segment of two taps, over the even pixels
             + g1 d[2i + 1]                   one of a single tap, over the odd ones

    If a segment would have an odd number of points, it gets a last tap of zero. That adds the point
    at infinity, whose product is zero and is left out.
    """

    tile: int
    taps: int
    stride: int

    @property
    def span(self) -> int:
        return (self.tile - 1) * self.stride + self.taps

    @property
    def segments(self) -> list[range]:
        longest = _LONGEST_SEGMENT
        phases = (range(phase, self.taps, self.stride) for phase in range(self.stride))
        return [taps[i : i + longest] for taps in phases for i in range(0, len(taps), longest)]

    @property
    def points(self) -> int:
        return sum(self._points(segment) for segment in self.segments)

    def _points(self, segment: range) -> int:
        return self.tile + len(segment) - 1

    def _padded(self, segment: range) -> int:
        return (self._points(segment) + 1) // 2 * 2

    def of_pixels(self, pixels: _Values) -> list[Register]:
        result: list[Register] = []
        for segment in self.segments:
            own = pixels[segment.start :: self.stride][: (count := self._points(segment))]
            if len(segment) > 1:
                own = toom_cook.input_transform(self._padded(segment), own)
            result += own[:count]
        return result

    def of_taps(self, taps: _Values) -> list[Register]:
        result: list[Register] = []
        for segment in self.segments:
            own = [taps[i] for i in segment]
            if len(segment) > 1:
                own = toom_cook.filter_transform(self._padded(segment), own)
            result += own[: self._points(segment)] if len(segment) > 1 else own * self.tile
        return result

    def of_products(self, products: _Values) -> list[Register]:
        parts, rest = [], iter(products)
        for segment in self.segments:
            own = [next(rest) for _ in range(self._points(segment))]
            if len(segment) > 1:
                own = toom_cook.inverse_transform(self._padded(segment), self.tile, own)
            parts.append(own)
        return [sum(others, first) for first, *others in zip(*parts)]


@dataclass(frozen=True)
class Winograd:
    """Winograd's method: a Toom-Cook algorithm down the columns, nested in one along the rows."""

    tile: tuple[int, int]
    window: tuple[int, int]
    strides: tuple[int, int]

    @classmethod
    def choices(cls, window: tuple[int, int], strides: tuple[int, int]) -> list[Winograd]:
        """The schemes for a window, the largest tile first. Others may fit an image better."""
        heights, widths = (_SIDES if taps > 1 else (1,) for taps in window)
        return [cls(tile, window, strides) for tile in itertools.product(heights, widths)]

    @property
    def cost_percent(self) -> int:
        """A small tile must gain clearly, as each scheme takes kernels of its own."""
        return 100 if set(self.tile) <= {1, _SIDES[0]} else 108

    @functools.cached_property
    def _axes(self) -> list[_Axis]:
        return list(map(_Axis, self.tile, self.window, self.strides))

    @property
    def span(self) -> tuple[int, int]:
        return self._axes[0].span, self._axes[1].span

    @property
    def points(self) -> int:
        return self._axes[0].points * self._axes[1].points

    def _nested(
        self, shape: tuple[int, int], along: Callable[[_Axis, _Values], list[Register]]
    ) -> Transform:
        down, across = self._axes
        columns = Columns(across.points, 1, down.points, functools.partial(along, down))
        return Transform(shape, functools.partial(along, across), (columns,))

    def of_pixels(self) -> Transform:
        return self._nested(self.span, _Axis.of_pixels)

    def of_taps(self) -> Transform:
        return self._nested(self.window, _Axis.of_taps)

    def of_products(self) -> Transform:
        return self._nested(self.tile, _Axis.of_products)


def _pixel_points(value: Complex) -> list[Register]:
    """Gauss's complex product takes three real ones. These are the image's factors."""
    return [value.real + value.imag, *value]


def _tap_points(value: Complex) -> list[Register]:
    """The filter's factors. A convolution layer correlates, so it takes the conjugate."""
    return [value.real, -(value.real + value.imag), value.real - value.imag]


def _products(points: _Values) -> list[Complex]:
    return [Complex(a - c, a + b) for a, b, c in zip(points[::3], points[1::3], points[2::3])]


def _extended(values: _Values) -> list[Register]:
    """The values, followed by zeros up to the span. LLVM drops sums with a negative zero."""
    zero = values[0].function.constant(values[0].type, -0.0)
    return [*values, *[zero] * (FOURIER_SPAN - len(values))]


@dataclass(frozen=True)
class Fourier:
    """Convolution by the Fourier transform of 16x16 pixels, for a stride of 1.

    The transform of the rows leaves two real columns, and seven complex ones that take two each.
    """

    window: tuple[int, int]
    span = FOURIER_SPAN, FOURIER_SPAN
    points = 3 * FOURIER_SPAN**2 // 2 - 2
    cost_percent = 115  # Of the time for each point, as so many points outgrow the cache.

    @property
    def tile(self) -> tuple[int, int]:
        return FOURIER_SPAN + 1 - self.window[0], FOURIER_SPAN + 1 - self.window[1]

    @staticmethod
    def _columns(real: _Linear, paired: _Linear) -> tuple[Columns, ...]:
        n = FOURIER_SPAN
        return Columns(2, 1, 3 * n // 2 - 1, real), Columns(n // 2 - 1, 2, 3 * n, paired)

    def _forward(
        self, shape: tuple[int, int], points: Callable[[Complex], list[Register]], scale: float
    ) -> Transform:
        def row(values: _Values) -> list[Register]:
            return butterflies.real_butterfly(
                _extended([value if scale == 1 else value * scale for value in values])
            )

        def real(column: _Values) -> list[Register]:
            spectrum = butterflies.real_butterfly(_extended(column))
            return spectrum[:2] + [x for each in as_complex(spectrum[2:]) for x in points(each)]

        def paired(both: _Values) -> list[Register]:
            column = map(Complex, _extended(both[: shape[0]]), _extended(both[shape[0] :]))
            return [x for each in butterflies.butterfly(list(column)) for x in points(each)]

        return Transform(shape, row, self._columns(real, paired))

    def of_pixels(self) -> Transform:
        return self._forward(self.span, _pixel_points, 1)

    def of_taps(self) -> Transform:
        return self._forward(self.window, _tap_points, FOURIER_SPAN**-2)

    def of_products(self) -> Transform:
        height, width = self.tile

        def real(points: _Values) -> list[Register]:
            spectrum = [*points[:2], *(part for each in _products(points[2:]) for part in each)]
            return butterflies.inverse_real_butterfly(spectrum)[:height]

        def paired(points: _Values) -> list[Register]:
            backwards = butterflies.butterfly(_products(points))
            return [backwards[-i][part] for part in (0, 1) for i in range(height)]

        def row(spectrum: _Values) -> list[Register]:
            return butterflies.inverse_real_butterfly(spectrum)[:width]

        return Transform(self.tile, row, self._columns(real, paired))


Scheme: TypeAlias = Winograd | Fourier
