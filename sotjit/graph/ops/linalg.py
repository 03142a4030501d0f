"""Matrix factorisations and solvers. Each may raise on some data, such as a singular matrix."""

from __future__ import annotations

import functools

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require

solves = functools.partial(op, fallible=True, saves="output")


@solves("inverse", FLOATS)
def square_matrices(env: ShapeEnv, x: Meta) -> Meta:
    require(len(x.shape) >= 2)
    env.same(*x.shape[-2:])
    return x


@solves("cholesky", FLOATS)
def cholesky(env: ShapeEnv, x: Meta, upper: bool) -> Meta:
    return square_matrices(env, x)
