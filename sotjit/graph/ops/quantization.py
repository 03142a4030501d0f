"""The few ops that all quantization ops of saved models are converted to.

Paddle has a dozen, which differ in where the scale comes from, and in whether they scale back. A
scale is the magnitude that the largest whole number stands for. There is one for each position
along `axis`, or one for the whole tensor if `axis` is negative.
"""

from __future__ import annotations

import functools
from typing import Literal

import paddle

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.sizes import product
from sotjit.paddle_compat.ops import c_ops, legacy_c_ops

TIES_TO_EVEN, TIES_AWAY = 0, 1  # Paddle's `round_type`.

inference_op = functools.partial(dynamic_op, gradient="", saves="")


@paddle.no_grad()
def abs_max_scale(x: paddle.Tensor, axis: int) -> paddle.Tensor:
    """The scales at which nothing in `x` is clipped."""
    if not x.size or axis >= x.ndim:  # Paddle's kernels would crash.
        raise ValueError(f"a tensor of the shape {x.shape} has no scales along axis {axis}")
    if axis < 0:
        return c_ops.fake_quantize_abs_max(x, 8, TIES_AWAY)[1]
    return c_ops.fake_channel_wise_quantize_abs_max(x, 8, TIES_AWAY, axis, False)[1]


@paddle.no_grad()
def quantize_symmetric(
    x: paddle.Tensor, scale: paddle.Tensor, axis: int, qmax: int, round_type: int
) -> paddle.Tensor:
    """`x * qmax / scale`, rounded and clamped, as floats."""
    _check_count(x, scale, axis)
    if not x.size:  # Paddle's kernel would divide by zero.
        return x.clone()
    options = "quant_axis", axis, "qmax", qmax, "round_type", round_type
    return legacy_c_ops.quantize_linear(x.contiguous(), scale.contiguous(), scale, *options)


@paddle.no_grad()
def dequantize_symmetric(
    x: paddle.Tensor, scale: paddle.Tensor, axis: int, qmax: float
) -> paddle.Tensor:
    """`x * scale / qmax`."""
    _check_count(x, scale, axis)
    scale = scale.reshape([] if axis < 0 else [-1, *[1] * (x.ndim - axis - 1)])
    return c_ops.divide(c_ops.multiply(x, scale), paddle.full([], qmax, x.dtype))


@paddle.no_grad()
def whole_weight(x: paddle.Tensor) -> paddle.Tensor:
    """`x`, of which the caller knows that it holds only whole numbers that fit int8."""
    return c_ops.clip(paddle.round(x), -128, 127)


def _check_count(x: paddle.Tensor, scale: paddle.Tensor, axis: int) -> None:
    """Paddle's kernels would read past the end of too few scales."""
    if axis >= x.ndim or scale.size != (1 if axis < 0 else x.shape[axis]):
        raise ValueError(f"{scale.size} scales do not fit axis {axis} of the shape {x.shape}")


EAGER_FUNCTIONS = abs_max_scale, quantize_symmetric, dequantize_symmetric, whole_weight


@inference_op("abs_max_scale", ("float32",))
def scales(env: ShapeEnv, x: Meta, axis: int) -> Meta:
    require(axis < min(len(x.shape), 2))
    return shaped(x, (1 if axis < 0 else x.shape[axis],))


@inference_op("quantize_symmetric", ("float32",))
def quantized(
    env: ShapeEnv, x: Meta, scale: Meta, axis: int, qmax: int, round_type: Literal[0, 1]
) -> Meta:
    require(axis < 2)
    return dequantized(env, x, scale, axis, qmax)


@inference_op("dequantize_symmetric", FLOATS)
def dequantized(env: ShapeEnv, x: Meta, scale: Meta, axis: int, qmax: float) -> Meta:
    require(axis < len(x.shape))
    env.expect_alike(x, scale)
    env.same(product(scale.shape), 1 if axis < 0 else x.shape[axis])
    return x


@inference_op("whole_weight", ("float32",))
def unchanged(env: ShapeEnv, x: Meta) -> Meta:
    return x
