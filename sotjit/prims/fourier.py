"""The discrete Fourier transform along one axis as primitives, for a kernel or as a matrix product.

A transform takes and gives *planes*: a value whose first axis has the real part, and then any
imaginary part. With one plane in, the input is real. With one plane out, only the result's real
part is kept. An input that is shorter than the transform is padded with zeros, and a shorter result
has the first elements. So the gradient of a transform is one too, with the two sides exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sotjit.graph.sizes import Size, hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Transform
from sotjit.prims.build import Expr
from sotjit.prims.slicing import Span, sliced


def dft(x: Expr, transform: Transform, planes: int, count: Size) -> Expr:
    """The first `count` elements of the transform of `x`, in so many planes."""
    shape = p.resized((planes, *x.shape[1:]), transform.axis, count)
    return Expr(prims.DFT, (x, _roots(transform.length, x.dtype)), shape, x.dtype, transform)


def gradient(g: Expr, out: Expr, x: Expr, roots: Expr) -> list[Expr | None]:
    transform = out.attrs_as(Transform)
    adjoint = transform._replace(sign=-transform.sign)
    return [Expr(prims.DFT, (g, roots), x.shape, x.dtype, adjoint), None]


def _roots(length: Size, dtype: str) -> Expr:
    """The cosine and the sine of `2 * pi * k / length`, a row for each k. Their zeros are exact."""
    if isinstance(length, int):
        quarters = 4 * np.arange(length)[:, None] + np.array([length, 0])
        sines = np.sin(quarters * (math.pi / 2 / length))
        return p.array(np.where(quarters % (2 * length) == 0, 0, sines).astype(dtype))
    shape = length, 2
    n = p.size(length, "float64", shape)
    turns = p.cast(p.iota(shape, 0), "float64") / n
    halves = 2 * turns + 0.5 * p.cast(p.iota(shape, 1).equals(0), "float64")
    is_whole = halves.equals(p.pointwise(prims.FLOOR, halves))
    return p.cast(p.where(is_whole, 0, p.pointwise(prims.SIN, halves * math.pi)), dtype)


def as_product(
    x: Expr, transform: Transform, planes: int, given: Sequence[Span], wanted: Sequence[Span]
) -> Expr:
    """The `wanted` spans of a transform, end to end, from an `x` with only the `given` spans."""
    axis, depth = transform.axis, x.shape[transform.axis] * x.shape[0]
    others = [k for k in range(1, x.rank) if k != axis]
    batch, count = [x.shape[k] for k in others], sum(span.length for span in wanted)
    # After another product, the planes mostly lie just inside the positions, and need no copy.
    is_interleaved = p.viewed(x).prim is prims.MATMUL
    if is_interleaved:
        rows = p.permute(x, [*others, axis, 0])
    else:
        rest = [Span(0, n) for n in x.shape[1:]]
        each = (sliced(x, [Span(k, 1), *rest]) for k in range(hint(x.shape[0])))
        rows = p.concat([p.permute(plane, [*others, 0, axis]) for plane in each], -2)
    build = _constant_matrix if _is_fixed(transform, [*given, *wanted]) else _computed_matrix
    matrix = build(transform, given, x.shape[0], wanted, planes, x.dtype)
    matrix = matrix if is_interleaved else p.permute(matrix, (1, 0, 2, 3))
    rows = p.reshape(rows, (*(batch or [1]), depth))
    product = p.matmul(rows, p.reshape(matrix, (depth, planes * count)))
    return p.move_axis(p.move_axis(p.reshape(product, (*batch, planes, count)), -2, 0), -1, axis)


def _is_fixed(transform: Transform, spans: Sequence[Span]) -> bool:
    return all(isinstance(n, int) for span in spans for n in (*span, transform.length))


def _constant_matrix(
    transform: Transform,
    given: Sequence[Span],
    sources: Size,
    wanted: Sequence[Span],
    targets: int,
    dtype: str,
) -> Expr:
    """A transform's matrix. Its axes are position and plane in, and plane and position out."""
    _, length, sign, power, mirrored = transform
    n, sources = hint(length), hint(sources)
    j, k = (np.r_[tuple(slice(a, a + count) for a, count in each)] for each in (given, wanted))
    j, k = j[:, None, None, None], k[None, None, None, :]
    # Each block of [[cos, sin], [-sin, cos]] is the sine, some quarter turns further on.
    turned = (1 + np.arange(sources)[:, None] - np.arange(targets))[None, :, :, None]
    quarters = (4 * sign * j * k + turned * n) % (4 * n)
    matrix = np.where(quarters % (2 * n) == 0, 0, np.sin(quarters * (math.pi / 2 / n)))
    if mirrored:
        bins = j if sources == 2 else k
        matrix = matrix * np.where((bins > 0) & (2 * bins < n), 2, 1)
    return p.array((matrix / n**power).astype(dtype))


def _computed_matrix(
    transform: Transform,
    given: Sequence[Span],
    sources: Size,
    wanted: Sequence[Span],
    targets: int,
    dtype: str,
) -> Expr:
    """`_constant_matrix` for symbolic sizes, whose elements each call looks up among the roots."""
    _, length, sign, power, mirrored = transform
    j, k = (
        p.cast(p.concat([p.iota((n,), 0) + a for a, n in each], 0), "float64")
        for each in (given, wanted)
    )
    j, k = p.reshape(j, (*j.shape, 1, 1, 1)), p.reshape(k, (1, 1, 1, *k.shape))
    n = p.size(length, "float64")
    at = p.cast(j * k - p.pointwise(prims.FLOOR, j * k / n) * n, "int64")
    roots = p.reshape(p.transposed(_roots(length, "float64")), (1, 2, 1, length))
    cosine, sine = (p.gather(p.narrow(roots, 1, part, 1), at, 3) for part in (0, 1))
    blocks = (1, sources, targets, 1)
    turned = p.cast(p.iota(blocks, 2) - p.iota(blocks, 1), "float64")
    matrix = p.where(turned.equals(0), cosine, sine * (turned * sign))
    if mirrored:
        bins = j if sources == 2 else k
        matrix = p.where((bins > 0) & (2 * bins < n), 2 * matrix, matrix)
    return p.cast(matrix / (p.sqrt(n) if power == 0.5 else n) if power else matrix, dtype)
