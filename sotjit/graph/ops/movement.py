"""Views, and ops that rearrange, join or repeat elements."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from sotjit.graph.dtypes import DTYPES, NUMBERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op, op_without_rule
from sotjit.graph.ops.shape_env import ShapeEnv, axes_of, axis_of, replaced, require, shaped
from sotjit.graph.schema import Splits, View, Writes
from sotjit.graph.sizes import Number, Size, Sym, product
from sotjit.paddle_compat.ops import USE_CUDNN

moves = functools.partial(op, saves="")
reshapes = functools.partial(moves, view=View.RESHAPE, splits=Splits.RESHAPE)
# These are about a tensor's identity or memory, which the values of a static program do not have.
identity = functools.partial(moves, splits=Splits.POINTWISE, static=False)

op_without_rule(
    f"index_select_strided share_data view_dtype view_slice {USE_CUDNN}",
    view=View.MAYBE,
)


@identity("detach", STORED, view=View.ALIAS, gradient="", formula=lambda x: x)
def detach(env: ShapeEnv, x: Meta) -> Meta:
    return x


@identity("contiguous", STORED, view=View.RESHAPE, needs_strides=True, returns_argument=True)
def contiguous(env: ShapeEnv, x: Meta) -> Meta:
    return x


@moves("set_stop_gradient", STORED, writes=Writes.FLAG, static=False)
def set_stop_gradient(env: ShapeEnv, x: Meta, value: bool) -> Meta:
    env.requires_grad = not value
    return x


def _same_elements(x: np.ndarray, **rest: object) -> np.ndarray:
    return x


@reshapes("reshape", STORED, formula=_same_elements)
def reshape(env: ShapeEnv, x: Meta, shape: list[Size]) -> Meta:
    """Shape rule of `reshape`. A size of 0 copies the input's, and -1 takes what is left."""
    require(0 not in x.shape)
    result = list(shape)
    for at, size in enumerate(shape):
        if env.holds("eq", size, 0):
            result[at] = x.shape[axis_of(at, len(x.shape))]
    total = product(x.shape)
    if free := [at for at, size in enumerate(result) if env.holds("lt", size, 0)]:
        require(len(free) == 1 and env.holds("eq", result[free[0]], -1))
        rest = total // product(size for at, size in enumerate(result) if at not in free)
        # A quotient of 1, as when heads are merged for one token, tells what their width is.
        is_quotient = isinstance(rest, Sym) and rest.op == "floordiv"
        result[free[0]] = 1 if is_quotient and env.holds("eq", rest, 1) else rest
    env.same(product(result), total)
    return shaped(x, result)


@moves("view_shape", STORED, view=View.RESHAPE, needs_strides=True, fallible=True)
def view_shape(env: ShapeEnv, x: Meta, shape: list[Size]) -> Meta:
    require(x.shape and all(env.holds("ne", size, 0) for size in shape))
    return reshape(env, x, shape)


@reshapes("flatten", STORED, formula=_same_elements)
def flatten(env: ShapeEnv, x: Meta, start_axis: int, stop_axis: int) -> Meta:
    shape = x.shape or (1,)
    start, stop = axis_of(start_axis, len(shape)), axis_of(stop_axis, len(shape)) + 1
    require(start < stop)
    return shaped(x, (*shape[:start], product(shape[start:stop]), *shape[stop:]))


@reshapes("squeeze", STORED, ranked_by_sizes=True, formula=_same_elements)
def squeeze(env: ShapeEnv, x: Meta, axis: int | list[int]) -> Meta:
    axes = axes_of(axis, len(x.shape))
    return shaped(x, (n for at, n in enumerate(x.shape) if not (at in axes and env.is_one(n))))


@reshapes("unsqueeze", STORED, formula=_same_elements)
def unsqueeze(env: ShapeEnv, x: Meta, axis: int | list[int]) -> Meta:
    result = list(x.shape)
    for at in [axis] if isinstance(axis, int) else axis:
        result.insert(axis_of(at, len(result) + 1), 1)
    return shaped(x, result)


@moves("transpose", STORED, view=View.STRIDED, splits=Splits.TRANSPOSE)
def transpose(env: ShapeEnv, x: Meta, perm: list[int]) -> Meta:
    require(len(perm) == len(x.shape))
    return shaped(x, (x.shape[axis] for axis in axes_of(perm, len(perm))))


@moves("diagonal", DTYPES, keywords="", view=View.STRIDED)
def diagonal(env: ShapeEnv, x: Meta, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Meta:
    require(len(x.shape) >= 2)
    first, second = axes_of([axis1, axis2], len(x.shape))
    rows, columns = x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)
    others = (size for at, size in enumerate(x.shape) if at not in (first, second))
    return shaped(x, (*others, rows if env.holds("le", rows, columns) else columns))


@moves("split", DTYPES, view=View.MAYBE)
def split(env: ShapeEnv, x: Meta, sections: list[Size], axis: int) -> list[Meta]:
    whole = x.shape[axis_of(axis, len(x.shape))]
    free = [env.holds("eq", size, -1) for size in sections]
    parts = [whole - sum(sections) - 1 if is_free else n for n, is_free in zip(sections, free)]
    require(sum(free) <= 1 and all(env.holds("ge", size, 0) for size in parts))
    env.same(sum(parts), whole)
    return [shaped(x, replaced(x.shape, axis, size)) for size in parts]


@moves("split_with_num", DTYPES, view=View.MAYBE)
def split_evenly(env: ShapeEnv, x: Meta, num: int, axis: int) -> list[Meta]:
    require(num > 0)
    return split(env, x, [x.shape[axis_of(axis, len(x.shape))] // num] * num, axis)


@moves("unbind", NUMBERS, view=View.STRIDED, ranked_by_sizes=True)
def unbind(env: ShapeEnv, x: Meta, axis: int) -> list[Meta]:
    return [shaped(x, replaced(x.shape, axis))] * env.specialise(x.shape[axis])


@moves("unstack", NUMBERS, ranked_by_sizes=True)
def unstack(env: ShapeEnv, x: Meta, axis: int, num: int) -> list[Meta]:
    parts = unbind(env, x, axis)
    require(num == len(parts))
    return parts


@moves("concat", STORED, takes_empty=True, formula=lambda xs, axis: np.concatenate(xs, axis))
def concat(env: ShapeEnv, xs: list[Meta], axis: int) -> Meta:
    require(xs)
    env.expect_alike(*xs)
    env.expect(all(x.stop_gradient for x in xs if 0 in x.shape))
    others = env.same_shape(*(replaced(x.shape, axis, 1) for x in xs))
    return shaped(xs[0], replaced(others, axis, sum(x.shape[axis] for x in xs)))


@moves("stack", DTYPES, formula=lambda xs, axis: np.stack(xs, axis))
def stack(env: ShapeEnv, xs: list[Meta], axis: int) -> Meta:
    require(xs)
    env.expect_alike(*xs)
    result = list(env.same_shape(*(x.shape for x in xs)))
    result.insert(axis_of(axis, len(result) + 1), len(xs))
    return shaped(xs[0], result)


@moves("expand", DTYPES, formula=lambda x, shape: np.broadcast_to(x, shape))
def expand(env: ShapeEnv, x: Meta, shape: list[Size]) -> Meta:
    added = len(shape) - len(x.shape)
    require(added >= 0 and all(env.holds("gt", size, 0) for size in shape[:added]))
    own = (1,) * added + x.shape
    wanted = [old if env.holds("eq", new, -1) else new for old, new in zip(own, shape)]
    require(all(env.holds("ge", size, 0) for size in wanted))
    pairs = zip(own, wanted)
    return shaped(
        x, (new if env.broadcasts(old, new) else env.same(old, new) for old, new in pairs)
    )


@moves("expand_as", DTYPES, keywords="other=y", gradient="x")
def expand_as(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect(x.dtype != "bool" or x.stop_gradient)
    return expand(env, x, list(y.shape))


@moves("tile", DTYPES)
def tile(env: ShapeEnv, x: Meta, repeats: list[Size]) -> Meta:
    require(all(env.holds("gt", count, 0) for count in repeats))
    rank = max(len(repeats), len(x.shape))
    shape, counts = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.shape, repeats))
    return shaped(x, (size * count for size, count in zip(shape, counts)))


@op("repeat_interleave", NUMBERS)
def repeat_interleave(
    env: ShapeEnv, x: Meta, repeats: Size, axis: int, output_size: Literal[-1]
) -> Meta:
    require(env.holds("gt", repeats, 0))
    return shaped(x, replaced(x.shape, axis, x.shape[axis_of(axis, len(x.shape))] * repeats))


@op("meshgrid", NUMBERS)
def meshgrid(env: ShapeEnv, xs: list[Meta]) -> list[Meta]:
    require(xs and all(len(x.shape) <= 1 for x in xs))
    env.expect_alike(*xs)
    return [shaped(xs[0], (product(x.shape) for x in xs))] * len(xs)


@moves("flip", DTYPES)
def flip(env: ShapeEnv, x: Meta, axis: list[int]) -> Meta:
    require(x.shape)
    axes_of(axis, len(x.shape))
    return x


@moves("roll", DTYPES, keywords="dims=axis")
def roll(
    env: ShapeEnv, x: Meta, shifts: Size | list[Size], axis: int | list[int] | None = None
) -> Meta:
    axes = [] if axis is None else [axis] if isinstance(axis, int) else axis
    require(x.shape and max(len(axes), 1) == (len(shifts) if isinstance(shifts, list) else 1))
    for each in axes:
        axis_of(each, len(x.shape))
    return x


@moves("tril triu", DTYPES, keywords="")
def triangle(env: ShapeEnv, x: Meta, diagonal: Size = 0) -> Meta:
    require(len(x.shape) >= 2)
    return x


@moves("pad", NUMBERS, gradient="x")
def pad(env: ShapeEnv, x: Meta, paddings: list[Size], value: Meta | Number) -> Meta:
    require(x.shape and len(paddings) == 2 * len(x.shape))
    require(all(env.holds("ge", size, 0) for size in paddings))
    env.expect(not isinstance(value, Meta))
    return shaped(x, (size + sum(paddings[2 * at : 2 * at + 2]) for at, size in enumerate(x.shape)))


@moves("pad3d", NUMBERS)
def pad3d(
    env: ShapeEnv,
    x: Meta,
    paddings: list[Size],
    mode: Literal["constant", "reflect", "replicate", "circular"],
    value: Number,
    data_format: Literal["NCDHW", "NDHWC"],
) -> Meta:
    require(len(paddings) == 6 and len(x.shape) == 5)
    ends = [*paddings[4:], *paddings[2:4], *paddings[:2]]
    ends = [0, 0, 0, 0, *ends] if data_format == "NCDHW" else [0, 0, *ends, 0, 0]
    if mode == "reflect":
        require(all(env.holds("lt", size, x.shape[at // 2]) for at, size in enumerate(ends)))
    if mode == "circular":
        require(all(env.holds("le", size, x.shape[at // 2]) for at, size in enumerate(ends)))
    return pad(env, x, ends, value)
