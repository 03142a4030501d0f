"""Normalisation, recurrence and losses."""

from __future__ import annotations

import functools
from typing import Any, Literal

from sotjit.graph.dtypes import FLOATS, INTEGERS, UNDEFINED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.reductions import of_extremes
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, axis_of, replaced, require, shaped
from sotjit.graph.schema import Params, Splits
from sotjit.graph.sizes import Number, Size, product

Format = Literal["NCHW", "NHWC"]


def _require_vectors(env: ShapeEnv, x: Meta, length: Size, *vectors: Meta | None) -> None:
    env.expect_alike(x, *vectors)
    for vector in filter(None, vectors):
        env.same_shape(vector.shape, (length,))


def _channels(env: ShapeEnv, x: Meta, data_format: str) -> int:
    require(2 <= len(x.shape) <= 5)
    return env.specialise(x.shape[1 if data_format[1] == "C" else -1])


@op("layer_norm", FLOATS, saves="x scale")
def layer_norm(
    env: ShapeEnv,
    x: Meta,
    scale: Meta | None,
    bias: Meta | None,
    epsilon: Number,
    begin_norm_axis: int,
) -> Meta:
    require(0 < begin_norm_axis < len(x.shape))
    env.expect(env.holds("ge", epsilon, 0) and env.holds("le", epsilon, 1e-3))
    _require_vectors(env, x, product(x.shape[begin_norm_axis:]), scale, bias)
    return x


@op(
    "instance_norm",
    FLOATS,
    saves="x scale",
    overrides=lambda p: {"static": bool(p["scale"] and p["bias"])},
)
def instance_norm(
    env: ShapeEnv, x: Meta, scale: Meta | None, bias: Meta | None, epsilon: Number
) -> Meta:
    _require_vectors(env, x, _channels(env, x, "NCHW"), scale, bias)
    return x


@op("group_norm", FLOATS, saves="inputs output")
def group_norm(
    env: ShapeEnv,
    x: Meta,
    scale: Meta | None,
    bias: Meta | None,
    epsilon: Number,
    groups: int,
    data_format: Format,
) -> Meta:
    channels = _channels(env, x, data_format)
    require(groups > 0 and channels % groups == 0)
    _require_vectors(env, x, channels, scale, bias)
    return x


def _statistics(p: Params) -> dict[str, str]:
    fixed = p["use_global_stats"] or (p["is_test"] and not p["trainable_statistics"])
    return {} if fixed else {"updates": "mean variance"}


@op("batch_norm", FLOATS, gradient="x scale bias", overrides=_statistics)
def batch_norm(
    env: ShapeEnv,
    x: Meta,
    mean: Meta,
    variance: Meta,
    scale: Meta | None,
    bias: Meta | None,
    is_test: bool,
    momentum: Number,
    epsilon: Number,
    data_format: Format,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> tuple[Meta, ...]:
    """Shape rule of `batch_norm`.

    After the output come the new running mean and variance, the batch's mean and variance, and a
    workspace.
    """
    _require_vectors(env, x, _channels(env, x, data_format), mean, variance, scale, bias)
    env.expect(mean.stop_gradient and variance.stop_gradient)
    return x, mean, mean, mean, mean, shaped(x, (), UNDEFINED)


@op("prelu", FLOATS)
def prelu(
    env: ShapeEnv, x: Meta, alpha: Meta, data_format: Format, mode: Literal["all", "channel"]
) -> Meta:
    env.expect_alike(x, alpha)
    env.same(product(alpha.shape), 1 if mode == "all" else _channels(env, x, data_format))
    return x


def _drops(p: Params) -> dict[str, Any]:
    draws = p["p"] != 0 and p["layers"] != 1 and not p["is_test"]
    return {"random": draws, "fallible": p["lengths"] is not None}


_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


@op(
    "rnn", FLOATS, saves="inputs output", gradient="x state weights", static=False, overrides=_drops
)
def rnn(
    env: ShapeEnv,
    x: Meta,
    state: list[Meta],
    weights: list[Meta],
    lengths: Meta | None,
    dropout_state: Meta | None,
    p: float,
    bidirectional: bool,
    input_size: int,
    hidden_size: int,
    layers: int,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    seed: int,
    is_test: bool,
) -> tuple[Meta, Meta, list[Meta]]:
    """Shape rule of the op behind `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`.

    `weights` has two matrices for each layer and direction, and then all their biases.
    """
    directions, gates = 1 + bidirectional, _GATES[mode] * hidden_size
    cells = layers * directions
    require(len(x.shape) == 3 and len(state) == 1 + (mode == "LSTM") and len(weights) == 4 * cells)
    steps, batch, width = x.shape
    env.same(width, input_size)
    env.expect_alike(x, *state, *weights)
    for part in state:
        env.same_shape(part.shape, (cells, batch, hidden_size))
    for cell in range(cells):
        fed = input_size if cell < directions else hidden_size * directions
        env.same_shape(weights[2 * cell].shape, (gates, fed))
        env.same_shape(weights[2 * cell + 1].shape, (gates, hidden_size))
    _require_vectors(env, x, gates, *weights[2 * cells :])
    if lengths:
        env.same_shape(lengths.shape, (batch,))
        env.expect_index(lengths)
    return shaped(x, (steps, batch, hidden_size * directions)), shaped(x, (), UNDEFINED), state


by_element = functools.partial(op, splits=Splits.POINTWISE)


@by_element("bce_loss", FLOATS, gradient="x", fallible=True)
def bce_loss(env: ShapeEnv, x: Meta, label: Meta) -> Meta:
    env.expect_alike(x, label)
    return shaped(x, env.same_shape(x.shape, label.shape))


@by_element("huber_loss", FLOATS, saves="")
def huber_loss(env: ShapeEnv, x: Meta, label: Meta, delta: Number) -> Meta:
    return bce_loss(env, x, label)


@by_element("log_loss", ("float32",), gradient="x")
def log_loss(env: ShapeEnv, x: Meta, label: Meta, epsilon: Number) -> Meta:
    require(x.shape[1:] == (1,))
    return bce_loss(env, x, label)


@by_element("kldiv_loss", FLOATS, saves="label", gradient="x", static=False)
def kldiv_loss(
    env: ShapeEnv, x: Meta, label: Meta, reduction: Literal["none"], log_target: bool
) -> Meta:
    return bce_loss(env, x, label)


@by_element("sigmoid_cross_entropy_with_logits", FLOATS, gradient="x")
def logistic_loss(
    env: ShapeEnv, x: Meta, label: Meta, weight: Meta | None, normalize: bool, ignore_index: int
) -> Meta:
    return bce_loss(env, bce_loss(env, x, label), weight or x)


@op("nll_loss", FLOATS, gradient="x", fallible=True, static=False)
def nll_loss(
    env: ShapeEnv,
    x: Meta,
    label: Meta,
    weight: Meta | None,
    ignore_index: int,
    reduction: Literal["none", "mean", "sum"],
) -> tuple[Meta, Meta]:
    """Shape rule of `nll_loss`, which returns the loss and the sum of the labels' weights."""
    require(len(x.shape) in (2, 4) and label.dtype == "int64")
    shape = env.same_shape(label.shape, replaced(x.shape, 1))
    _require_vectors(env, x, x.shape[1], weight)
    return shaped(x, shape if reduction == "none" else ()), shaped(x, ())


@op("dist", FLOATS, saves="inputs output", overrides=of_extremes)
def dist(env: ShapeEnv, x: Meta, y: Meta, order: float) -> Meta:
    env.expect_alike(x, y)
    env.broadcast(x.shape, y.shape)
    return shaped(x, ())


@op("label_smooth", FLOATS, saves="", gradient="x")
def label_smooth(env: ShapeEnv, x: Meta, prior: Meta | None, epsilon: Number) -> Meta:
    require(x.shape)
    env.expect_alike(x, prior)
    env.same(product(prior.shape) if prior else x.shape[-1], x.shape[-1])
    return x


@op(
    "warpctc",
    FLOATS,
    saves="",
    unsaved="label label_lengths",
    gradient="x",
    fallible=True,
    static=False,
)
def ctc_loss(
    env: ShapeEnv,
    x: Meta,
    label: Meta,
    lengths: Meta,
    label_lengths: Meta,
    blank: int,
    norm_by_times: bool,
) -> Meta:
    require(len(x.shape) == 3 and len(label.shape) == 2)
    _, batch, classes = x.shape
    require(blank >= 0 and env.holds("lt", blank, classes))
    env.same_shape(lengths.shape, label_lengths.shape, label.shape[:1], (batch,))
    env.expect(label.dtype == "int32" and lengths.dtype == label_lengths.dtype == "int64")
    return shaped(x, (batch, 1))


@op(
    "cross_entropy_with_softmax",
    FLOATS,
    saves="output label",
    gradient="x",
    fallible=True,
    splits=Splits.SOFTMAX,
)
def cross_entropy(
    env: ShapeEnv,
    x: Meta,
    label: Meta,
    soft_label: bool,
    use_softmax: bool,
    numeric_stable_mode: bool,
    ignore_index: int,
    axis: int,
) -> tuple[Meta, Meta]:
    """Shape rule of `cross_entropy_with_softmax`, which returns the softmax and the loss."""
    loss = replaced(x.shape, axis, 1)
    env.same_shape(label.shape, x.shape if soft_label else loss)
    env.expect(label.dtype == x.dtype if soft_label else label.dtype in INTEGERS)
    env.expect(numeric_stable_mode or axis_of(axis, len(loss)) == len(loss) - 1)
    return x, shaped(x, loss)
