"""Faster forms of some float32 functions of `vmath`, with the same error bounds, for AVX-512.

That has one instruction to scale by a power of two, and one to look up a table of 16 floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.irbuilder import Register

_LANES = 16
# `erf` is one polynomial around each multiple of the step, and 1 from the end on.
_ERF_STEP, _ERF_END, _ERF_DEGREE = 0.25, 3.87, 5


def _exp(x: Register) -> Register:
    whole, _, p = vmath.split_exp(x.at_least(-105).at_most(89))
    every_lane, usual_rounding = "i16 -1", "i32 4"
    scale = "@llvm.x86.avx512.mask.scalef.ps.512"
    return x.function.call(x.type, scale, p + 1, whole, whole, every_lane, usual_rounding)


@functools.cache
def _erf_tables() -> list[list[float]]:
    """For each power of the distance from a multiple of the step, its factor at each multiple."""
    rows, erf = [], np.vectorize(math.erf)
    for centre in np.arange(_LANES) * _ERF_STEP:
        near = lambda distance, centre=centre: erf(centre + distance)
        fit = np.polynomial.Chebyshev.interpolate(
            near, _ERF_DEGREE, [-_ERF_STEP / 2, _ERF_STEP / 2]
        )
        rows.append(fit.convert(kind=np.polynomial.Polynomial).coef)
    tables = np.array(rows, "float32").T
    tables[::2, 0] = 0  # It is an odd function.
    tables[0, -1] = np.nextafter(tables[0, -1], np.float32(1))  # So that it reaches 1.
    return tables.tolist()


def _erf(x: Register) -> Register:
    f, size, shift = x.function, abs(x).at_most(_ERF_END), 1.5 * 2.0**23 * _ERF_STEP
    shifted = size + shift  # Its lowest bits count the steps.
    index, distance = vmath.bits_of(shifted), size - (shifted - shift)
    factors = [
        f.call(x.type, "@llvm.x86.avx512.permvar.sf.512", f.constant(x.type, table), index)
        for table in _erf_tables()
    ]
    total = functools.reduce(lambda total, factor: total.fma(distance, factor), reversed(factors))
    return total.intrinsic("copysign", x)


def _by_register(function: Callable[[Register], Register], x: Register) -> Register:
    """Apply a function of exactly one register to a vector whose length is any power of two."""
    lanes = x.type.lanes
    if lanes <= _LANES:
        result = function(x.shuffle(x, [k % lanes for k in range(_LANES)]))
        return result.shuffle(result, range(lanes))
    halves = (x.shuffle(x, range(start, start + lanes // 2)) for start in (0, lanes // 2))
    low, high = (_by_register(function, half) for half in halves)
    return low.shuffle(high, range(lanes))


FUNCTIONS: dict[str, Callable[[Register], Register]] = {
    "exp": functools.partial(_by_register, _exp),
    "sigmoid": lambda x: 1 / (_by_register(_exp, -x) + 1),
    "erf": functools.partial(_by_register, _erf),
}
