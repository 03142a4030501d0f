"""Samples of matrix factorisations and solvers."""

import numpy as np
import paddle
from ops.drawing import Operand
from paddle import _C_ops as C
from paddle import linalg


def order(d):
    """Now and then beyond the columns that a kernel holds in registers."""
    return d.size() if d.often() else d.count(60, 70)


def definite(d, size=None):
    """Positive definite matrices, or rarely zeros."""
    size = order(d) if size is None else size
    x = d.tensor([*d.shape(0, 2), size, size], low=-1, high=1)
    square = x.data @ x.data.swapaxes(-1, -2) / max(size, 1) ** 0.5
    x.data = (square + np.eye(size, dtype=x.data.dtype)) * (not d.rarely())
    return x


def lopsided(d, x):
    """With another triangle than the one opposite, of which an op may read only one."""
    x.data = x.data + np.triu(x.data, 1) * x.data.dtype.type(d.pick(0, 0.05))
    return x


def regular(d):
    """Well-conditioned matrices whose rows need pivoting."""
    x = lopsided(d, definite(d))
    x.data = x.data[..., d.data.permutation(x.shape[-1]), :] * x.data.dtype.type(0.5)
    return x


def sides(d, x):
    """Eager's gradients are uninitialised if only axes of size 1 are added by broadcasting."""
    batch = d.broadcasting(x.shape[:-2])
    batch = [1] * (x.ndim - 2 - len(batch)) + batch
    return d.tensor([*batch, x.shape[-1], order(d)], low=-2, high=2)


def solve(d):
    x = regular(d)
    vectors = d.tensor(d.pick(x.shape[-1:], x.shape[:-1]), low=-2, high=2)
    y = d.pick(vectors, sides(d, x), sides(d, x))
    x.grad = y.grad  # Otherwise eager's backward pass crashes.
    return linalg.solve, x, y


def triangular_solve(d):
    x = lopsided(d, definite(d))
    y = sides(d, x)
    x.grad &= y.grad  # Otherwise eager's comes from memory that it has not initialised.
    if unit := d.flag():
        x.data = x.data / x.data.dtype.type(max(x.shape[-1], 1))
    return linalg.triangular_solve, x, y, d.flag(), d.flag(), unit


def cholesky_solve(d):
    x = lopsided(d, definite(d))
    y = sides(d, x)
    x.grad = y.grad  # Otherwise eager's backward pass crashes.
    return linalg.cholesky_solve, y, x, d.flag()


def matrices(d):
    return d.tensor([*d.shape(0, 2), d.count(2, 6), d.count(2, 6)], low=-2, high=2)


def small(d):
    return definite(d, d.count(2, 6))


def untracked(x):
    return Operand(x.data, False, x.layout)


SAMPLES = {
    "cholesky": lambda d: (linalg.cholesky, lopsided(d, definite(d)), d.flag()),
    "cholesky_solve": cholesky_solve,
    "det": lambda d: (linalg.det, regular(d)),
    "eig": lambda d: (lambda x: [y.abs() for y in linalg.eig(x)], untracked(small(d))),
    "eigh": lambda d: (linalg.eigh, small(d), d.pick("L", "U")),
    "eigvals": lambda d: (lambda x: linalg.eigvals(x).abs(), small(d)),
    "eigvalsh": lambda d: (linalg.eigvalsh, small(d), d.pick("L", "U")),
    "inverse": lambda d: (paddle.inverse, regular(d)),
    "lu": lambda d: (linalg.lu, matrices(d), True, d.flag()),
    "lu_solve": lambda d: (
        lambda x, y: linalg.lu_solve(y, *linalg.lu(x)),
        x := untracked(small(d)),
        d.tensor([*x.shape[:-1], d.count(1, 4)], grad=False),
    ),
    "lu_unpack": lambda d: (lambda x: linalg.lu_unpack(*linalg.lu(x)), untracked(matrices(d))),
    "matrix_power": lambda d: (linalg.matrix_power, regular(d), d.whole(-3, 6)),
    "matrix_rank": lambda d: (linalg.matrix_rank, matrices(d), d.pick(None, 0.5)),
    "matrix_rank_atol_rtol": lambda d: (
        lambda x: linalg.matrix_rank(x, atol=0.5, rtol=0.1),
        matrices(d),
    ),
    "matrix_rank_tol": lambda d: (
        linalg.matrix_rank,
        x := matrices(d),
        d.tensor(x.shape[:-2] or [1], low=0, high=1),
    ),
    "qr": lambda d: (linalg.qr, matrices(d), d.pick("reduced", "reduced", "complete", "r")),
    "slogdet": lambda d: (linalg.slogdet, regular(d)),
    "slogdet_v2": lambda d: (C.slogdet_v2, regular(d)),
    "solve": solve,
    "svd": lambda d: (linalg.svd, matrices(d), d.flag()),
    "svdvals": lambda d: (linalg.svdvals, matrices(d)),
    "triangular_solve": triangular_solve,
}
