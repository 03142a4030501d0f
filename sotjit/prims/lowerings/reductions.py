"""Lowerings of reductions, softmax and cross entropy."""

from __future__ import annotations

import math

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.reductions import AxesArgument
from sotjit.graph.sizes import Number
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Softmax
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import outside
from sotjit.prims.lowerings.registry import axes_of, lowers

_LOWEST_LOGIT = -64  # Paddle's softmax clips logits here, after subtracting the largest.
_HUGE_LOG = 1e20  # What its cross entropy puts in place of an infinite logarithm.


@lowers("sum")
def total(x: Expr, axis: AxesArgument, out: Meta) -> Expr:
    p.require(out.dtype != "bool")
    return p.reduce(prims.SUM, p.cast(x, out.dtype), axes_of(axis, x.rank))


@lowers("mean", FLOATS)
def mean(x: Expr, axis: AxesArgument) -> Expr:
    return p.mean(x, axes_of(axis, x.rank))


@lowers("mean_all", FLOATS)
def mean_all(x: Expr) -> Expr:
    return mean(x, None)


@lowers("max min amax amin")
def extremum(x: Expr, axis: AxesArgument, name: str) -> Expr:
    result = p.reduce(prims.MAX if name.endswith("max") else prims.MIN, x, axes_of(axis, x.rank))
    p.require(result is not x or not x.tracked)  # A lone NaN has no gradient.
    return result


@lowers("any all")
def quantifier(x: Expr, axis: AxesArgument, name: str) -> Expr:
    return p.reduce(
        prims.MAX if name == "any" else prims.MIN, p.cast(x, "bool"), axes_of(axis, x.rank)
    )


@lowers("prod")
def product(x: Expr, axis: AxesArgument, reduce_all: bool) -> Expr:
    result = p.reduce(prims.PROD, x, axes_of(None if reduce_all else axis, x.rank))
    p.require(result is not x or not x.tracked)  # The gradient of a lone zero is NaN.
    return result


@lowers("argmax argmin")
def position(x: Expr, axis: int | None, name: str, out: Meta) -> Expr:
    """Lower `argmax` and `argmin`. The first extreme element wins, and NaN counts as the worst."""
    if axis is None or not x.rank:
        x, axis = p.reshape(x, (math.prod(x.shape),)), 0
    if x.dtype in FLOATS:
        x = p.where(x.differs(x), -math.inf if name == "argmax" else math.inf, x)
    axes = axes_of(axis, x.rank)
    best = x.equals(p.reduce(prims.MAX if name == "argmax" else prims.MIN, x, axes))
    short = isinstance(length := x.shape[axis], int) and length < 2**31
    positions = p.cast(p.iota(x.shape, axis), "int32" if short else "int64")
    first = p.reduce(prims.MIN, p.where(best, positions, 2 ** (31 if short else 63) - 1), axes)
    return p.cast(first, out.dtype)


@lowers("squared_l2_norm", FLOATS)
def squared_l2_norm(x: Expr) -> Expr:
    return p.reduce(prims.SUM, x * x, range(x.rank))


@lowers("clip_by_norm", FLOATS)
def clip_by_norm(x: Expr, limit: Number) -> Expr:
    norm = p.sqrt(squared_l2_norm(x))
    return x * p.where(norm <= limit, 1, limit / norm)


@lowers("logsumexp", FLOATS)
def logsumexp(x: Expr, axis: AxesArgument) -> Expr:
    axes = axes_of(axis, x.rank)
    largest = p.reduce(prims.MAX, p.detach(x), axes)
    result = largest + p.log(p.reduce(prims.SUM, p.exp(x - largest), axes))
    return p.custom(result, [x], lambda g: [g * p.exp(x - result)])


def _shifted_logits(x: Expr, axis: int, vectorised: bool) -> Expr:
    """Subtract the maximum along an axis and clip from below, as Paddle's softmax does.

    Paddle's `vectorised` kernel clips NaN too, so a row that is all -inf can get uniform weights.
    """
    length = x.shape[axis]
    vectorised &= x.dtype == "float32" and all(n == 1 for n in x.shape[axis + 1 :])
    if not vectorised or (isinstance(length, int) and length < 8):
        shifted = x - p.reduce(prims.MAX, p.detach(x), [axis])
        return p.where(shifted < _LOWEST_LOGIT, _LOWEST_LOGIT, shifted)
    first = p.narrow(p.detach(x), axis, 0, 1)
    shifted = x - p.where(first.differs(first), first, p.reduce(prims.NANMAX, p.detach(x), [axis]))
    kept = shifted > _LOWEST_LOGIT
    if length % 8 != 0:
        in_tail = p.cast(p.iota(x.shape, axis), "int32") >= p.size(
            length // 8 * 8, "int32", x.shape
        )
        kept = kept | (shifted.differs(shifted) & in_tail)
    return p.where(kept, shifted, _LOWEST_LOGIT)


@lowers("softmax", FLOATS)
def softmax(x: Expr, axis: int) -> Expr:
    p.require(x.rank and isinstance(axis, int))
    axis %= x.rank
    powers = p.exp(_shifted_logits(x, axis, vectorised=versions.HAS_AVX_SOFTMAX))
    result = powers * (1 / p.reduce(prims.SUM, powers, [axis]))

    def gradient(g: Expr) -> list[Expr]:
        return [(g - p.reduce(prims.SUM, g * result, [axis])) * result]

    return p.custom(result, [x], gradient, Softmax(axis - x.rank))


@lowers("log_softmax", FLOATS)
def log_softmax(x: Expr, axis: int) -> Expr:
    p.require(x.rank and isinstance(axis, int))
    shifted = _shifted_logits(x, axis % x.rank, vectorised=False)
    result = shifted - p.log(p.reduce(prims.SUM, p.exp(shifted), [axis]))
    return p.custom(result, [x], lambda g: [g - p.exp(result) * p.reduce(prims.SUM, g, [axis])])


def _cross_entropy_of_probabilities(
    x: Expr, label: Expr, soft_label: bool, ignore_index: int, axis: int
) -> Expr:
    def finite_log(of: Expr) -> Expr:
        return p.clamp(p.log(of), -_HUGE_LOG, _HUGE_LOG)

    if soft_label:
        loss = -p.reduce(prims.SUM, label * finite_log(x), [axis])
        return p.custom(loss, [x], lambda g: [g * -(label / x)])
    label = p.cast(label, "int64")
    counted, picked = label.differs(ignore_index), p.gather(x, label, axis)
    hot = counted & p.iota(x.shape, axis).equals(label)
    loss = p.where(counted, -finite_log(picked), 0)
    loss = p.custom(loss, [x], lambda g: [p.where(hot, -1 / picked * g, 0)])
    return p.checked(loss, counted & outside(label, x.shape[axis]))


@lowers("cross_entropy_with_softmax", FLOATS)
def cross_entropy(
    x: Expr, label: Expr, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> list[Expr]:
    p.require(label.rank == x.rank)
    if not use_softmax:
        return [
            p.detach(x),
            _cross_entropy_of_probabilities(x, label, soft_label, ignore_index, axis),
        ]
    weights = softmax(x, axis)
    if soft_label:
        logs = p.log(weights)
        loss = -p.reduce(prims.SUM, label * logs, [axis])
        return [p.detach(weights), p.custom(loss, [x], lambda g: [g * (weights - label)])]
    label = p.cast(label, "int64")
    counted = label.differs(ignore_index)
    shifted = _shifted_logits(x, axis % x.rank, vectorised=True)
    hot = p.iota(x.shape, axis).equals(label)
    loss = p.log(p.reduce(prims.SUM, p.exp(shifted), [axis])) - p.reduce(
        prims.SUM, p.where(hot, shifted, 0), [axis]
    )
    loss = p.custom(
        p.where(counted, loss, 0),
        [x],
        lambda g: [p.where(counted, g * p.where(hot, weights - 1, weights), 0)],
    )
    return [p.detach(weights), p.checked(loss, counted & outside(label, x.shape[axis]))]


@lowers("identity_loss", FLOATS)
def identity_loss(x: Expr, reduction: int) -> Expr:
    p.require(reduction in (0, 1, 2))
    return (p.reduce(prims.SUM, x, range(x.rank)), mean(x, None), x)[reduction]
