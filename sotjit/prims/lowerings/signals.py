"""Lowerings of Fourier transforms, and of cutting a signal into frames and joining them again."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.graph.dtypes import NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.spectral import Norm, is_quick_length
from sotjit.graph.sizes import Size, hint
from sotjit.prims import build as p
from sotjit.prims import fourier
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Box, Transform
from sotjit.prims.build import Expr
from sotjit.prims.complex_parts import Complex
from sotjit.prims.lowerings.registry import lowers, lowers_complex

# The kernel has a signal in each lane of a vector, so it is slow for a few long ones.
_FEW_SIGNALS, _LONG = 4, 2048
_MOST_HOPS = 16  # A frame of more hops than this is indexed, as each hop would be one loop.


def _transform(x: Expr, axis: int, length: Size, norm: Norm, forward: bool) -> Transform:
    """The attributes of a transform of the planes `x`, unless Paddle's own would be quicker."""
    signals = hint(math.prod(p.resized(x.shape, axis + 1)[1:]))
    p.require(is_quick_length(length) and (signals >= _FEW_SIGNALS or hint(length) <= _LONG))
    power = 0.5 if norm == "ortho" else float((norm == "forward") == forward)
    return Transform(axis + 1, length, -1 if forward else 1, power)


def _along(planes: Expr, axes: Sequence[int], norm: Norm, forward: bool) -> Expr:
    for axis in axes:
        length = planes.shape[axis + 1]
        planes = fourier.dft(planes, _transform(planes, axis, length, norm, forward), 2, length)
    return planes


def _complex(planes: Expr) -> Complex:
    return Complex(*(p.reshape(p.narrow(planes, 0, k, 1), planes.shape[1:]) for k in (0, 1)))


@lowers_complex("fft_c2c")
def fft_c2c(x: Complex, axes: list[int], norm: Norm, forward: bool) -> Complex:
    return _complex(_along(p.stack([x.real, x.imag], 0), axes[::-1], norm, forward))


@lowers_complex("fft_r2c")
def fft_r2c(x: Expr, axes: list[int], norm: Norm, forward: bool, out: Meta) -> Complex:
    *others, last = axes
    planes = p.reshape(x, (1, *x.shape))
    first = _transform(planes, last, x.shape[last], norm, forward)
    planes = fourier.dft(planes, first, 2, out.shape[last])
    return _complex(_along(planes, others[::-1], norm, forward))


@lowers_complex("fft_c2r")
def fft_c2r(x: Complex, axes: list[int], norm: Norm, forward: bool, out: Meta) -> Expr:
    *others, last = axes
    planes = _along(p.stack([x.real, x.imag], 0), others, norm, forward)
    final = _transform(planes, last, out.shape[last], norm, forward)._replace(mirrored=True)
    return fourier.dft(planes, final, 1, out.shape[last])


def _positions(frames: Size, length: int, hop: int) -> Expr:
    """The place in the signal of each element of each frame, in one axis."""
    shape = frames, length
    return p.reshape(p.iota(shape, 0) * hop + p.iota(shape, 1), (frames * length,))


def _frames(x: Expr, frames: Size, length: int, hop: int) -> Expr:
    """Cut the last axis into frames. The k-th hop of every frame is one view, so it joins those."""
    batch, parts = x.shape[:-1], []
    if hop <= length <= _MOST_HOPS * hop:
        for start in range(0, length, hop):
            width = min(hop, length - start)
            hops = p.reshape(
                p.narrow(x, -1, start + width - hop, frames * hop), (*batch, frames, hop)
            )
            parts.append(p.narrow(hops, -1, hop - width, width))
        return p.concat(parts, -1)
    index = p.broadcast(_positions(frames, length, hop), (*batch, frames * length))
    return p.reshape(p.gather(x, index, -1), (*batch, frames, length))


@lowers("frame", NUMBERS)
def frame(x: Expr, length: int, hop: int, axis: int, out: Meta) -> Expr:
    result = _frames(p.move_axis(x, axis, -1), out.shape[axis], length, hop)
    return p.transposed(result) if axis else p.permute(result, [-2, -1, *range(x.rank - 1)])


@lowers("tensor_unfold", NUMBERS)
def windows(x: Expr, axis: int, size: Size, step: int, out: Meta) -> Expr:
    """Lower `Tensor.unfold`, unless the windows overlap.

    Those are a cheap view in eager, however many there are, and its gradient does not add them up.
    """
    axis %= x.rank
    if not isinstance(size, int) or size > step:
        raise p.NotLowerable
    return p.move_axis(_frames(p.move_axis(x, axis, -1), out.shape[axis], size, step), -2, axis)


@lowers("overlap_add", NUMBERS)
def overlap_add(x: Expr, hop: int, axis: int, out: Meta) -> Expr:
    """Lower `overlap_add`. In a matrix with a row for each hop, frames are added hop by hop."""
    x = p.transposed(x) if axis else p.permute(x, [*range(2, x.rank), 0, 1])
    *batch, frames, length = x.shape
    if not isinstance(length, int):
        raise p.NotLowerable
    if (hops := math.ceil(length / hop)) <= _MOST_HOPS:
        shape = (*batch, frames + hops - 1, hop)
        parts = [(p.const(0, x.dtype, shape), Box.along(x.rank))]
        for k in range(hops):
            piece = p.narrow(x, -1, k * hop, min(hop, length - k * hop))
            parts.append((piece, Box.along(x.rank, x.rank - 2, k)))
        signal = p.reshape(p.assemble(shape, parts, "add"), (*batch, shape[-2] * hop))
        signal = p.narrow(signal, -1, 0, out.shape[axis])
    else:
        p.require(x.dtype in prims.SCATTER.dtypes)
        flat = p.reshape(x, (*batch, frames * length))
        args = flat, p.broadcast(_positions(frames, length, hop), flat.shape)
        signal = Expr(prims.SCATTER, args, (*batch, out.shape[axis]), x.dtype, Axis(len(batch)))
    return p.move_axis(signal, -1, axis)
