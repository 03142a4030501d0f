"""`set_value` and optimizers change a tensor unnoticed, and a backward pass reads it anew."""

import paddle
import paddle.nn.functional as F
import pytest
from support.eager_ops import eager_op
from support.native_comparison import assert_close, floats, native, tensors

import sotjit

SQUARE, IMAGE, CHANNELS, GRID = (4, 4), (2, 4, 9, 9), (4,), (2, 3, 3, 2)


def fixed_statistics(scale, x, bias):
    return F.batch_norm(x, paddle.zeros([4]), paddle.full([4], 2.0), scale, bias)


def view_in_two_segments(w, x):
    view = w.T
    return view @ eager_op(view @ x)


# The first operand is the one that is overwritten.
CASES = {
    "tan": (lambda x: x.tan(), [SQUARE]),
    "exponent": (lambda y, x: x.exp() ** y, [SQUARE, SQUARE]),
    "exponent of a number": (lambda y: 2**y, [SQUARE]),
    "grid": (lambda grid, x: F.grid_sample(x + 1, grid), [GRID, IMAGE]),
    "group scale": (lambda w, x, b: F.group_norm(x, 2, 1e-5, w, b), [CHANNELS, IMAGE, CHANNELS]),
    "group bias": (lambda b, x, w: F.group_norm(x, 2, 1e-5, w, b), [CHANNELS, IMAGE, CHANNELS]),
    "batch scale": (fixed_statistics, [CHANNELS, IMAGE, CHANNELS]),
    "view for an eager op": (lambda w: eager_op(w.reshape([2, 8])), [SQUARE]),
    "view in two segments": (view_in_two_segments, [SQUARE, SQUARE]),
    "copied and kept": (lambda w, x: x * w.T + paddle.erf(w.T), [SQUARE, SQUARE]),
}


def compare(function, shapes, between):
    def gradients(version):
        operands = tensors([floats(*x, seed=k) / 2 for k, x in enumerate(shapes)], grad=True)
        result = between(version, *operands)
        operands[0].set_value(operands[0] * 0.7 + 0.1)
        result.backward(paddle.to_tensor(floats(*result.shape, seed=9)))
        return [None if x.grad is None else x.grad.numpy() for x in operands]

    sotjit.reset()
    assert_close(gradients(native(function)), gradients(function), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_reads_what_eagers_reads(name):
    compare(*CASES[name], lambda version, *operands: version(*operands))
    assert sotjit.stats().native_ops > 0 or name == "view for an eager op"


@pytest.mark.parametrize("is_buffer", [True, False])
def test_attention_to_an_input_keeps_its_weights(is_buffer):
    def attend(version, keys, queries, values):
        keys.stop_gradient = is_buffer
        return version(keys, queries, values)

    compare(lambda k, q, v: F.softmax(q @ k.T) @ v, [SQUARE] * 3, attend)
    assert sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("function", [lambda x: x.log(), lambda x: F.elu(x)])
def test_a_second_gradient_reads_the_operand_and_not_the_result(function):
    def slope(version, x):
        result = version(x)
        result.register_hook(lambda gradient: gradient * 2)
        return paddle.grad(result, x, create_graph=True)[0]

    compare(function, [SQUARE], slope)
    assert sotjit.stats().native_ops == 1


def slope_of(result, x):
    return paddle.grad(result.square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (lambda x: [x.cumprod(1)], lambda result, x: result),
        (lambda x: [y := x.tanh(), y.square()], lambda result, x: result),
        (lambda x: [x / (x.square() + 1)], slope_of),
    ],
    ids=["cumprod", "a square that the forward pass has too", "second gradient of a quotient"],
)
def test_a_gradient_reads_an_overwritten_result_as_eagers_does(function, target):
    def gradient(version):
        (x,) = tensors([floats(*SQUARE)], grad=True)
        result = version(x)[0]
        loss = target(result, x).sum()
        result.set_value(result * 0.7 + 0.1)
        loss.backward()
        return [x.grad.numpy()]

    sotjit.reset()
    assert_close(gradient(native(function)), gradient(function), 1e-4)
    assert sotjit.stats().native_ops > 0 == sotjit.stats().eager_ops


def test_a_second_gradient_does_not_reuse_the_forward_pass_of_an_overwritten_operand():
    compare(lambda x: x.sin().square(), [SQUARE], lambda version, x: slope_of(version(x), x))
    assert sotjit.stats().native_ops == 2


def test_a_second_gradient_reads_an_overwritten_weight_through_joined_products():
    def slope(version, w, x):
        return slope_of(version(w, x), x)

    compare(lambda w, x: ((x + x) @ w).tanh() * 0.1, [(4, 6), (900, 4)], slope)
    assert sotjit.stats().native_ops == 4
