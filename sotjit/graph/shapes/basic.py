"""Shapes of elementwise ops, reductions, products, creation and rearrangement."""

from __future__ import annotations

from typing import Any

import numpy as np

from sotjit.graph import signatures
from sotjit.graph.ir import Var
from sotjit.graph.shapes.table import (
    Shape,
    Sizes,
    axes_of,
    broadcast,
    replaced,
    same,
    shape_of,
    shape_rule,
)
from sotjit.graph.sizes import Sym, hint, product


@shape_rule(*signatures.UNARY, *"cast clip elu flip full_like gelu hardsigmoid hardtanh".split())
@shape_rule(
    *"leaky_relu log_softmax mish pow roll scale set_stop_gradient softmax softplus".split()
)
@shape_rule(*"celu cumprod dropout hardshrink round selu softshrink tril triu".split())
def like_input(env: Sizes, x: Var, **rest: Any) -> Any:
    return None if rest.get("axis", 0) is None else x.meta.shape


@shape_rule(*signatures.BINARY, "where", "masked_fill", "expand_as", "lerp")
def elementwise(env: Sizes, **operands: Any) -> Shape:
    return broadcast(env, *map(shape_of, operands.values()))


@shape_rule("einsum")
def einsum(env: Sizes, xs: list[Var], equation: str) -> Shape | None:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        return None
    found: dict[str, Shape] = {}
    for letters, x in zip(operands.split(","), xs):
        for letter, size in zip(letters, x.meta.shape):
            found[letter] = broadcast(env, found.get(letter, ()), (size,))
    return tuple(found[letter][0] for letter in result)


@shape_rule("meshgrid")
def meshgrid(env: Sizes, xs: list[Var]) -> list[Shape]:
    return [tuple(product(x.meta.shape) for x in xs)] * len(xs)


@shape_rule("repeat_interleave")
def repeat_interleave(env: Sizes, x: Var, repeats: Any, axis: int, output_size: int) -> Any:
    return None if output_size > 0 else replaced(x.meta.shape, axis, x.meta.shape[axis] * repeats)


@shape_rule("add_n")
def add_n(env: Sizes, xs: list[Var]) -> Shape:
    return broadcast(env, *map(shape_of, xs))


@shape_rule("swiglu")
def swiglu(env: Sizes, x: Var, y: Var | None) -> Shape:
    if y is not None:
        return broadcast(env, x.meta.shape, y.meta.shape)
    return replaced(x.meta.shape, -1, env.specialise(x.meta.shape[-1]) // 2)


@shape_rule(*signatures.REDUCTIONS, "sum", "prod", "logsumexp", "argmax", "argmin", "p_norm")
def reduction(env: Sizes, x: Var, axis: Any, keepdim: bool, **rest: Any) -> Shape:
    whole = rest.get("flatten") or rest.get("reduce_all") or rest.get("as_vector")
    reduced = axes_of(None if whole else axis, len(x.meta.shape))
    kept = ((1 if at in reduced else size, at) for at, size in enumerate(x.meta.shape))
    return tuple(size for size, at in kept if keepdim or at not in reduced)


@shape_rule("mean_all", "numel")
def mean_all(env: Sizes, x: Var) -> Shape:
    return ()


@shape_rule("cumsum")
def cumsum(env: Sizes, x: Var, flatten: bool, **rest: Any) -> Shape:
    return (product(x.meta.shape),) if flatten else x.meta.shape


@shape_rule("matmul", "bmm")
def matmul(
    env: Sizes, x: Var, y: Var, transpose_x: bool = False, transpose_y: bool = False
) -> Shape:
    left, right = x.meta.shape, y.meta.shape
    rows, inner = left[-2:][:: -1 if transpose_x else 1] if len(left) > 1 else (None, left[0])
    depth, columns = right[-2:][:: -1 if transpose_y else 1] if len(right) > 1 else (right[0], None)
    same(env, inner, depth)
    return (*broadcast(env, left[:-2], right[:-2]), *(n for n in (rows, columns) if n is not None))


@shape_rule("linear")
def linear(env: Sizes, x: Var, weight: Var, bias: Var | None) -> Shape:
    return broadcast(env, matmul(env, x, weight), shape_of(bias))


@shape_rule("full", "uniform", "gaussian", "randint", "zeros", "ones", "empty")
def creation(env: Sizes, shape: list[Any], **rest: Any) -> Shape:
    return tuple(shape)


@shape_rule("to_tensor")
def to_tensor(env: Sizes, data: Any, **rest: Any) -> Shape:
    return np.array(data, dtype=object).shape


@shape_rule("shape64")
def shape64(env: Sizes, x: Var) -> Shape:
    return (len(x.meta.shape),)


@shape_rule("arange")
def arange(env: Sizes, start: Var, end: Var, step: Var, **rest: Any) -> Shape | None:
    bounds = [env.contents(var) for var in (start, end, step)]
    if any(bound is None or hint(bound.flat[0]) % 1 for bound in bounds):
        return None
    first, last, stride = (n if isinstance(n := bound.flat[0], Sym) else int(n) for bound in bounds)
    stride = int(env.specialise(stride))
    if stride <= 0 or type(hint(last - first)) is not int or not env.holds("lt", last, 2**24):
        return None
    return ((last - first + stride - 1) // stride,)


@shape_rule("reshape", "view_shape")
def reshape(env: Sizes, x: Var, shape: list[Any]) -> Shape | None:
    if 0 in x.meta.shape:
        return None
    result = [x.meta.shape[at] if env.holds("eq", n, 0) else n for at, n in enumerate(shape)]
    total = product(x.meta.shape)
    if free := [at for at, size in enumerate(result) if env.holds("lt", size, 0)]:
        env.specialise(result[free[0]])
        result[free[0]] = total // product(size for at, size in enumerate(result) if at not in free)
    same(env, product(result), total)
    return tuple(result)


@shape_rule("flatten")
def flatten(env: Sizes, x: Var, start_axis: int, stop_axis: int) -> Shape:
    shape = x.meta.shape or (1,)
    start, stop = start_axis % len(shape), stop_axis % len(shape) + 1
    return (*shape[:start], product(shape[start:stop]), *shape[stop:])


@shape_rule("transpose")
def transpose(env: Sizes, x: Var, perm: list[int]) -> Shape:
    return tuple(x.meta.shape[axis] for axis in perm)


@shape_rule("squeeze")
def squeeze(env: Sizes, x: Var, axis: Any) -> Shape:
    axes = axes_of(axis, len(x.meta.shape))
    return tuple(size for at, size in enumerate(x.meta.shape) if at not in axes or size != 1)


@shape_rule("unsqueeze")
def unsqueeze(env: Sizes, x: Var, axis: Any) -> Shape:
    result = list(x.meta.shape)
    for at in np.ravel(axis).tolist():
        result.insert(at % (len(result) + 1), 1)
    return tuple(result)


@shape_rule("expand")
def expand(env: Sizes, x: Var, shape: list[Any]) -> Shape:
    own = (1,) * (len(shape) - len(x.meta.shape)) + x.meta.shape
    wanted = tuple(old if env.holds("eq", new, -1) else new for old, new in zip(own, shape))
    return tuple(new if old == 1 else same(env, old, new) for old, new in zip(own, wanted))


@shape_rule("tile")
def tile(env: Sizes, x: Var, repeats: list[Any]) -> Shape:
    rank = max(len(repeats), len(x.meta.shape))
    shape, counts = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.meta.shape, repeats))
    return tuple(size * count for size, count in zip(shape, counts))


@shape_rule("concat")
def concat(env: Sizes, xs: list[Var], axis: int) -> Shape | None:
    if len({len(x.meta.shape) for x in xs}) > 1:
        return None
    columns = list(zip(*(x.meta.shape for x in xs)))
    along = axis % len(columns)
    return tuple(
        sum(sizes) if at == along else [same(env, size, sizes[0]) for size in sizes][-1]
        for at, sizes in enumerate(columns)
    )


@shape_rule("stack")
def stack(env: Sizes, xs: list[Var], axis: int) -> Shape:
    result = list(broadcast(env, *map(shape_of, xs)))
    result.insert(axis % (len(result) + 1), len(xs))
    return tuple(result)


@shape_rule("split")
def split(env: Sizes, x: Var, sections: list[Any], axis: int) -> list[Shape]:
    rest = x.meta.shape[axis] - sum(sections) - 1
    parts = [rest if env.holds("eq", size, -1) else size for size in sections]
    same(env, sum(parts), x.meta.shape[axis])
    return [replaced(x.meta.shape, axis, size) for size in parts]


@shape_rule("split_with_num")
def split_evenly(env: Sizes, x: Var, num: int, axis: int) -> list[Shape]:
    return split(env, x, [x.meta.shape[axis] // num] * num, axis)


@shape_rule("unbind", "unstack")
def unbind(env: Sizes, x: Var, axis: int, **rest: Any) -> list[Shape]:
    return [replaced(x.meta.shape, axis)] * env.specialise(x.meta.shape[axis])
