"""`paddle.assign` into an existing tensor is a write in the graph."""

import paddle
import pytest
from support.tracing import check

BACKENDS = pytest.mark.parametrize("backend", ["eager", "native"])


def assigns(x, out):
    return paddle.assign(x, out) is out, out.clone(), out.stop_gradient


def tracked(x):
    x.stop_gradient = False
    return x


@BACKENDS
@pytest.mark.parametrize("shape", [[], [2, 3]])
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_it_needs_no_break(shape, dtype, backend):
    check(assigns, paddle.ones(shape, dtype), paddle.zeros(shape, dtype), backend=backend)


@BACKENDS
def test_it_writes_through_views_that_overlap(backend):
    def shifts(x):
        paddle.assign(x[:-1], x[1:])
        paddle.assign(x * 2, x.T)
        return x + 1

    check(shifts, paddle.arange(9.0).reshape([3, 3]), backend=backend)


@BACKENDS
@pytest.mark.parametrize("out_is_tracked", [False, True])
def test_without_gradients_it_keeps_the_flag(out_is_tracked, backend):
    out = tracked(paddle.zeros([3])) if out_is_tracked else paddle.zeros([3])
    with paddle.no_grad():
        check(assigns, tracked(paddle.ones([3])), out, backend=backend)


@BACKENDS
def test_without_gradients_it_keeps_the_history(backend):
    def gradient(x):
        y = x * 3
        with paddle.no_grad():
            paddle.assign(x * x, y)
        return paddle.grad((y * y).sum(), x)

    check(gradient, tracked(paddle.arange(3.0)), breaks=1, backend=backend)


@pytest.mark.parametrize(
    "make",
    [
        lambda: paddle.ones([1]),
        lambda: paddle.ones([3], "int32"),
        lambda: tracked(paddle.ones([3])),
    ],
)
def test_a_new_shape_or_dtype_or_history_is_left_to_paddle(make):
    check(lambda x: assigns(x, paddle.zeros([3])), make(), graphs=2, breaks=1)
