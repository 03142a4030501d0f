"""Samples of matrix products."""

import operator

import paddle
import paddle.nn.functional as F
from ops.drawing import FLOATS
from ops.patterns import with_tensor
from paddle import _C_ops as C


def matmul(d):
    batch, (m, k, n), flips = d.shape(0, 2), (d.size() for _ in "mkn"), (d.rarely(), not d.often())
    left, right = [m, k][:: -1 if flips[0] else 1], [k, n][:: -1 if flips[1] else 1]
    x = d.tensor(batch + left if d.often() else [k])
    y = d.tensor(d.about(d.broadcasting(batch) + right if d.often() else [k]))
    return (paddle.matmul, x, y, *flips) if any(flips) or d.flag() else (operator.matmul, x, y)


def linear_v2(d):
    x = d.tensor([d.count(1, 9) for _ in range(d.whole(1, 3))])  # Eager crashes on an empty one.
    shape, transposed = [x.shape[-1], d.count(1, 9)], d.flag()
    return (
        C.linear_v2,
        x,
        d.tensor(shape[:: -1 if transposed else 1]),
        d.tensor(shape[1:]),
        transposed,
    )


EQUATIONS = """ij,jk->ik bij,bkj->kbi ij,ij->i i,j->ij ijk->ki ij,k->j ijk->kji ij-> ji bi,ik i,i
    ...ij,...jk ...i,ij->...j i...->... bik,bjk->j ii->i ij,jk,kb->ib"""


def einsum(d):
    """`paddle.einsum` spells out an ellipsis, so the op itself is called too."""
    equation = d.pick(*EQUATIONS.split())
    sizes, batch = {letter: d.size() for letter in "bijk"}, d.shape(0, 2)
    terms, xs = equation.partition("->")[0].split(","), []
    for term in terms:
        letters = term.replace("...", ".")
        parts = (d.broadcasting(batch) if a == "." else d.about([sizes[a]]) for a in letters)
        xs.append(d.tensor([n for part in parts for n in part]))
    direct = "->" in equation and len(xs) <= 2 and d.flag()
    return (
        (lambda equation, *xs: C.einsum(xs, equation)[0]) if direct else paddle.einsum,
        equation,
        *xs,
    )


SAMPLES = {
    "bmm": with_tensor(
        lambda d, x: (paddle.bmm, d.tensor(d.about([*x.shape[::2], d.size()]))), 3, 3, FLOATS
    ),
    "einsum": einsum,
    "linear": with_tensor(
        lambda d, x: (
            F.linear,
            d.tensor(d.about([x.shape[-1], n := d.size()])),
            d.maybe(d.tensor([n])),
        ),
        1,
        dtypes=FLOATS,
    ),
    "linear_v2": linear_v2,
    "matmul": matmul,
}
