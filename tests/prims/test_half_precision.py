"""Ops on float16 and bfloat16 tensors are native wherever eager can run them."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sotjit

HALVES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def both(function, *args):
    """The native results and eager's, after checking that no op stayed eager."""
    try:
        expected = function(*args)
    except RuntimeError:
        pytest.skip("this version of Paddle lacks one of these kernels")
    report = sotjit.explain(sotjit.symbolic_translate(function, backend="native"), *args)
    assert (len(report.graphs), len(report.breaks)) == (1, 0)
    assert ", 0 eager" in str(report)
    assert [x.dtype for x in report.result] == [x.dtype for x in expected]
    return report.result, expected


def numbers(x):
    return x.astype("float32").numpy()


@HALVES
def test_arithmetic_rounds_as_eagers_does(dtype):
    def arithmetic(x, h, w):
        promoted = x * w, w - x, x + w, x / w
        scaled = h * 0.3, h + 0.3, 0.3 - h, h - 1001, h / 0.3, -h, h.scale(0.3, 0.7)
        moved = paddle.stack(h.unbind(0)[::-1]), paddle.concat(h.split(2, 1))
        return *promoted, *scaled, *moved, *((h * w, h - w) if dtype == "bfloat16" else ())

    x = paddle.randn([5, 12])
    x[0, :6] = paddle.to_tensor([0.0, -0.0, np.inf, np.nan, 1e-40, 7e4])
    for actual, expected in zip(*both(arithmetic, x, x.astype(dtype), x[1].astype(dtype))):
        np.testing.assert_array_equal(numbers(actual), numbers(expected))


@HALVES
def test_a_model_with_half_parameters_is_one_native_graph(dtype):
    shapes = [9, 8], [8, 8, 3, 3], [8], [8, 5], [5]
    table, kernel, gain, weight, bias = (paddle.randn(each).astype(dtype) for each in shapes)

    def model(ids):
        x = F.embedding(ids, table).astype("float32").transpose([0, 3, 1, 2])
        x = F.conv2d(x, kernel.astype("float32")).transpose([0, 2, 3, 1])
        return [(x * gain) @ weight + bias]

    ((actual,), (expected,)) = both(model, paddle.randint(0, 9, [2, 6, 7]))
    np.testing.assert_allclose(numbers(actual), numbers(expected), 1e-4, 1e-4)


@HALVES
@pytest.mark.parametrize("trains_weight", [False, True])
def test_gradients_are_eagers(dtype, trains_weight):
    def gradients(decorate):
        paddle.seed(0)
        x, w = paddle.randn([3, 4]), paddle.randn([4]).astype(dtype)
        x.stop_gradient, w.stop_gradient = False, not trains_weight
        decorate(lambda x, w: ((x * w + w) / w).square().sum() + (x @ w).sum())(x, w).backward()
        return [x.grad, w.grad] if trains_weight else [x.grad]

    native = sotjit.symbolic_translate(backend="native")
    for actual, expected in zip(gradients(native), gradients(lambda f: f)):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(numbers(actual), numbers(expected), 1e-2, 1e-2)


def test_an_op_that_eager_lacks_still_raises():
    h = paddle.ones([4]).astype("float16")
    with pytest.raises(RuntimeError):
        sotjit.symbolic_translate(lambda h: h * h, backend="native")(h)
