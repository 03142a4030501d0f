"""Ops that make tensors from numbers and shapes."""

from __future__ import annotations

import functools
import math

import numpy as np
import paddle

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS, STORED
from sotjit.graph.ir import Meta, leaves, map_leaves
from sotjit.graph.ops.parameters import KnownTensor
from sotjit.graph.ops.registry import op, op_without_rule
from sotjit.graph.ops.shape_env import Declined, ShapeEnv, dtype_name, require, shaped
from sotjit.graph.schema import Splits
from sotjit.graph.sizes import Number, Size, Sym, hint, product
from sotjit.paddle_compat.framework import current_place
from sotjit.paddle_compat.ops import COPY_TO

creation = functools.partial(op, gradient="", saves="")
of_shape = functools.partial(creation, reads_shape_only=True)

op_without_rule("assign_value")


@creation("zeros ones", STORED)
@creation("empty", STORED, uninitialised=True, static=False)
def filled(env: ShapeEnv, shape: list[Size], dtype: object, place: object) -> Meta:
    return env.new(shape, dtype, place)


@creation("full", STORED, formula=lambda shape, value, **rest: np.full(shape, value, object))
def full(
    env: ShapeEnv, shape: list[Size], value: Meta | Number | bool, dtype: object, place: object
) -> Meta:
    env.expect(not isinstance(value, Meta))
    return env.new(shape, dtype, place)


@of_shape("zeros_like ones_like", STORED, static=False)
@of_shape("empty_like", STORED, uninitialised=True, static=False)
def like(env: ShapeEnv, x: Meta, dtype: object, place: object) -> Meta:
    return env.new(x.shape, dtype, place)


@of_shape("full_like", STORED, splits=Splits.POINTWISE)
def full_like(
    env: ShapeEnv, x: Meta, value: Meta | Number | bool, dtype: object, place: object
) -> Meta:
    """Shape rule of `full_like`. It is uncertain if Paddle may find the value out of range."""
    result = env.new(x.shape, dtype, place)
    env.expect(not isinstance(value, Meta) and _is_in_range(env, value, result.dtype))
    return result


_RANGES = {**dict.fromkeys(FLOATS, (-3e38, 3e38)), **dict.fromkeys(INTEGERS, (-2e9, 2e9))}


def _is_in_range(env: ShapeEnv, value: Number, dtype: str) -> bool:
    if dtype in FLOATS and not isinstance(value, Sym) and math.isinf(value):
        return True
    low, high = _RANGES.get(dtype, (0, 1))
    return env.holds("ge", value, low) and env.holds("le", value, high)


@op("fill", STORED, saves="", static=False)
def fill(env: ShapeEnv, x: Meta, value: Number | bool) -> Meta:
    env.expect(hint(value) == hint(value))
    return x


@creation("eye", NUMBERS, static=False)
def eye(env: ShapeEnv, rows: Size, columns: Size, dtype: object, place: object) -> Meta:
    return env.new([rows, columns], dtype, place)


def _number(bound: KnownTensor) -> Number:
    require(len(bound.values) == 1)
    return bound.values[0]


@creation("arange", NUMBERS)
def arange(
    env: ShapeEnv,
    start: KnownTensor,
    end: KnownTensor | Meta,
    step: KnownTensor,
    dtype: object,
    place: object,
) -> Meta:
    """Shape rule of `arange`. An end that has no formula gives a data size."""
    env.expect(dtype_name(dtype) == start.meta.dtype)
    if isinstance(end, Meta):
        env.expect(False)
        return shaped(env.new([], dtype, place), [None])
    env.expect_alike(start.meta, end.meta, step.meta)
    bounds = [_number(bound) for bound in (start, end, step)]
    if not all(hint(n) % 1 == 0 for n in bounds):
        require(dtype_name(dtype) in FLOATS)
        first, last, stride = np.array(list(map(env.specialise, bounds)), dtype_name(dtype))
        with np.errstate(all="ignore"):
            count = (last - first) / stride
        require(0 < count < 2**31)
        return env.new([math.ceil(count)], dtype, place)
    first, last, stride = (n if isinstance(n, Sym) else int(n) for n in bounds)
    stride = int(env.specialise(stride))
    low, high = (first, last) if stride > 0 else (last, first)
    require(stride and type(hint(high - low)) is int and env.holds("le", low, high))
    require(env.holds("lt", high, 2**24) and env.holds("gt", low, -(2**24)))
    return env.new([(high - low + abs(stride) - 1) // abs(stride)], dtype, place)


@creation("range_v2", (), static=False)
def inclusive_range(
    env: ShapeEnv,
    start: KnownTensor,
    end: KnownTensor,
    step: KnownTensor,
    dtype: object,
    place: object,
) -> Meta:
    require(all(hint(_number(n)) % 1 == 0 for n in (start, end, step)) and hint(_number(step)) > 0)
    return arange(env, start, end._replace(values=[_number(end) + 1]), step, dtype, place)


@creation("linspace", NUMBERS, static=False)
def linspace(
    env: ShapeEnv, start: Meta, stop: Meta, count: KnownTensor, dtype: object, place: object
) -> Meta:
    require(product(start.shape) == product(stop.shape) == 1 and count.meta.dtype in INTEGERS)
    require(env.holds("ge", _number(count), 1))
    env.expect(stop.dtype in NUMBERS and dtype_name(dtype) in NUMBERS)
    return env.new([_number(count)], dtype, place)  # type: ignore[list-item]


@creation("logspace", FLOATS, static=False)
def logspace(
    env: ShapeEnv,
    start: Meta,
    stop: Meta,
    count: KnownTensor,
    base: Meta,
    dtype: object,
    place: object,
) -> Meta:
    require(product(base.shape) == 1)
    env.expect(count.meta.dtype == "int32")
    return linspace(env, start, stop, count, dtype, place)


_Data = Number | bool | np.ndarray


@creation("to_tensor", DTYPES, keywords="", formula=lambda data, **rest: data)
def to_tensor(
    env: ShapeEnv,
    data: _Data | list[_Data | list[_Data | list[_Data | list[_Data]]]],
    dtype: object = None,
    place: object = None,
    stop_gradient: bool = True,
) -> Meta:
    """Shape rule of `to_tensor`. It reads the default dtype and place, so callers guard those."""
    try:
        array = np.array(map_leaves(hint, data))
    except ValueError:  # The nested lists are ragged.
        raise Declined from None
    env.requires_grad = not stop_gradient
    is_array = any(isinstance(leaf, np.ndarray) for leaf in leaves(data))
    env.expect(array.dtype.name in DTYPES and (not is_array or isinstance(data, np.ndarray)))
    default = paddle.get_default_dtype() if array.dtype == float and not is_array else array.dtype
    where = current_place() if place is None else place
    return env.new(array.shape, default if dtype is None else dtype, where)


def _sizes(x: Meta) -> np.ndarray:
    return np.array(x.shape, object)


@of_shape("shape64", STORED, formula=_sizes)
def shape64(env: ShapeEnv, x: Meta) -> Meta:
    return Meta((len(x.shape),), "int64")


@of_shape("numel", STORED, formula=lambda x: product(x.shape))
def numel(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, (), "int64")


@op(COPY_TO, STORED, static=False)
def copy_to(env: ShapeEnv, x: Meta, place: object, blocking: bool) -> Meta:
    env.expect(x.stop_gradient)
    return env.new(x.shape, x.dtype, place)
