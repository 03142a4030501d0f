"""Ops that only overwrite some of their operands: the optimizers' kernels, and copies.

None has a result or a gradient, and autograd does not count them as in-place changes.

An optimizer that takes the keyword `rows` can apply a sparse gradient: its `grad` then has one row
for each of those row numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import paddle

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require
from sotjit.graph.sizes import Number, Size, product
from sotjit.paddle_compat.autograd.selected_rows import selected_rows
from sotjit.paddle_compat.ops import c_ops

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


def write_part(x: paddle.Tensor, value: paddle.Tensor, axis: int, start: int) -> None:
    """Overwrite the part of `x` that begins at `start` along an axis."""
    x[(slice(None),) * axis + (slice(start, start + value.shape[axis]),)] = value


@mutation("write_part", STORED, updates="x", inplace_update="over")
def part_written(env: ShapeEnv, x: Meta, value: Meta, axis: int, start: Size) -> list[Meta]:
    env.expect_alike(x, value)
    return []


def first_part(x: paddle.Tensor, axis: int, length: int) -> paddle.Tensor:
    """A copy of the first `length` elements along an axis."""
    return paddle.slice(x, [axis], [0], [length]).clone()


@op("first_part", STORED, gradient="", saves="", static=False)
def part_read(env: ShapeEnv, x: Meta, axis: int, length: Size) -> Meta:
    return x._replace(shape=(*x.shape[:axis], length, *x.shape[axis + 1 :]))


def merge_rows(rows: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
    """Sum the `values` of each row number into its first place, and leave zeros in its others."""
    _, first, inverse = np.unique(rows.numpy(), return_index=True, return_inverse=True)
    return paddle.index_add(paddle.zeros_like(values), paddle.to_tensor(first[inverse]), 0, values)


@op("merge_rows", INTEGERS, gradient="", saves="", static=False)
def merged(env: ShapeEnv, rows: Meta, values: Meta) -> Meta:
    require(len(values.shape) == 2)
    env.same_shape(rows.shape, values.shape[:1])
    return values


def _on_rows(name: str, position: int) -> tuple[Callable[..., Any], int]:
    def call(*args: Any, rows: paddle.Tensor) -> Any:
        gradient = selected_rows(args[0], rows, args[position])
        return getattr(c_ops, name)(*args[:position], gradient, *args[position + 1 :])

    call.__name__ = name
    return call, position


# For each optimizer that takes `rows`: the eager call that does, and the position of its `grad`.
ON_ROWS = {
    name: _on_rows(name, position)
    for name, position in dict(sgd_=2, momentum_=1, adam_=1, adagrad_=1, rmsprop_=2).items()
}


def _whole(env: ShapeEnv, weight: Meta, grad: Meta, rows: Meta | None) -> Meta:
    """The gradient of all of `weight`, given that of its `rows`."""
    if rows is None:
        return grad
    return grad._replace(shape=(weight.shape[0], merged(env, rows, grad).shape[1]))


def _check_state(env: ShapeEnv, elementwise: list[Meta | None], scalars: list[Meta]) -> list[Meta]:
    """Check the operands of an optimizer's kernel, and return its empty list of results.

    `elementwise` tensors have the parameter's shape, and `scalars` have one element each.
    """
    env.same_shape(*(x.shape for x in elementwise if x))
    require(all(product(x.shape) == 1 for x in scalars))
    env.expect_alike(*elementwise, *scalars)
    return []


@optimizer("sgd_", returns=2, keywords="", updates="weight")
def sgd(
    env: ShapeEnv,
    weight: Meta,
    rate: Meta,
    grad: Meta,
    master: None,
    mixed: Literal[False],
    rows: Meta | None = None,
) -> list[Meta]:
    grad = _whole(env, weight, grad, rows)
    return _check_state(env, [weight, grad], [rate])


@optimizer("momentum_", returns=3, keywords="", updates="velocity weight")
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
    rows: Meta | None = None,
) -> list[Meta]:
    grad = _whole(env, weight, grad, rows)
    return _check_state(env, [weight, grad, velocity], [rate])


_ADAM = "mean square peak weight power1 power2"


@optimizer("adam_", returns=7, keywords="", updates=_ADAM)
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
    rows: Meta | None = None,
) -> list[Meta]:
    grad = _whole(env, weight, grad, rows)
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
    keywords="",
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
    rows: Meta | None = None,
) -> list[Meta]:
    grad = _whole(env, weight, grad, rows)
    return _check_state(env, [weight, square, grad, velocity, mean], [rate])


@optimizer("adagrad_", returns=3, keywords="", updates="square weight")
def adagrad(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    square: Meta,
    rate: Meta,
    master: None,
    epsilon: Number,
    mixed: Literal[False],
    rows: Meta | None = None,
) -> list[Meta]:
    grad = _whole(env, weight, grad, rows)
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


@optimizer("adadelta_", returns=4, updates="square moves weight")
def adadelta(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    square: Meta,
    moves: Meta,
    rate: Meta,
    master: None,
    rho: Number,
    epsilon: Number,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, square, moves], [rate])


@optimizer("nadam_", returns=7, updates="decay_power power2 product1 mean square weight")
def nadam(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    decay_power: Meta,
    power2: Meta,
    product1: Meta,
    mean: Meta,
    square: Meta,
    master: None,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    decay: Number,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, decay_power, power2, product1, mean, square], [rate])


@optimizer("radam_", returns=7, updates="power1 power2 rho mean square weight")
def radam(
    env: ShapeEnv,
    weight: Meta,
    grad: Meta,
    rate: Meta,
    power1: Meta,
    power2: Meta,
    rho: Meta,
    mean: Meta,
    square: Meta,
    master: None,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    mixed: Literal[False],
) -> list[Meta]:
    return _check_state(env, [weight, grad, power1, power2, rho, mean, square], [rate])
