"""Matrix factorisations and solvers. Each may raise on some data, such as a singular matrix."""

from __future__ import annotations

import functools
from typing import Literal

from sotjit.graph.dtypes import FLOATS, UNDEFINED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.sizes import Shape, Size, product

solves = functools.partial(op, fallible=True, saves="inputs outputs", static=False)


def _matrices(env: ShapeEnv, x: Meta) -> tuple[Shape, Size, Size, Size]:
    """The batch shape of `x`, its rows, its columns, and the lesser of those two."""
    require(len(x.shape) >= 2)
    rows, columns = x.shape[-2:]
    return x.shape[:-2], rows, columns, rows if env.holds("le", rows, columns) else columns


@solves("inverse", FLOATS, saves="output", static=True)
def square_matrices(env: ShapeEnv, x: Meta) -> Meta:
    require(len(x.shape) >= 2)
    env.same(*x.shape[-2:])
    return x


@solves("cholesky", FLOATS, saves="output", static=True)
def cholesky(env: ShapeEnv, x: Meta, upper: bool) -> Meta:
    return square_matrices(env, x)


@solves("matrix_power", FLOATS, overrides=lambda p: {"fallible": p["n"] not in range(2**31)})
def matrix_power(env: ShapeEnv, x: Meta, n: int) -> Meta:
    return square_matrices(env, x)


@solves("det", FLOATS, fallible=False)
def det(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, square_matrices(env, x).shape[:-2])


@solves("slogdet", FLOATS, fallible=False)
def slogdet(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, (2, *det(env, x).shape))


@solves("slogdet_v2", FLOATS, fallible=False)
def slogdet_pair(env: ShapeEnv, x: Meta) -> tuple[Meta, Meta]:
    return det(env, x), det(env, x)


def _solution(env: ShapeEnv, matrix: Meta, sides: Meta) -> Meta:
    require(len(sides.shape) >= 2)
    env.expect_alike(matrix, sides)
    order = env.same(square_matrices(env, matrix).shape[-1], sides.shape[-2])
    batch = env.broadcast(matrix.shape[:-2], sides.shape[:-2])
    return shaped(sides, (*batch, order, sides.shape[-1]))


@solves("solve", FLOATS)
def solve(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    """Shape rule of `solve`. `y` holds vectors if it is 1-d or has the shape of x[..., 0]."""
    is_vector = len(y.shape) == 1 or (
        len(y.shape) == len(x.shape) - 1
        and all(env.holds("eq", *sizes) for sizes in zip(x.shape, y.shape))
    )
    if is_vector:
        return shaped(y, _solution(env, x, shaped(y, (*y.shape, 1))).shape[:-1])
    return _solution(env, x, y)


@solves("triangular_solve", FLOATS, fallible=False)
def triangular_solve(
    env: ShapeEnv, x: Meta, y: Meta, upper: bool, transpose: bool, unit_diagonal: bool
) -> Meta:
    return _solution(env, x, y)


@solves("cholesky_solve", FLOATS, fallible=False)
def cholesky_solve(env: ShapeEnv, x: Meta, factor: Meta, upper: bool) -> Meta:
    return _solution(env, factor, x)


@solves("lu_solve", ())
def lu_solve(env: ShapeEnv, x: Meta, factors: Meta, pivots: Meta, transpose: str) -> Meta:
    return _solution(env, factors, x)


@solves("lu", FLOATS)
def lu(env: ShapeEnv, x: Meta, pivot: Literal[True]) -> tuple[Meta, Meta, Meta]:
    batch, _, _, rank = _matrices(env, x)
    return x, shaped(x, (*batch, rank), "int32"), shaped(x, batch, "int32")


@solves("lu_unpack", ())
def lu_unpack(
    env: ShapeEnv, x: Meta, pivots: Meta, factors: Literal[True], permutation: Literal[True]
) -> list[Meta]:
    batch, rows, columns, rank = _matrices(env, x)
    return [shaped(x, batch + each) for each in ((rows, rows), (rows, rank), (rank, columns))]


@solves("qr", FLOATS)
def qr(env: ShapeEnv, x: Meta, mode: Literal["reduced", "complete", "r"]) -> tuple[Meta, Meta]:
    batch, rows, columns, rank = _matrices(env, x)
    inner = rows if mode == "complete" else rank
    env.expect(mode != "r")
    q = shaped(x, (), UNDEFINED) if mode == "r" else shaped(x, (*batch, rows, inner))
    return q, shaped(x, (*batch, inner, columns))


@solves("svd", FLOATS)
def svd(env: ShapeEnv, x: Meta, full_matrices: bool) -> tuple[Meta, Meta, Meta]:
    batch, rows, columns, rank = _matrices(env, x)
    left = shaped(x, (*batch, rows, rows if full_matrices else rank))
    right = shaped(x, (*batch, columns if full_matrices else rank, columns))
    return left, shaped(x, (*batch, rank)), right


@solves("svdvals", FLOATS, saves="inputs")
def singular_values(env: ShapeEnv, x: Meta) -> Meta:
    """Shape rule of `svdvals`, whose kernel joins the batch axes into one."""
    batch, _, _, rank = _matrices(env, x)
    return shaped(x, (product(batch), rank) if batch else (rank,))


@solves("eigh", FLOATS, saves="outputs")
def eigh(env: ShapeEnv, x: Meta, triangle: Literal["L", "U"]) -> tuple[Meta, Meta]:
    return shaped(x, square_matrices(env, x).shape[:-1]), x


@solves("eigvalsh", (), saves="outputs")
def eigvalsh(
    env: ShapeEnv, x: Meta, triangle: Literal["L", "U"], values_only: bool
) -> tuple[Meta, Meta]:
    """Shape rule of `eigvalsh`. The second result has the eigenvectors, for the gradient."""
    return eigh(env, x, triangle)[0], shaped(x, (), UNDEFINED) if values_only else x


@solves("eig", (), saves="outputs")
def eig(env: ShapeEnv, x: Meta) -> tuple[Meta, Meta]:
    return eigh(env, x, "L")


@solves("eigvals", (), gradient="")
def eigvals(env: ShapeEnv, x: Meta) -> Meta:
    return eig(env, x)[0]


def _ranks(x: Meta) -> Meta:
    require(len(x.shape) >= 2)
    return shaped(x, x.shape[:-2], "int64")


@solves("matrix_rank", (), gradient="")
def matrix_rank(env: ShapeEnv, x: Meta, tol: float, by_default: bool, hermitian: bool) -> Meta:
    return _ranks(x)


@solves("matrix_rank_tol", (), gradient="")
def rank_by_tolerance(env: ShapeEnv, x: Meta, tol: Meta, by_default: bool, hermitian: bool) -> Meta:
    return shaped(x, env.broadcast(_ranks(x).shape, tol.shape), "int64")


@solves("matrix_rank_atol_rtol", (), gradient="")
def rank_by_tolerances(
    env: ShapeEnv, x: Meta, atol: Meta, rtol: Meta | None, hermitian: bool
) -> Meta:
    shapes = (each.shape for each in (_ranks(x), atol, rtol or atol))
    return shaped(x, env.broadcast(*shapes), "int64")
