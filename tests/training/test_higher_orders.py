"""Gradients of gradients through a compiled function are None, or refused, where eager's are."""

import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import assert_close, floats, native, tensors

import sotjit


def leaves(count):
    return tensors([floats(4, 4, seed=k) for k in range(count)], grad=True)


LINEAR_IN_X = {
    "one product": lambda x, w, u: x @ w,
    "two products": lambda x, w, u: x @ w @ u,
    "perceptron": lambda x, w, u: F.linear(F.leaky_relu(F.linear(x, w, u[0])), u),
    "factors": lambda x, w, u: x * w * u,
    "frozen factor": lambda x, w, u: x * w.detach() * u,
    "batched product": lambda x, w, u: paddle.bmm(x[None], w[None])[0] * u,
}


@pytest.mark.parametrize("asks_for_weight", [True, False])
@pytest.mark.parametrize("name", LINEAR_IN_X)
def test_a_second_gradient_of_zeros_has_eagers_history(name, asks_for_weight):
    def third_order(function):
        x, w, u, seed = everything = leaves(4)
        inputs = [x, w] if asks_for_weight else [x]
        options = {"create_graph": True, "allow_unused": True}
        slope = paddle.grad(function(x, w, u), inputs, seed, **options)[0]
        (curvature,) = paddle.grad(slope.sum(), x, **options)
        if curvature is not None and not curvature.stop_gradient:
            curvature.sum().backward()
        return [
            None if g is None else g.numpy() for g in (curvature, *(k.grad for k in everything))
        ]

    sotjit.reset()
    assert_close(third_order(native(LINEAR_IN_X[name])), third_order(LINEAR_IN_X[name]), 1e-4)
    assert sotjit.stats().native_ops > 0 == sotjit.stats().eager_ops


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    "function", [lambda a, b: a.sin() * (b.square() + 1), lambda a, b: a.sin() * b.sin()]
)
def test_a_write_that_the_first_pass_did_not_need_is_noticed_by_a_later_one(function, order):
    def allowed_gradient(version):
        a, leaf = leaves(2)
        result = version(a, b := leaf * 1)
        b.scale_(0.5)
        for _ in range(order - 1):
            (result,) = paddle.grad(result.sum(), a, create_graph=True)
        found = paddle.grad(result.sum(), a, retain_graph=True)[0].numpy()
        with paddle.enable_grad(), pytest.raises(RuntimeError, match="inplace"):
            result.sum().backward()
        return [found]

    sotjit.reset()
    assert_close(allowed_gradient(native(function)), allowed_gradient(function), 1e-4)
    assert sotjit.stats().native_ops > 0 == sotjit.stats().eager_ops
