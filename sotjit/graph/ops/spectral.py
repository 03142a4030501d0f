"""Complex numbers, Fourier transforms, and the framing of signals.

No rule is certain of a complex tensor. Which kernels take one, and how it is promoted, differs
between ops and versions of Paddle, so an eager run confirms the sizes and gives the dtype.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from sotjit.graph import sizes
from sotjit.graph.dtypes import COMPLEX, FLOATS, NUMBERS, complex_of, real_of
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, axes_of, replaced, require, shaped
from sotjit.graph.schema import View
from sotjit.graph.sizes import Shape, Size

Norm: TypeAlias = Literal["backward", "forward", "ortho"]

_SHORT = 512
_SMOOTH = 2**16 * 3**6 * 5**4 * 7**2 * 11 * 13 * 17
_LONGEST = 2**14


@op("as_complex", (), view=View.RESHAPE, saves="", static=False)
def as_complex(env: ShapeEnv, x: Meta) -> Meta:
    require(x.shape and x.dtype in FLOATS)
    env.same(x.shape[-1], 2)
    return shaped(x, x.shape[:-1], complex_of(x.dtype))


@op("as_real", (), view=View.RESHAPE, saves="", static=False)
def as_real(env: ShapeEnv, x: Meta) -> Meta:
    require(x.dtype in COMPLEX)
    return shaped(x, (*x.shape, 2), real_of(x.dtype))


@op("real imag", (), keywords="", view=View.STRIDED, saves="", static=False)
@op("angle", (), keywords="", static=False)
def part(env: ShapeEnv, x: Meta) -> Meta:
    return x._replace(dtype=real_of(x.dtype))


@op("conj", (), keywords="", saves="", static=False)
def conj(env: ShapeEnv, x: Meta) -> Meta:
    return x


@op("complex", (), keywords="", static=False)
def from_parts(env: ShapeEnv, real: Meta, imag: Meta) -> Meta:
    require(real.dtype == imag.dtype and real.dtype in FLOATS)
    return shaped(real, env.broadcast(real.shape, imag.shape), complex_of(real.dtype))


def is_quick_length(length: Size) -> bool:
    """Whether a native transform of this length beats Paddle's: it is short, or has small factors.

    The shape rules assume the answer for a symbol, so it holds in every call of the graph.
    """
    n = sizes.hint(length)
    return bool(n <= _SHORT or (n <= _LONGEST and _SMOOTH % n == 0))


def _assume_kinds(env: ShapeEnv, shape: Shape, axes: list[int]) -> None:
    """Assume the answer of `is_quick_length` for each of the transformed axes."""
    require(axes and axes == axes_of(axes, len(shape)) and shape)
    for n in (shape[axis] for axis in axes):
        require(env.holds("gt", n, 0))
        if env.holds("gt", n, _SHORT) and env.holds("le", n, _LONGEST):
            env.holds("eq", _SMOOTH % n, 0)


@op("fft_c2c", (), saves="", static=False)
def fft_c2c(env: ShapeEnv, x: Meta, axes: list[int], norm: Norm, forward: bool) -> Meta:
    require(x.dtype in COMPLEX)
    _assume_kinds(env, x.shape, axes)
    return x


@op("fft_r2c", (), saves="", static=False)
def fft_r2c(
    env: ShapeEnv, x: Meta, axes: list[int], norm: Norm, forward: bool, onesided: bool
) -> Meta:
    require(x.dtype in FLOATS)
    _assume_kinds(env, x.shape, axes)
    n = x.shape[axes[-1]]
    shape = replaced(x.shape, axes[-1], n // 2 + 1 if onesided else n)
    return shaped(x, shape, complex_of(x.dtype))


@op("fft_c2r", (), saves="", static=False)
def fft_c2r(
    env: ShapeEnv, x: Meta, axes: list[int], norm: Norm, forward: bool, length: Size
) -> Meta:
    """Shape rule of `fft_c2r`. `length` is the result's along the last of `axes`, or 0 for even."""
    require(x.dtype in COMPLEX and axes and 0 <= axes[-1] < len(x.shape))
    bins = x.shape[axes[-1]]
    n = 2 * (bins - 1) if env.holds("eq", length, 0) else length
    env.same(n // 2 + 1, bins)
    _assume_kinds(env, shape := replaced(x.shape, axes[-1], n), axes)
    return shaped(x, shape, real_of(x.dtype))


@op("frame", NUMBERS, static=False)
def frame(env: ShapeEnv, x: Meta, length: int, hop: int, axis: Literal[0, -1]) -> Meta:
    require(x.shape and length > 0 and hop > 0 and env.holds("le", length, x.shape[axis]))
    frames = (x.shape[axis] - length) // hop + 1
    return shaped(x, (*x.shape[:-1], length, frames) if axis else (frames, length, *x.shape[1:]))


@op("overlap_add", NUMBERS, static=False)
def overlap_add(env: ShapeEnv, x: Meta, hop: int, axis: Literal[0, -1]) -> Meta:
    require(len(x.shape) >= 2 and hop > 0)
    length, frames = x.shape[-2:] if axis else x.shape[1::-1]
    require(hop <= (length := env.specialise(length)))
    whole = (frames - 1) * hop + length
    return shaped(x, (*x.shape[:-2], whole) if axis else (whole, *x.shape[2:]))
