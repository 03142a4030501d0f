"""Lowerings of matrix products, convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.products import subscripts
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import lanewise
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv, Pool, PoolKind, WindowShape
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.lowerings.resampling import adaptive_average


@lowers("matmul", FLOATS)
def matmul(x: Expr, y: Expr, transpose_x: bool, transpose_y: bool) -> Expr:
    p.require(x.dtype == y.dtype)
    a = p.reshape(x, (1, *x.shape)) if x.rank == 1 else p.transposed(x) if transpose_x else x
    b = p.reshape(y, (*y.shape, 1)) if y.rank == 1 else p.transposed(y) if transpose_y else y
    if b.rank > 2:
        batch = p.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (p.broadcast(each, batch + each.shape[-2:]) for each in (a, b))
    return p.matmul(a, b)


@lowers("bmm", FLOATS)
def bmm(x: Expr, y: Expr) -> Expr:
    return matmul(x, y, False, False)


@lowers("linear", FLOATS)
def linear(x: Expr, weight: Expr, bias: Expr | None, out: Meta) -> Expr:
    product = p.reshape(matmul(x, weight, False, False), out.shape)
    return product + bias if bias else product


@lowers("linear_v2", FLOATS)
def linear_v2(x: Expr, weight: Expr, bias: Expr, transpose_y: bool, out: Meta) -> Expr:
    return linear(x, p.transposed(weight) if transpose_y else weight, bias, out)


def _padding_before(
    paddings: Sequence[Size],
    algorithm: str,
    big: ExprShape,
    small: ExprShape,
    kernel: ExprShape,
    strides: Sequence[Size],
) -> tuple[Size, ...]:
    if algorithm == "SAME":
        reach = zip(big, small, kernel, strides)
        return tuple(sizes.apply("max", (m - 1) * s + k - n, 0) // 2 for n, m, k, s in reach)
    if algorithm == "VALID":
        return (0,) * len(big)
    return tuple(paddings if len(paddings) == len(big) else paddings[::2])


def channels_first(x: Expr, shape: ExprShape, data_format: str) -> tuple[Expr, ExprShape]:
    if data_format.startswith("NC"):
        return x, shape
    return p.move_axis(x, -1, 1), (shape[0], shape[-1], *shape[1:-1])


def in_format(x: Expr, data_format: str) -> Expr:
    return x if data_format.startswith("NC") else p.move_axis(x, 1, -1)


@lowers("conv2d conv3d depthwise_conv2d", FLOATS)
@lowers("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", FLOATS)
def conv(
    x: Expr,
    weight: Expr,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: str,
    dilations: Sequence[int],
    groups: int,
    data_format: str,
    name: str,
    out: Meta,
) -> Expr:
    transpose = name.endswith("transpose")
    p.require(x.dtype == weight.dtype and not (transpose and padding_algorithm == "SAME"))
    x, shape = channels_first(x, out.shape, data_format)
    before = _padding_before(
        paddings, padding_algorithm, x.shape[2:], shape[2:], weight.shape[2:], strides
    )
    dilations = [1] * len(before) if padding_algorithm == "SAME" else dilations
    attrs = Conv(WindowShape(tuple(strides), before, tuple(dilations)), groups)
    prim = prims.CONV_INPUT_GRAD if transpose else prims.CONV
    result = Expr(prim, (x, weight), shape, x.dtype, attrs)
    return in_format(result, data_format)


def pool_window(
    image: ExprShape,
    result: ExprShape,
    kernel: Sequence[Size],
    strides: Sequence[Size],
    paddings: Sequence[int],
    algorithm: str,
    ceil_mode: bool,
) -> WindowShape:
    """How a pooling's window slides. Both shapes have their channels first."""
    before = _padding_before(paddings, algorithm, image[2:], result[2:], tuple(kernel), strides)
    # Paddle has odd results for a window that lies wholly in the padding.
    ends = (paddings[::2], paddings[1::2]) if len(paddings) > len(kernel) else (paddings, paddings)
    for stride, taps, first, last in zip(strides, kernel, *ends):
        p.require(not (first or last) or max(first, last) < sizes.bounds(taps)[0])
        p.require(not ceil_mode or sizes.bounds(taps - stride)[0] >= last)
    return WindowShape(tuple(strides), before, (1,) * len(kernel))


@lowers("pool2d pool3d", FLOATS)
def pool(
    x: Expr,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
    out: Meta,
) -> Expr:
    x, shape = channels_first(x, out.shape, data_format)
    big, small = x.shape[2:], shape[2:]
    if global_pooling or adaptive:
        if pooling_type == "avg" and set(small) == {1}:
            return in_format(p.mean(x, range(2, x.rank)), data_format)
        p.require(global_pooling or pooling_type == "avg")  # Eager's maximum does not adapt.
        if any(n % m != 0 for n, m in zip(big, small)):
            return in_format(adaptive_average(x, shape), data_format)
        kernel_size = strides = [n // m for n, m in zip(big, small)]
        padding_algorithm, exclusive, paddings = "VALID", True, ()
    kernel = tuple(kernel_size)
    window = pool_window(x.shape, shape, kernel, strides, paddings, padding_algorithm, ceil_mode)
    kind: PoolKind = "max" if pooling_type == "max" else "avg" if exclusive else "sum"
    result = Expr(prims.POOL, (x,), shape, x.dtype, Pool(kind, kernel, window))
    if kind == "sum":
        result /= math.prod(
            _reach(result, 2 + k, *a)
            for k, a in enumerate(zip(big, window.padding, kernel, strides))
        )
    return in_format(result, data_format)


def _reach(result: Expr, axis: int, side: Size, before: Size, taps: Size, stride: Size) -> Expr:
    """The extent of each pooling window along an axis, for an average that counts padding.

    Paddle assumes that the padding after the image equals that before it.
    """
    room, count = side + 2 * before, result.shape[axis]
    if sizes.bounds(room - (count - 1) * stride - taps)[0] >= 0:
        return p.const(taps, result.dtype)
    starts = p.iota(p.resized((1,) * result.rank, axis, count), axis) * stride
    return p.cast(p.minimum(-starts + room, taps), result.dtype)


def _summed_to(x: Expr, letters: str, needed: str) -> tuple[Expr, str]:
    """Sum an `einsum` operand over the axes whose letters are not `needed`, and drop size-1 axes.

    Returns the new operand and its letters.
    """
    x = p.reduce(prims.SUM, x, [axis for axis, a in enumerate(letters) if a not in needed])
    kept = {a: n for a, n in zip(letters, x.shape) if n != 1}
    return p.reshape(x, list(kept.values())), "".join(kept)


@lowers("einsum", FLOATS)
def einsum(xs: list[Expr], equation: str) -> Expr:
    """Lower `einsum`: sum each operand over its own axes, then take a batched matrix product."""
    terms, result = subscripts(equation, [x.rank for x in xs])
    p.require(all(len(set(each)) == len(each) for each in terms) and xs[0].dtype == xs[-1].dtype)
    if len(xs) == 1:
        x, made = _summed_to(xs[0], terms[0], result)
    else:
        long = ["".join(a for a, n in zip(t, x.shape) if n != 1) for t, x in zip(terms, xs)]
        left, right = (_summed_to(xs[k], terms[k], result + long[1 - k]) for k in (0, 1))
        x, made = _contracted(*left, *right, result)
    return p.permute(x, [made.index(letter) for letter in result if letter in made])


def _contracted(x: Expr, left: str, y: Expr, right: str, result: str) -> tuple[Expr, str]:
    lengths = dict(zip(left + right, x.shape + y.shape))
    batch = [letter for letter in result if letter in left and letter in right]
    inner = [letter for letter in left if letter not in result]
    rows, columns = ([a for a in result if a in own and a not in batch] for own in (left, right))

    def grouped(x: Expr, letters: str, *groups: list[str]) -> Expr:
        x = p.permute(x, [letters.index(a) for group in groups for a in group])
        return p.reshape(x, [math.prod(lengths[a] for a in group) for group in groups])

    is_last = left.endswith("".join(batch)) and right.endswith("".join(batch))
    count = sizes.hint(math.prod(lengths[a] for a in batch))
    if is_last and count >= lanewise.LEAST_BATCH and rows and inner and columns:
        # The copies make strided operands dense once, for the gradients too.
        a, b = grouped(x, left, rows, inner, batch), grouped(y, right, inner, columns, batch)
        made = "".join(rows + columns + batch)
        return p.reshape(lanewise.matmul(p.copy(a), p.copy(b)), [lengths[k] for k in made]), made

    def matrices(x: Expr, letters: str, *groups: list[str]) -> Expr:
        x = p.permute(x, [letters.index(a) for a in batch + groups[0] + groups[1]])
        sides = (math.prod(lengths[a] for a in group) for group in groups)
        return p.reshape(x, (*x.shape[: len(batch)], *sides))

    a, b = matrices(x, left, rows, inner), matrices(y, right, inner, columns)
    made = "".join(batch + rows + columns)
    return p.reshape(matmul(a, b, False, False), [lengths[letter] for letter in made]), made
