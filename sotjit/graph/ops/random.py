"""Ops that draw from Paddle's random generator.

Shape inference never runs one, since other threads share the generator. So a call that its shape
rule declines is not captured, and a call of which the rule is uncertain counts as fallible.
"""

from __future__ import annotations

import functools
from typing import Literal

from sotjit.graph.dtypes import FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op, op_without_rule
from sotjit.graph.ops.shape_env import ShapeEnv, axis_of, require, shaped
from sotjit.graph.schema import Params, Splits
from sotjit.graph.sizes import Number, Size

draws = functools.partial(op, random=True, gradient="", static=False)
# The shape rules of these ops do not validate the arguments, so the ops may raise at run time.
unchecked = functools.partial(draws, fallible=True)

op_without_rule("shuffle_batch top_p_sampling uniform_random_batch_size_like", random=True)


def _in_training(p: Params) -> dict[str, bool]:
    return {"random": not p["is_test"]}


@draws("dropout", FLOATS, gradient="x", saves="", splits=Splits.POINTWISE, overrides=_in_training)
def dropout(
    env: ShapeEnv,
    x: Meta,
    seed_tensor: Meta | None,
    rate: Meta | Number,
    is_test: bool,
    mode: Literal["upscale_in_train", "downgrade_in_infer"],
    seed: int,
    fix_seed: bool,
) -> Meta:
    env.expect(len(x.shape) > 1 or not is_test or mode == "upscale_in_train")
    env.expect(not seed_tensor and not isinstance(rate, Meta))
    return x


@draws("rrelu", FLOATS, gradient="x", fallible=True, overrides=_in_training)
def rrelu(env: ShapeEnv, x: Meta, lower: Number, upper: Number, is_test: bool) -> Meta:
    return x


@draws("uniform", FLOATS)
def uniform(
    env: ShapeEnv,
    shape: list[Size],
    dtype: object,
    min: Meta | Number,
    max: Meta | Number,
    seed: int,
    place: object,
) -> Meta:
    env.expect(not isinstance(min, Meta) and not isinstance(max, Meta))
    return env.new(shape, dtype, place)


@draws("gaussian", FLOATS)
def gaussian(
    env: ShapeEnv,
    shape: list[Size],
    mean: Number,
    std: Number,
    seed: int,
    dtype: object,
    place: object,
) -> Meta:
    return env.new(shape, dtype, place)


@unchecked("truncated_gaussian_random", FLOATS)
def truncated_gaussian(
    env: ShapeEnv,
    shape: list[Size],
    mean: Number,
    std: Number,
    seed: int,
    low: Number,
    high: Number,
    dtype: object,
    place: object,
) -> Meta:
    return env.new(shape, dtype, place)


@draws("randint", INTEGERS)
def randint(
    env: ShapeEnv, low: Size, high: Size, shape: list[Size], dtype: object, place: object
) -> Meta:
    env.expect(env.holds("lt", low, high))
    return env.new(shape, dtype, place)


@draws("randperm", NUMBERS)
def randperm(env: ShapeEnv, n: Size, dtype: object, place: object) -> Meta:
    return env.new([n], dtype, place)


@unchecked("bernoulli dirichlet standard_gamma", FLOATS)
@unchecked("poisson", FLOATS, gradient="x")
def by_element(env: ShapeEnv, x: Meta) -> Meta:
    return x


@unchecked("binomial", FLOATS)
def binomial(env: ShapeEnv, count: Meta, probability: Meta) -> Meta:
    return count._replace(dtype="int64")


@unchecked("multinomial", FLOATS)
def multinomial(env: ShapeEnv, x: Meta, count: Size, replacement: bool) -> Meta:
    require(x.shape and env.holds("gt", count, 0))
    return shaped(x, (*x.shape[:-1], count), "int64")


@unchecked("gumbel_softmax", FLOATS, gradient="x", saves="output")
def gumbel_softmax(env: ShapeEnv, x: Meta, temperature: Number, hard: bool, axis: int) -> Meta:
    axis_of(axis, max(len(x.shape), 1))
    return x


@unchecked("exponential", FLOATS, gradient="x")
def exponential(env: ShapeEnv, x: Meta, rate: Number) -> Meta:
    return x


@unchecked("random", NUMBERS, gradient="x")
def integers_in_place(env: ShapeEnv, x: Meta, low: Size, high: Size) -> Meta:
    return x


@unchecked("gaussian_inplace", FLOATS, gradient="x")
def gaussian_in_place(env: ShapeEnv, x: Meta, mean: Number, std: Number, seed: int) -> Meta:
    return x


@unchecked("uniform_inplace", FLOATS, gradient="x")
def uniform_in_place(
    env: ShapeEnv,
    x: Meta,
    min: Number,
    max: Number,
    seed: int,
    diagonal_count: int,
    diagonal_step: int,
    diagonal_value: float,
) -> Meta:
    return x


@unchecked("fractional_max_pool2d fractional_max_pool3d", FLOATS, gradient="x")
def fractional_max_pool(
    env: ShapeEnv,
    x: Meta,
    output_size: list[int],
    kernel_size: list[int],
    offset: float,
    return_mask: bool,
) -> tuple[Meta, Meta]:
    shape = (*x.shape[:2], *output_size)
    return shaped(x, shape), shaped(x, shape, "int32")


@unchecked("class_center_sample", INTEGERS, sized_by_data=True)
def class_center_sample(
    env: ShapeEnv,
    label: Meta,
    classes: int,
    samples: int,
    ring: int,
    rank: int,
    ranks: int,
    fix_seed: bool,
    seed: int,
) -> tuple[Meta, Meta]:
    return label, shaped(label, (None,))
