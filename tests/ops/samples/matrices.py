"""Samples of the products other than `matmul`, and of the ops on diagonals."""

import paddle
import paddle.nn.functional as F
from ops.drawing import ANY, FLOATS, NUMBERS
from ops.patterns import all_tracked, of_a_copy, with_tensor


def added_product(function, batches):
    def draw(d):
        *batch, m, k, n = (d.size() for _ in range(3 + batches))
        base = d.pick([*batch, m, n], [*batch, m, n], [*batch, 1, n], [*batch, 1, n][1:])
        operands = d.tensor(d.about(base)), d.tensor([*batch, m, k]), d.tensor([*batch, k, n])
        operands[0].grad = True  # Otherwise eager's backward pass may crash.
        return function, *operands, float(d.number()), float(d.number())

    return draw


def multi_dot(d):
    sizes = [d.size() for _ in range(d.whole(3, 6))]
    shapes = [list(pair) for pair in zip(sizes, sizes[1:])]
    shapes[0], shapes[-1] = shapes[0][not d.often() :], shapes[-1][: 1 + d.often()]
    return paddle.linalg.multi_dot, [d.tensor(shape, low=-1, high=1) for shape in shapes]


def bilinear(d):
    rows, m, n, outputs = (d.size() for _ in range(4))
    shapes = [rows, m], [rows, n], d.about([outputs, m, n])
    x, y, weight = (d.tensor(shape, low=-2, high=2) for shape in shapes)
    return F.bilinear, x, y, weight, d.maybe(d.tensor([1, outputs]))


def cross(d):
    shape = d.shape(0, 2)
    shape.insert(axis := d.whole(0, len(shape)), 3 + d.rarely())
    x, y = d.tensor(shape, NUMBERS), d.tensor(d.about(shape), NUMBERS)
    return paddle.cross, x, y, d.pick(9, axis, axis - len(shape))


def two_axes(d, rank):
    return [axis - rank * d.flag() for axis in d.form.sample(range(rank), 2)]


def fill_diagonal_tensor(d, x):
    offset, axes = d.whole(-1, 1), d.form.sample(range(x.ndim), 2)
    x.data = x.data if x.data.size else x.data.sum(keepdims=True)  # Eager crashes on an empty one.
    offset *= min(x.shape) > 1
    dtypes = (x.data.dtype.name,)  # Eager crashes on any other.
    y = d.tensor(list(x.data.diagonal(offset, *axes).shape), dtypes)
    return paddle.Tensor.fill_diagonal_tensor, y, offset, *axes


def triangle_indices(function):
    return lambda d: (function, d.count(1, 6), d.count(1, 6), d.whole(-2, 2))


SAMPLES = {
    "addmm": added_product(paddle.addmm, 0),
    "baddbmm": added_product(paddle.baddbmm, 1),
    "bilinear": bilinear,
    "cross": all_tracked(cross),
    "diag": with_tensor(lambda d, x: (paddle.diag, d.whole(-2, 2), d.pick(0, 0, 3)), 1, 2, NUMBERS),
    "diag_embed": with_tensor(
        lambda d, x: (paddle.diag_embed, d.whole(-2, 2), *two_axes(d, x.ndim + 1)), 1, 3, NUMBERS
    ),
    "dot": with_tensor(
        lambda d, x: (paddle.dot, d.tensor(d.about(x.shape), NUMBERS)), 1, 2, NUMBERS
    ),
    "fill_diagonal": with_tensor(
        lambda d, x: (
            of_a_copy(paddle.Tensor.fill_diagonal_),
            d.number(),
            d.whole(-1, 1),
            d.flag(),
        ),
        2,
        2,
        ANY,
    ),
    "fill_diagonal_tensor": with_tensor(fill_diagonal_tensor, 2, 4, NUMBERS),
    "kron": with_tensor(
        lambda d, x: (paddle.kron, d.tensor(d.shape(0, 2), NUMBERS)), 0, 3, NUMBERS
    ),
    "multi_dot": all_tracked(multi_dot),
    "mv": with_tensor(lambda d, x: (paddle.mv, d.tensor(d.about(x.shape[1:]))), 2, 2, FLOATS),
    "trace": with_tensor(
        lambda d, x: (paddle.trace, d.whole(-2, 2), *two_axes(d, x.ndim)), 2, 4, NUMBERS
    ),
    "tril_indices": triangle_indices(paddle.tril_indices),
    "triu_indices": triangle_indices(paddle.triu_indices),
}
