"""The IR verifier: checks each primitive's arguments, attributes, dtypes and shapes.

Symbolic sizes are compared by their hints.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeAlias

from sotjit import config
from sotjit.graph.dtypes import NARROW
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Size, hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import (
    Axes,
    Axis,
    Box,
    CachedAttention,
    Cell,
    Composite,
    Contents,
    Conv,
    IndexUpdate,
    Packed,
    PackedCell,
    Parts,
    Permutation,
    Ramp,
    Regrouping,
    ResultNumber,
    Transform,
)
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind, Primitive
from sotjit.prims.traversal import data_arguments, reachable

Sizes: TypeAlias = tuple[int, ...]


class Malformed(AssertionError):
    """A lowering or a pass has made something that the table of primitives does not allow."""


def verify(computation: Computation, after: str) -> None:
    """Raise `Malformed` if the computation is invalid. `after` names the pass that made it."""
    _require_none(_faults(computation), after)


def verify_values(results: Iterable[Expr], inputs: Container[Expr], after: str) -> None:
    _require_none(_faults_in(results, inputs), after)


def is_enabled() -> bool:
    """Whether the user has asked for the compiler to check its own work."""
    return config.switch("SOTJIT_SELF_CHECK")


def _require_none(faults: Iterator[str], after: str) -> None:
    if fault := next(faults, None):
        raise Malformed(f"after {after}: {fault}")


def _faults(computation: Computation) -> Iterator[str]:
    inputs = {*computation.inputs.values(), *computation.derived}
    yield from _faults_in(computation.derived.values(), computation.weights)
    yield from _faults_in(computation.forward, inputs)
    forward = inputs.union(reachable(computation.forward))
    for var, value in computation.values.items():
        yield from _mismatch(value, var)
    for boundary, (seed, gradients, _) in computation.gradients.items():
        yield from _faults_in(gradients.values(), forward | {seed})
        for var, value in [(boundary, seed), *gradients.items()]:
            yield from _mismatch(value, var)


def _mismatch(value: Expr, var: Var) -> Iterator[str]:
    shape, dtype = p.as_stored(var.meta.shape, var.meta.dtype)
    if (value.dtype, _sizes(value.shape)) != (dtype, _sizes(shape)):
        yield f"{value} does not fit {var}: {var.meta}"


def _faults_in(results: Iterable[Expr], known: Container[Expr]) -> Iterator[str]:
    for value in reachable(results, known):
        if value not in known and (fault := _fault(value)):
            yield f"{value} of {list(value.args)} {fault}"


def _fault(value: Expr) -> str | None:
    prim, args = value.prim, value.args
    most = math.inf if prim.optional is None else prim.arity + prim.optional
    if prim is prims.INPUT:
        return "is not an input of its program"
    if not prim.arity <= len(args) <= most:
        return "has the wrong number of arguments"
    if not isinstance(value.attrs, prim.attrs or type(None)):
        return f"has the wrong attributes: {value.attrs!r}"
    if any(arg.serial >= value.serial for arg in args):
        return "is older than an argument"
    if prim.kind is Kind.EXTERN:  # Its types are whatever its op's are.
        return None
    if not _dtypes_fit(value):
        return "has the wrong dtypes"
    rule = prim.shapes_fit or SHAPES.get(prim) or SHAPES[prim.kind]
    if not rule(value, _sizes(value.shape), *(_sizes(arg.shape) for arg in args)):
        return "has the wrong shape"
    return None


def _dtypes_fit(value: Expr) -> bool:
    prim = value.prim
    if prim is prims.CAST:
        return value.dtype in prim.dtypes and value.args[0].dtype in prim.dtypes
    if prim is prims.MATMUL and value.args[1].dtype in NARROW:
        return value.dtype == value.args[0].dtype == "float32"
    result_dtype = "bool" if prim.compares else prim.result_dtype
    if result_dtype not in (None, value.dtype):
        return False
    dtype = (value.args[0] if result_dtype else value).dtype
    return dtype in prim.dtypes and all(
        arg.dtype == prim.fixed_dtypes.get(at, dtype)
        for at, arg in enumerate(data_arguments(value))
    )


def _sizes(shape: Iterable[Size]) -> Sizes:
    return tuple(map(hint, shape))


def _inside(part: Sizes, box: Box, whole: Sizes) -> bool:
    axes = zip(part, _sizes(box.starts), box.steps, whole)
    return len(part) == len(box.starts) == len(box.steps) == len(whole) and all(
        n == 0 or (0 <= start < length and 0 <= start + (n - 1) * step < length)
        for n, start, step, length in axes
    )


def _regrouped(value: Expr, out: Sizes, x: Sizes) -> bool:
    groups = value.attrs_as(Regrouping).groups
    return math.prod(out) == math.prod(x) and all(
        math.prod(x[axis] for axis in old) == math.prod(out[axis] for axis in new)
        and (len(old) == 1 or value.prim is prims.MERGE)
        for old, new in groups
    )


def _permuted(value: Expr, out: Sizes, x: Sizes) -> bool:
    order = value.attrs_as(Permutation).order
    return sorted(order) == list(range(len(x))) and out == tuple(x[axis] for axis in order)


def _reduced(value: Expr, out: Sizes, x: Sizes) -> bool:
    return out == tuple(1 if k in value.attrs_as(Axes).axes else n for k, n in enumerate(x))


def _indexed(value: Expr, table: Sizes, elements: Sizes, index: Sizes) -> bool:
    axis = (
        value.attrs_as(IndexUpdate) if value.prim is prims.INDEX_UPDATE else value.attrs_as(Axis)
    ).axis
    return elements == index and p.resized(table, axis) == p.resized(index, axis)


def _assembled(value: Expr, out: Sizes, *parts: Sizes) -> bool:
    boxes, overlap = value.attrs_as(Parts)
    if len(boxes) != len(parts) or not all(_inside(*pair, out) for pair in zip(parts, boxes)):
        return False
    return (
        sum(map(math.prod, parts)) == math.prod(out) if overlap == "disjoint" else parts[0] == out
    )


def _multiplied(value: Expr, out: Sizes, a: Sizes, b: Sizes) -> bool:
    return min(len(a), len(b)) >= 2 and (
        a[-1] == b[-2] and b[:-2] in ((), a[:-2]) and out == (*a[:-1], b[-1])
    )


def _holds(value: Expr, words: Sizes, matrix: Sizes, *_: Sizes) -> bool:
    format, *shape = value.attrs_as(Packed)
    return (*shape,) == matrix and words == (format.words(*shape),)


def _attended(value: Expr, out: Sizes, q: Sizes, k: Sizes, v: Sizes, *mask: Sizes) -> bool:
    return (
        (q[:-2], q[-1], v[:-1]) == (k[:-2], k[-1], k[:-1])
        and out == (*q[:-1], v[-1])
        and all(each == (*q[:-1], k[-2]) for each in mask)
    )


def _attended_to_caches(value: Expr, out: Sizes, q: Sizes, *others: Sizes) -> bool:
    (k, v, new_k, new_v, *mask), axis = others, value.attrs_as(CachedAttention).length_axis
    across = lambda shape: shape[:axis] + shape[axis + 1 :]
    return (
        (out[:-1], k[axis] + new_k[axis]) == (q[:-1], v[axis] + new_v[axis])
        and (across(k), across(v)) == (across(new_k), across(new_v))
        and all(each == (*q[:-1], k[axis] + new_k[axis]) for each in mask)
    )


def _convolved(value: Expr, out: Sizes, image: Sizes, weight: Sizes) -> bool:
    window, groups = value.attrs_as(Conv)
    return (
        len(out) == len(image) == len(weight) == len(window.strides) + 2
        and out[:2] == (image[0], weight[0])
        and image[1] == weight[1] * groups
    )


def _pooled(value: Expr, out: Sizes, *images: Sizes) -> bool:
    return all(len(image) == len(out) and image[:2] == out[:2] for image in images)


def _recurred(cell: Cell, out: Sizes, *args: Sizes) -> bool:
    planes, times, rows, hidden = out
    steps, gates, first = times - cell.states, cell.gates * hidden, (cell.states, rows, hidden)
    wanted = [(steps, rows, gates), (hidden, gates), (gates,), first, (rows, gates)]
    masked = [*wanted, (steps + 1, rows, 1)]
    return planes in (1, cell.states + cell.residuals) and [*args] in (wanted, masked)


def _recurred_packed(value: Expr, out: Sizes, terms: Sizes, words: Sizes, *others: Sizes) -> bool:
    cell, (format, depth, columns) = value.attrs_as(PackedCell)
    fits = words == (format.words(depth, columns),)
    return fits and _recurred(cell, out, terms, (depth, columns), *others)


def _recurred_back(
    value: Expr, out: Sizes, g: Sizes, weight: Sizes, history: Sizes, *mask: Sizes
) -> bool:
    cell, (_, rows, hidden) = value.attrs_as(Cell), g
    times = g[0] - cell.states + 1
    return (
        (weight, history) == ((cell.gates * hidden, hidden), (cell.states + cell.residuals, *g))
        and out == (times, rows, cell.gate_gradients * hidden)
        and all(each == (times, rows, 1) for each in mask)
    )


def _transformed(value: Expr, out: Sizes, x: Sizes, roots: Sizes) -> bool:
    axis, length, *_ = value.attrs_as(Transform)
    fits = max(x[axis], out[axis]) <= hint(length) and roots == (hint(length), 2)
    return fits and p.resized(x, axis)[1:] == p.resized(out, axis)[1:]


def _extra(value: Expr, out: Sizes, _: Sizes) -> bool:
    maker, number = value.args[0], value.attrs_as(ResultNumber).number
    places = maker.prim.extra_results
    if number >= len(places):
        return False
    like = _sizes(maker.args[places[number]].shape)
    if isinstance(maker.attrs, CachedAttention):
        new_parts = maker.args[3:5]
        axis, new = maker.attrs.length_axis, _sizes(new_parts[number].shape)
        like = (*like[:axis], like[axis] + new[axis], *like[axis + 1 :])
    return out == like


def _composed(value: Expr, out: Sizes, result: Sizes, *others: Sizes) -> bool:
    gradient = value.attrs_as(Composite).gradient
    taken = [_sizes(each.shape) for each in gradient.parameters]
    made = [_sizes(each.shape) for each in gradient.results]
    return out == result and (not made or (taken[0], [*made, *taken[1:]]) == (out, [*others]))


# Whether a value's shape, and then those of its arguments, fit. A primitive's own rule comes first.
SHAPES: dict[Primitive | Kind, Callable[..., bool]] = {
    Kind.POINTWISE: lambda value, out, *args: all(arg == out for arg in args),
    Kind.REDUCTION: _reduced,
    Kind.MARKER: lambda value, out, x, *_: out == x,
    prims.ARRAY: lambda value, out: len(value.attrs_as(Contents).data) == value.nbytes,
    prims.SCALAR: lambda value, out: out == (),
    prims.CONST: lambda value, out: True,
    prims.IOTA: lambda value, out: len(value.attrs_as(Ramp).steps) == len(out),
    prims.EXPAND: lambda value, out, x: (
        len(x) == len(out) and all(n in (1, m) for n, m in zip(x, out))
    ),
    prims.PERMUTE: _permuted,
    prims.SLICE: lambda value, out, x: _inside(out, value.attrs_as(Box), x),
    prims.SPLIT: _regrouped,
    prims.MERGE: _regrouped,
    prims.GATHER: lambda value, out, table, index: _indexed(value, table, out, index),
    prims.SCATTER: _indexed,
    prims.INDEX_UPDATE: lambda value, out, table, *others: (
        out == table and _indexed(value, table, *others)
    ),
    prims.ASSEMBLE: _assembled,
    prims.MATMUL: _multiplied,
    prims.PACK: _holds,
    prims.PACKED_MATMUL: lambda value, out, a, words: (
        out[:-1] == a[:-1] and _holds(value, words, (a[-1], out[-1]))
    ),
    prims.LOOKUP: lambda value, out, index, words: (
        index == (out[0], 1) and _holds(value, words, (*out[1:], value.attrs_as(Packed).columns))
    ),
    prims.ATTENTION: _attended,
    prims.CACHED_ATTENTION: _attended_to_caches,
    prims.ATTENTION_GRAD: lambda value, out, q, k, v, g, *mask: (
        out == q and _attended(value, g, q, k, v, *mask)
    ),
    prims.CONV: _convolved,
    prims.INTEGER_MATMUL: lambda value, out, a, b, *factors: (
        _multiplied(value, out, a, b) and len(b) == 2 and factors in ((), (b[:1],))
    ),
    prims.INTEGER_CONV: lambda value, out, image, weight, *factors: (
        _convolved(value, out, image, weight) and factors in ((), (image[1:2],))
    ),
    prims.CONV_INPUT_GRAD: lambda value, out, g, weight: _convolved(value, g, out, weight),
    prims.CONV_WEIGHT_GRAD: lambda value, out, image, g: _convolved(value, g, image, out),
    prims.POOL: _pooled,
    prims.POOL_GRAD: _pooled,
    prims.RECUR: lambda value, *shapes: _recurred(value.attrs_as(Cell), *shapes),
    prims.PACKED_RECUR: _recurred_packed,
    prims.RECUR_GRAD: _recurred_back,
    prims.DFT: _transformed,
    prims.SCAN: lambda value, out, x: out == x,
    prims.ORDER: lambda value, out, x: out[:-1] == x[:-1] and 1 <= out[-1] <= x[-1],
    prims.EXTRA_RESULT: _extra,
    prims.CHECK: lambda value, out, bad: out == () and math.prod(bad) == 1,
    prims.CUSTOM: _composed,
}
