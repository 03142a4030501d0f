"""Lowerings of normalisation, embedding and dropout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sotjit.graph.dtypes import FLOATS, STORED
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.lowerings.indexing import pick_slices
from sotjit.prims.lowerings.registry import WithUpdates, lowers


class _Normalised(NamedTuple):
    """The result of a normalisation, with the statistics that it used."""

    result: Expr
    mean: Expr
    variance: Expr


def _normalise(
    x: Expr,
    average: Callable[[Expr], Expr],
    epsilon: Number,
    scale: Expr | None,
    bias: Expr | None,
    per: ExprShape,
    by_channel: bool = False,
    from_result: bool = False,
) -> _Normalised:
    """Normalise `x` to zero mean and unit variance, and then apply a scale and a bias.

    `average` takes a mean that broadcasts to `x`. The scale and bias are reshaped to `per`. Set
    `from_result` if eager's gradient recovers the normalised input from the op's result.
    """
    mean = average(x)
    centred = x - mean
    variance = average(centred * centred)
    factor = 1 / p.sqrt(variance + p.single(epsilon, x))
    unit = centred * factor
    weight = p.reshape(scale, per) if scale else p.const(1, x.dtype, per)
    shift = p.reshape(bias, per) if bias else None
    recovers = from_result and weight.tracked

    def gradient(g: Expr) -> list[Expr]:
        seen = _recovered(unit, weight, shift) if recovers and shift else unit
        if by_channel:  # The gradients of the scale and the bias need these same sums.
            by_x = (g - average(g) - seen * average(g * seen)) * (factor * weight)
        else:
            h = g * weight
            by_x = (h - average(h) - seen * average(h * seen)) * factor
        return [by_x, p.reduce(prims.SUM, g * seen, [axis for axis, n in enumerate(per) if n == 1])]

    used = p.copy if recovers else lambda parameter: parameter  # So that the old one is saved.
    result = p.custom(unit * used(weight), [x, weight], gradient)
    return _Normalised(result + used(shift) if shift else result, mean, variance)


def _recovered(unit: Expr, scale: Expr, bias: Expr) -> Expr:
    """The normalised input as eager's gradient recovers it: `(result - bias) / scale`.

    That is exactly `unit`, unless an optimizer has changed the scale or bias since the forward
    pass.
    """
    scale, bias = p.detach(scale), p.detach(bias)
    old_scale, old_bias, divisor = p.copy(scale), p.copy(bias), p.where(scale.equals(0), 1, scale)
    stretch = p.where(old_scale.equals(scale), 1, old_scale / divisor)
    return unit * stretch + p.where(old_bias.equals(bias), 0, (old_bias - bias) / divisor)


def _over(axes: Sequence[int]) -> Callable[[Expr], Expr]:
    return lambda x: p.mean(x, axes)


def _train_together(scale: Expr | None, bias: Expr | None) -> bool:
    """Whether both or neither of a scale and a bias need a gradient, as some Paddle kernels ask."""
    return bool(scale and scale.tracked) == bool(bias and bias.tracked)


def _channel_axis(x: Expr, data_format: str) -> int:
    p.require(x.rank >= 2)
    return 1 if data_format.startswith("NC") else x.rank - 1


@lowers("layer_norm", FLOATS)
def layer_norm(
    x: Expr, scale: Expr | None, bias: Expr | None, epsilon: Number, begin_norm_axis: int
) -> Expr:
    first = begin_norm_axis % x.rank
    per = (1,) * first + x.shape[first:]
    return _normalise(x, _over(range(first, x.rank)), epsilon, scale, bias, per).result


@lowers("instance_norm", FLOATS)
def instance_norm(x: Expr, scale: Expr | None, bias: Expr | None, epsilon: Number) -> Expr:
    p.require(x.rank > 2 and _train_together(scale, bias))
    per = p.resized((1,) * x.rank, 1, x.shape[1])
    return _normalise(x, _over(range(2, x.rank)), epsilon, scale, bias, per).result


@lowers("group_norm", FLOATS)
def group_norm(
    x: Expr, scale: Expr | None, bias: Expr | None, epsilon: Number, groups: int, data_format: str
) -> Expr:
    axis = _channel_axis(x, data_format)
    p.require(not x.tracked or (scale and bias))  # Paddle's gradient differs without them.
    split = (x.shape[0], groups, x.shape[axis] // groups)

    def average(of: Expr) -> Expr:
        """The mean of each group. It reduces each channel first, which suits any layout."""
        channels = p.mean(of, [each for each in range(1, x.rank) if each != axis])
        return p.reshape(
            p.broadcast(p.mean(p.reshape(channels, split), [2]), split), channels.shape
        )

    per = p.resized((1,) * x.rank, axis, x.shape[axis])
    return _normalise(x, average, epsilon, scale, bias, per, from_result=True).result


@lowers("batch_norm", FLOATS)
def batch_norm(
    x: Expr,
    mean: Expr,
    variance: Expr,
    scale: Expr | None,
    bias: Expr | None,
    is_test: bool,
    momentum: Number,
    epsilon: Number,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Expr | WithUpdates:
    axis = _channel_axis(x, data_format)
    per = p.resized((1,) * x.rank, axis, x.shape[axis])
    p.require(_train_together(scale, bias))
    if use_global_stats or (is_test and not trainable_statistics):
        inverse = 1 / p.sqrt(variance + p.single(epsilon, x))
        factor = inverse * scale if scale else inverse
        shift = bias - mean * factor if bias else -(mean * factor)
        spread = p.broadcast(p.reshape(factor, per), x.shape)
        scaled = x * spread
        if scale and scale.tracked:  # Eager reads the scale again, so this does not reuse `factor`.
            gradient = lambda g: [g * p.reshape(scale * inverse, per), g * x]
            scaled = p.custom(scaled, [x, spread], gradient)
        return scaled + p.reshape(shift, per)
    axes = [each for each in range(x.rank) if each != axis]
    p.require(any(x.shape[each] != 1 for each in axes))
    # In eval mode, eager's backward pass takes the running statistics for those of the batch.
    p.require(not (is_test and any(each and each.tracked for each in (x, scale, bias))))
    result, *seen = _normalise(x, _over(axes), epsilon, scale, bias, per, by_channel=True)
    kept = p.single(momentum, x)
    updates = [
        old * kept + p.reshape(p.detach(new), old.shape) * (1 - kept)
        for old, new in zip((mean, variance), seen)
    ]
    return WithUpdates([result], updates)


@lowers("embedding", STORED)
def embedding(x: Expr, weight: Expr, padding_idx: int, sparse: bool) -> Expr:
    p.require(not (sparse and weight.tracked))
    rows = pick_slices(weight, x, 0, wrap=False)
    if padding_idx == -1:
        return rows
    p.require(rows.dtype in FLOATS)
    return p.where(p.reshape(x, (rows.shape[0], 1)).equals(padding_idx), 0, rows)


@lowers("dropout", FLOATS)
def dropout(x: Expr, rate: Number, is_test: bool, mode: str) -> Expr:
    """Lower `dropout` in eval mode. In training, the backend uses a mask and `apply_mask`."""
    p.require(is_test)
    return x if mode == "upscale_in_train" else x * (1 - p.single(rate, x))


@lowers("apply_mask", FLOATS)
def apply_mask(x: Expr, mask: Expr, rate: Number) -> Expr:
    """Lower dropout with a given mask: zero the dropped elements, and rescale the others."""
    kept = p.cast(1 - p.const(rate, "float32"), x.dtype)
    kept = p.where(kept.equals(0), 1, kept)
    return p.custom(p.where(mask, x / kept, 0), [x], lambda g: [p.masked(g, mask) / kept])
