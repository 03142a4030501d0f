"""The `lanewise_matmul` primitive: a batch of matrix products whose batch axis comes last.

A spectral layer has a small matrix for each frequency, as in `einsum("bix,iox->box")`. A GEMM would
have to gather each matrix from far-apart elements. Here a vector holds one element of many matrices
instead, so nothing is transposed.
"""

from __future__ import annotations

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind, Primitive

LEAST_BATCH = 8  # With fewer matrices, most of each vector would be empty.

# (a, b), with the axes rows, depth and batch, and depth, columns and batch.
LANEWISE_MATMUL = Primitive(
    "lanewise_matmul",
    Kind.COMPOUND,
    2,
    FLOATS,
    shapes_fit=lambda _, out, a, b: a[1:] == (b[0], b[2]) and out == (a[0], *b[1:]),
)


def matmul(a: Expr, b: Expr) -> Expr:
    return Expr(LANEWISE_MATMUL, (a, b), (a.shape[0], *b.shape[1:]), a.dtype)


def _transposed(x: Expr) -> Expr:
    return p.permute(x, (1, 0, 2))


autodiff.RULES[LANEWISE_MATMUL] = lambda g, out, a, b: [
    matmul(g, _transposed(b)),
    matmul(_transposed(a), g),
]
