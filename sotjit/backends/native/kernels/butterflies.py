"""Writes discrete Fourier transforms of a few registers, with one signal in each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.llvm.irbuilder import Register


class Complex(NamedTuple):
    """One complex element of each signal."""

    real: Register
    imag: Register

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def turned(self) -> Complex:
        """The product with -i."""
        return Complex(self.imag, -self.real)

    def scaled(self, factor: Register | float) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def rotated(self, cosine: Register | float, sine: Register | float) -> Complex:
        """The product with `cosine - i * sine`."""
        real, imag = self
        return Complex(real.fma(cosine, imag * sine), imag.fma(cosine, -(real * sine)))


def butterfly(points: Sequence[Complex]) -> list[Complex]:
    """Write the transform of a few points, whose number is odd or a power of two."""
    n = len(points)
    if n % 2:
        return _odd_butterfly(points)
    even, odd = butterfly(points[::2]), butterfly(points[1::2])
    for k in range(1, n // 2):
        angle = 2 * math.pi * k / n
        odd[k] = odd[k].turned() if 4 * k == n else odd[k].rotated(math.cos(angle), math.sin(angle))
    return [*map(Complex.plus, even, odd), *map(Complex.minus, even, odd)]


def _odd_butterfly(points: Sequence[Complex]) -> list[Complex]:
    n, result = len(points), list(points)
    half = range(1, n // 2 + 1)
    sums = {j: points[j].plus(points[-j]) for j in half}
    gaps = {j: points[j].minus(points[-j]).turned() for j in half}
    for k in half:
        result[0] = result[0].plus(sums[k])
        even, odd = points[0], gaps[1].scaled(math.sin(2 * math.pi * k / n))
        for j in half:
            even = even.plus(sums[j].scaled(math.cos(2 * math.pi * j * k / n)))
        for j in half[1:]:
            odd = odd.plus(gaps[j].scaled(math.sin(2 * math.pi * j * k / n)))
        result[k], result[-k] = even.plus(odd), even.minus(odd)
    return result


def as_complex(parts: Sequence[Register]) -> list[Complex]:
    """Pair real and imaginary parts that alternate."""
    return list(map(Complex, parts[::2], parts[1::2]))


def real_butterfly(signal: Sequence[Register]) -> list[Register]:
    """Write the transform of a real signal whose length is a power of two.

    The result has as many reals: the first and the middle bin, and then both parts of each bin
    between those. The other bins are their conjugates.
    """
    if (n := len(signal)) == 1:
        return list(signal)
    even, odd = real_butterfly(signal[::2]), real_butterfly(signal[1::2])
    low, high = [Complex(even[1], -odd[1])] if n > 2 else [], list[Complex]()
    for k, (one, other) in enumerate(zip(as_complex(even[2:]), as_complex(odd[2:])), 1):
        other = other.rotated(math.cos(2 * math.pi * k / n), math.sin(2 * math.pi * k / n))
        low.insert(-1, one.plus(other))
        high.insert(0, Complex(one.real - other.real, other.imag - one.imag))
    return [even[0] + odd[0], even[0] - odd[0], *(part for each in low + high for part in each)]


def inverse_real_butterfly(spectrum: Sequence[Register]) -> list[Register]:
    """Write the inverse of `real_butterfly`, times the signal's length."""
    if (n := len(spectrum)) == 1:
        return list(spectrum)
    even, odd, bins = [spectrum[0] + spectrum[1]], [spectrum[0] - spectrum[1]], as_complex(spectrum)
    if n > 2:
        even.append(bins[n // 4].real * 2)
        odd.append(bins[n // 4].imag * -2)
    for k in range(1, n // 4):
        low, high, angle = bins[k], bins[-k].conj(), 2 * math.pi * k / n
        even += low.plus(high)
        odd += low.minus(high).rotated(math.cos(angle), -math.sin(angle))
    halves = inverse_real_butterfly(even), inverse_real_butterfly(odd)
    return [value for pair in zip(*halves) for value in pair]
