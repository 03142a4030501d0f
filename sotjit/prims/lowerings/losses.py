"""Lowerings of the losses that need no softmax."""

from __future__ import annotations

import math

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import outside, pick_slices
from sotjit.prims.lowerings.registry import lowers


def _total(x: Expr) -> Expr:
    return p.reduce(prims.SUM, x, range(x.rank))


@lowers("sigmoid_cross_entropy_with_logits", FLOATS)
def logistic_loss(
    x: Expr, label: Expr, weight: Expr | None, normalize: bool, ignore_index: int
) -> Expr:
    """Lower binary cross entropy on logits. `weight` scales the term of a positive label."""
    p.require(not normalize)
    counted, tail = p.cast(label, "int32").differs(ignore_index), p.exp(-p.absolute(x))
    if weight:
        loss = (1 - label) * x + weight * (p.log(1 + tail) + p.where(x < 0, -x, 0))
        slope = p.where(x.equals(-math.inf), math.nan, 1 - label - weight * p.sigmoid(-x))
    else:
        loss, slope = p.where(x > 0, x, 0) - x * label + p.log(1 + tail), p.sigmoid(x) - label
    return p.custom(p.where(counted, loss, 0), [x], lambda g: [p.where(counted, g * slope, 0)])


@lowers("nll_loss", FLOATS)
def nll_loss(
    x: Expr, label: Expr, weight: Expr | None, ignore_index: int, reduction: str
) -> list[Expr]:
    """Lower `nll_loss`, whose second result is the sum of the weights that a mean divides by."""
    label, per_class = (
        p.reshape(label, p.resized(x.shape, 1, 1)),
        p.resized((1,) * x.rank, 1, x.shape[1]),
    )
    counted = label.differs(ignore_index)
    factor = p.gather(p.reshape(weight, per_class), label, 1) if weight else p.const(1, x.dtype)
    loss = p.where(counted, -p.gather(p.detach(x), label, 1) * factor, 0)
    total = p.const(0, x.dtype)
    if reduction != "none":
        loss, total = _total(loss), _total(p.where(counted, factor, 0))
    if reduction == "mean":
        loss = p.where(total.equals(0), loss, loss / total)

    def gradient(g: Expr) -> list[Expr]:
        slope = -g * factor / total if reduction == "mean" else -g * factor
        return [p.where(counted & p.iota(x.shape, 1).equals(label), slope, 0)]

    return [p.checked(p.custom(loss, [x], gradient), counted & outside(label, x.shape[1])), total]


@lowers("kldiv_loss", FLOATS)
def kldiv_loss(x: Expr, label: Expr, log_target: bool) -> Expr:
    if log_target:
        return p.exp(label) * (label - x)
    loss = p.where(label <= 0, 0, label * (p.log(label) - x))
    return p.custom(loss, [x], lambda g: [p.where(label <= 0, 0, -label * g)])


@lowers("log_loss", FLOATS)
def log_loss(x: Expr, label: Expr, epsilon: Number) -> Expr:
    hit, miss = x + p.single(epsilon, x), 1 - x + p.single(epsilon, x)
    loss = -(label * p.log(hit)) - (1 - label) * p.log(miss)
    return p.custom(loss, [x], lambda g: [g * ((1 - label) / miss - label / hit)])


@lowers("bce_loss", FLOATS)
def bce_loss(x: Expr, label: Expr) -> Expr:
    hit, miss = (p.maximum(p.log(each), -100) for each in (x, 1 - x))
    slope = (x - label) / p.maximum((1 - x) * x, 1e-12)
    loss = p.custom((label - 1) * miss - label * hit, [x], lambda g: [g * slope])
    return p.checked(loss, ~((x >= 0) & (x <= 1)))


@lowers("huber_loss", FLOATS)
def huber_loss(x: Expr, label: Expr, delta: Number) -> Expr:
    limit, error = p.single(delta, x), label - x
    size = p.absolute(error)
    result = p.where(size <= limit, 0.5 * error * error, limit * (size - 0.5 * limit))
    slope = p.where(size <= limit, error, p.where(error > 0, limit, -limit))
    return p.custom(result, [error], lambda g: [g * slope])


@lowers("label_smooth", FLOATS)
def label_smooth(x: Expr, prior: Expr | None, epsilon: Number) -> Expr:
    share = p.single(epsilon, x)
    if prior:
        return (1 - share) * x + share * p.reshape(prior, x.shape[-1:])
    return (1 - share) * x + share / p.size(x.shape[-1], x.dtype, x.shape)


@lowers("hsigmoid_loss", FLOATS)
def hierarchical_sigmoid(
    x: Expr,
    label: Expr,
    weight: Expr,
    bias: Expr | None,
    paths: Expr | None,
    codes: Expr | None,
    classes: int,
) -> Expr:
    """Lower `hsigmoid_loss`: a logistic loss at each node on the path to a label in a tree.

    As in Paddle, a place beyond a short path adds log(2), and the gradient ignores the clipping.
    """
    batch, width = x.shape
    if paths is None or codes is None:
        shape = batch, (classes - 1).bit_length()
        label = p.reshape(p.checked(label, outside(label, classes)), (batch, 1))
        # The tree is a heap, in which node n has the children 2n and 2n + 1.
        child = p.pointwise(prims.SHIFT_RIGHT, label + classes, p.iota(shape, 1))
        paths, codes = p.pointwise(prims.SHIFT_RIGHT, child, 1) - 1, child & 1
    on_path = p.scan(p.cast(paths < 0, "int64"), 1).equals(0)
    nodes = p.where(on_path, paths, 0)
    rows = p.reshape(pick_slices(weight, nodes, 0, wrap=False), (*paths.shape, width))
    counts, x = p.reshape(on_path, (*paths.shape, 1)), p.reshape(x, (batch, 1, width))
    terms = p.where(counts, rows, 0) * p.where(counts, x, 0)  # So that no NaN spreads to node 0.
    logits = p.reshape(p.reduce(prims.SUM, terms, [2]), paths.shape)
    if bias is not None:
        picked = pick_slices(p.reshape(bias, (bias.count,)), nodes, 0, wrap=False)
        logits += p.where(on_path, p.reshape(picked, paths.shape), 0)
    logits = p.standing_for(p.clamp(logits, -40, 40), logits)
    losses = p.log(1 + p.exp(logits)) - p.where(on_path & codes.differs(0), logits, 0)
    return p.reduce(prims.SUM, losses, [1])
