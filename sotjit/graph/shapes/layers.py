"""Shapes of the ops behind norms, convolutions, pooling, recurrence and losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sotjit.graph.ir import Var
from sotjit.graph.shapes.table import (
    Shape,
    Sizes,
    broadcast,
    replaced,
    same,
    shape_rule,
)
from sotjit.graph.sizes import product


@shape_rule("bce_loss", "huber_loss", "label_smooth", "sigmoid_cross_entropy_with_logits")
def loss_by_element(env: Sizes, **operands: Any) -> list[Shape]:
    return [broadcast(env, *(v.meta.shape for v in operands.values() if isinstance(v, Var)))] * 2


@shape_rule("pixel_shuffle")
def pixel_shuffle(env: Sizes, x: Var, factor: int, data_format: str) -> Shape:
    sides, _, assemble = _spatial(env, x, data_format, [0, 0], "")
    channels = env.specialise(x.meta.shape[1 if data_format == "NCHW" else -1])
    return assemble(channels // factor**2, [side * factor for side in sides])


@shape_rule("identity_loss")
def identity_loss(env: Sizes, x: Var, reduction: int) -> Shape:
    return x.meta.shape if reduction == 2 else ()


@shape_rule("cross_entropy_with_softmax")
def cross_entropy(env: Sizes, x: Var, label: Var, axis: int, soft_label: bool, **rest: Any) -> Any:
    loss = replaced(x.meta.shape, axis, 1)
    for size, wanted in zip(label.meta.shape, x.meta.shape if soft_label else loss):
        same(env, size, wanted)
    return [x.meta.shape, loss]


def _per_channel(env: Sizes, channels: Any, operands: dict[str, Any]) -> None:
    for operand in operands.values():
        if isinstance(operand, Var) and operand.meta.shape not in ((), (1,)):
            same(env, product(operand.meta.shape), channels)


@shape_rule("layer_norm")
def layer_norm(env: Sizes, x: Var, begin_norm_axis: int, **rest: Any) -> Shape:
    _per_channel(env, product(x.meta.shape[begin_norm_axis:]), rest)
    return x.meta.shape


@shape_rule("batch_norm", "group_norm", "instance_norm", "prelu")
def channel_wise(env: Sizes, x: Var, data_format: str = "NCHW", **rest: Any) -> Shape | None:
    _per_channel(env, env.specialise(x.meta.shape[1 if data_format[1] == "C" else -1]), rest)
    return None if rest.get("mode") == "element" else x.meta.shape


def _spatial(
    env: Sizes, x: Var, data_format: str, paddings: list[Any], algorithm: str
) -> tuple[Shape, list[Any], Callable[[Any, list[Any]], Shape]]:
    """An image's sides, their total paddings, and a way to make a shape from channels and sides."""
    shape, last = x.meta.shape, data_format[1] != "C"
    pads = [env.specialise(pad) for pad in paddings]
    totals = [2 * pad for pad in pads] if len(pads) == 2 else [sum(pads[:2]), sum(pads[2:])]
    channels = env.specialise(shape[-1 if last else 1])

    def assemble(count: Any, sides: list[Any]) -> Shape:
        count = count or channels
        return (shape[0], *sides, count) if last else (shape[0], count, *sides)

    return shape[1:3] if last else shape[2:], [0, 0] if algorithm == "VALID" else totals, assemble


@shape_rule("conv2d", "depthwise_conv2d")
def convolution(env: Sizes, x: Var, weight: Var, strides: list[int], **p: Any) -> Shape:
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    count, _, *kernel = map(env.specialise, weight.meta.shape)
    if p["padding_algorithm"] == "SAME":
        return assemble(count, [(side + step - 1) // step for side, step in zip(sides, strides)])
    spans = [
        side + pad - d * (k - 1) - 1 for side, pad, d, k in zip(sides, pads, p["dilations"], kernel)
    ]
    return assemble(count, [span // step + 1 for span, step in zip(spans, strides)])


@shape_rule("conv2d_transpose", "depthwise_conv2d_transpose")
def transposed_convolution(env: Sizes, x: Var, weight: Var, strides: list[int], **p: Any) -> Any:
    if p["output_size"] or p["padding_algorithm"] == "SAME":
        return None
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    _, count, *kernel = map(env.specialise, weight.meta.shape)
    rows = zip(sides, strides, pads, p["dilations"], kernel, p["output_padding"] or (0, 0))
    grown = [
        (side - 1) * step - pad + d * (k - 1) + 1 + more for side, step, pad, d, k, more in rows
    ]
    return assemble(count * p["groups"], grown)


@shape_rule("pool2d")
def pool(env: Sizes, x: Var, kernel_size: list[int], strides: list[int], **p: Any) -> Shape:
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    if p["global_pooling"] or p["adaptive"]:
        return assemble(None, [1, 1] if p["global_pooling"] else kernel_size)
    if p["padding_algorithm"] == "SAME":
        return assemble(None, [(side + step - 1) // step for side, step in zip(sides, strides)])
    result = []
    for side, pad, window, step in zip(sides, pads, kernel_size, strides):
        env.holds("ge", side + pad, window)
        result.append((side + pad - window + (step - 1) * p["ceil_mode"]) // step + 1)
    return assemble(None, result)


@shape_rule("bilinear_interp", "nearest_interp", "bicubic_interp")
def interpolate(env: Sizes, x: Var, scale: list[Any], out_h: Any, out_w: Any, **p: Any) -> Any:
    if p["out_size"] or p["size_tensor"] or p["scale_tensor"]:
        return None
    sides, _, assemble = _spatial(env, x, p["data_format"], [0, 0], "")
    if not scale:
        return assemble(None, [out_h, out_w])
    factors = [env.specialise(factor) for factor in scale]
    if any(factor % 1 for factor in factors):
        return None
    return assemble(None, [side * int(factor) for side, factor in zip(sides, factors)])


@shape_rule("pad")
def pad(env: Sizes, x: Var, paddings: list[Any], **rest: Any) -> Shape | None:
    if not all(env.holds("ge", size, 0) for size in paddings):
        return None
    return tuple(size + sum(paddings[2 * at : 2 * at + 2]) for at, size in enumerate(x.meta.shape))


@shape_rule("pad3d")
def pad3d(env: Sizes, x: Var, paddings: list[Any], mode: str, data_format: str, **rest: Any) -> Any:
    ends = [*paddings[4:], *paddings[2:4], *paddings[:2]]
    ends = [0] * 4 + ends if data_format == "NCDHW" else [0, 0, *ends, 0, 0]
    if mode != "constant":
        for at, size in enumerate(ends):
            env.holds("lt", size, x.meta.shape[at // 2])
    return pad(env, x, ends)


@shape_rule("rnn")
def recurrent(env: Sizes, x: Var, state: list[Var], lengths: Var | None, **p: Any) -> Any:
    steps, batch, width = x.meta.shape
    env.specialise(width)
    for part in state:
        same(env, part.meta.shape[1], batch)
    output = (steps, batch, p["hidden_size"] * (2 if p["bidirectional"] else 1))
    return None if lengths else [output, None, *(part.meta.shape for part in state)]
