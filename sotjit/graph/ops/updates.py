"""Ops that only overwrite some of their operands: the optimizers' kernels, and copies.

None has a result or a gradient, and autograd does not count them as in-place changes.
"""

from __future__ import annotations

import functools
from typing import Literal

import paddle

from sotjit.graph.dtypes import DTYPES, FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require
from sotjit.graph.sizes import Number, product

mutation = functools.partial(op, has_results=False, gradient="", saves="", static=False)
optimizer = functools.partial(mutation, dtypes=FLOATS)


def write_over(x: paddle.Tensor, value: paddle.Tensor | float) -> None:
    """Overwrite `x` with another tensor's elements or a number, without autograd noticing."""
    x.copy_(value if isinstance(value, paddle.Tensor) else paddle.full_like(x, value), False)


@mutation("write_over", DTYPES, updates="x")
def overwrite(env: ShapeEnv, x: Meta, value: Meta | Number) -> list[Meta]:
    if isinstance(value, Meta):
        env.same_shape(x.shape, value.shape)
        env.expect_alike(x, value)
    else:
        require(x.dtype in FLOATS)
    return []


def _check_state(env: ShapeEnv, elementwise: list[Meta | None], scalars: list[Meta]) -> list[Meta]:
    """Check the operands of an optimizer's kernel, and return its empty list of results.

    `elementwise` tensors have the parameter's shape, and `scalars` have one element each.
    """
    env.same_shape(*(x.shape for x in elementwise if x))
    require(all(product(x.shape) == 1 for x in scalars))
    env.expect_alike(*elementwise, *scalars)
    return []


@optimizer("sgd_", returns=2, updates="weight")
def sgd(
    env: ShapeEnv, weight: Meta, rate: Meta, grad: Meta, master: None, mixed: Literal[False]
) -> list[Meta]:
    return _check_state(env, [weight, grad], [rate])


@optimizer("momentum_", returns=3, updates="velocity weight")
def momentum(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    velocity: Meta,
    rate: Meta,
    master: None,
    mu: Number,
    nesterov: bool,
    penalty: Literal["", "l2_decay"],
    decay: Number,
    mixed: Literal[False],
    rescale: Number,
) -> list[Meta]:
    return _check_state(env, [weight, grad, velocity], [rate])


_ADAM = "mean square peak weight power1 power2"


@optimizer("adam_", returns=7, updates=_ADAM)
def adam(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    mean: Meta,
    square: Meta,
    peak: Meta | None,
    power1: Meta,
    power2: Meta,
    master: None,
    skip: None,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    lazy: bool,
    rows_for_threads: int,
    mixed: Literal[False],
    shared_powers: Literal[False],
    amsgrad: bool,
) -> list[Meta]:
    require(amsgrad == bool(peak))
    return _check_state(env, [weight, grad, mean, square, peak], [rate, power1, power2])


@optimizer("adamw_", returns=7, updates=_ADAM)
def adamw(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    mean: Meta,
    square: Meta,
    peak: Meta | None,
    power1: Meta,
    power2: Meta,
    master: None,
    skip: None,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    ratio: Number,
    decay: Number,
    decays: bool,
    lazy: bool,
    rows_for_threads: int,
    mixed: Literal[False],
    shared_powers: Literal[False],
    amsgrad: bool,
) -> list[Meta]:
    require(amsgrad == bool(peak) and ratio == 1)
    return _check_state(env, [weight, grad, mean, square, peak], [rate, power1, power2])


@optimizer(
    "rmsprop_",
    returns=5,
    updates="square velocity weight",
    overrides=lambda p: {"updates": "square velocity weight mean"} if p["centred"] else {},
)
def rmsprop(
    env: ShapeEnv,
    weight: Meta,
    square: Meta,
    grad: Meta,
    velocity: Meta,
    rate: Meta,
    mean: Meta,
    master: None,
    epsilon: Number,
    rho: Number,
    mu: Number,
    centred: bool,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, square, grad, velocity, mean], [rate])


@optimizer("adagrad_", returns=3, updates="square weight")
def adagrad(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    square: Meta,
    rate: Meta,
    master: None,
    epsilon: Number,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, square], [rate])


@optimizer("adamax_", returns=4, updates="mean peak weight")
def adamax(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    mean: Meta,
    peak: Meta,
    power1: Meta,
    master: None,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, mean, peak], [rate, power1])


@optimizer("lamb_", returns=6, updates="mean square weight power1 power2")
def lamb(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    mean: Meta,
    square: Meta,
    power1: Meta,
    power2: Meta,
    master: None,
    skip: None,
    decay: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    always_adapt: bool,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, mean, square], [rate, power1, power2])
