"""The ops of `paddle.geometric`: message passing along a graph's edges, and segment reductions."""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

from sotjit.graph.dtypes import NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.sizes import Shape, Size

Reduce: TypeAlias = Literal["SUM", "MEAN", "MAX", "MIN"]
Message: TypeAlias = Literal["ADD", "MUL"]

on_edges = functools.partial(op, dtypes=NUMBERS, fallible=True, static=False)


def _edge_count(env: ShapeEnv, source: Meta, target: Meta) -> Size:
    env.expect_index(source)
    env.expect_alike(source, target)
    require(len(source.shape) == 1)
    return env.same_shape(source.shape, target.shape)[0]


def _message_shape(env: ShapeEnv, x: Meta, y: Meta) -> Shape:
    require(len(x.shape) == len(y.shape) > 1)
    env.expect_alike(x, y)
    return env.broadcast(x.shape[1:], y.shape[1:])


@on_edges("send_u_recv", gradient="x", saves="inputs output")
def send_u_recv(
    env: ShapeEnv, x: Meta, source: Meta, target: Meta, reduce: Reduce, out_size: list[Size]
) -> Meta:
    _edge_count(env, source, target)
    require(x.shape and len(out_size) == 1)
    return shaped(x, (out_size[0] if env.holds("gt", out_size[0], 0) else x.shape[0], *x.shape[1:]))


@on_edges("send_ue_recv", gradient="x y", saves="inputs output")
def send_ue_recv(
    env: ShapeEnv,
    x: Meta,
    y: Meta,
    source: Meta,
    target: Meta,
    message: Message,
    reduce: Reduce,
    out_size: list[Size],
) -> Meta:
    row = _message_shape(env, x, y)
    env.same(y.shape[0], _edge_count(env, source, target))
    return shaped(x, (send_u_recv(env, x, source, target, reduce, out_size).shape[0], *row))


@on_edges("send_uv", gradient="x y")
def send_uv(env: ShapeEnv, x: Meta, y: Meta, source: Meta, target: Meta, message: Message) -> Meta:
    return shaped(x, (_edge_count(env, source, target), *_message_shape(env, x, y)))


@on_edges(
    "segment_pool",
    gradient="x",
    saves="inputs output",
    sized_by_data=True,
    measure=lambda ids: [ids.item(ids.shape[0] - 1) + 1],
)
def segment_pool(env: ShapeEnv, x: Meta, ids: Meta, reduce: Reduce) -> Meta:
    env.expect_index(ids)
    env.same_shape(ids.shape, x.shape[:1])
    require(x.shape)
    return shaped(x, (None, *x.shape[1:]))
