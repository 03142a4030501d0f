"""A native result behaves in Paddle's autograd as an eager one does."""

import copy
import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, check, floats, native, outcome, tensors

import sotjit


def image(x):
    return x.reshape([1, 1, 3, 4])


SECOND_ORDER = {
    "products": lambda x, w: F.sigmoid(x.T @ x @ w),
    "convolution": lambda x, w: F.conv2d(image(x), w.reshape([1, 1, 2, 2])).tanh(),
    "pooling": lambda x, w: F.avg_pool2d(image(x * w), 2).tanh(),
    "pieces": lambda x, w: paddle.concat([F.relu(x[:1]), x * w]) ** 3,
}


def both(scenario, function):
    """Play a scenario with the function, plain and compiled, on two fresh inputs."""
    sotjit.reset()
    seen = [
        [None if t is None else t.numpy() for t in scenario(each, *tensors(arrays, grad=True))]
        for each in (native(function), function)
        for arrays in [(floats(3, 4), floats(4))]
    ]
    assert_close(*seen)
    assert sotjit.stats().native_ops > 0


def hidden_and_loss(x, w):
    hidden = paddle.tanh(x * w)
    return hidden, (hidden * hidden * w).sum()


def test_a_retained_graph_runs_backward_again():
    def scenario(function, x, w):
        _, loss = function(x, w)
        loss.backward(retain_graph=True)
        (loss * 2).backward()
        with pytest.raises(SystemError, match="retain_graph"):
            loss.backward()
        return x.grad, w.grad

    both(scenario, hidden_and_loss)


def test_gradients_and_hooks_see_an_output_that_another_is_made_from():
    def scenario(function, x, w):
        hidden, loss = function(x, w)
        between = paddle.grad(loss, [hidden, w], retain_graph=True)
        hidden.register_hook(lambda g: g * 10)
        loss.backward()
        return *between, x.grad, w.grad

    both(scenario, hidden_and_loss)


def test_outputs_that_share_a_hidden_value_run_backward_in_turn():
    def function(x, w):
        shared = paddle.sin(x)
        return (shared * w).sum(), shared.exp().mean(), w.cos().sum()

    def scenario(function, x, w):
        first, second, third = function(x, w)
        second.backward(retain_graph=True)
        untouched = w.grad
        first.backward()
        third.backward()
        return untouched, x.grad, w.grad

    both(scenario, function)


def test_gradients_of_gradients():
    def scenario(function, x, w):
        x.register_hook(lambda g: g + 1)
        (slope,) = paddle.grad(function(x, w)[1], x, create_graph=True)
        (slope * slope).sum().backward()
        return slope, x.grad, w.grad

    both(scenario, hidden_and_loss)


def test_overwriting_an_input_that_eager_keeps_is_an_error():
    x, w = tensors([floats(4), floats(4)], grad=True)
    factor = w.detach()
    loss = native(lambda x, factor: (x * factor).sum())(x, factor)
    factor.scale_(2.0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_overwriting_an_input_that_eager_does_not_keep_changes_nothing():
    def scenario(function, x, w):
        shift = w.detach()
        loss = function(x, shift)
        shift.scale_(9.0)
        loss.backward()
        return [x.grad]

    both(scenario, lambda x, shift: paddle.sin(x + shift).sum())


@pytest.mark.parametrize(
    ("function", "whole", "dtype"),
    [
        (lambda x, n: x[n].sin(), [2, 0], "int32"),
        (lambda x, n: x[n].sin(), 2, "int64"),
        (lambda x, n: n * x, 2, "int32"),
        (lambda x, n: n**x, 2, "int64"),
        (lambda x, n: n / x, 2, "int64"),
        (lambda x, n: n - x, 2, "int64"),
    ],
)
def test_integers_that_eager_converts_may_be_overwritten(function, whole, dtype):
    def gradient(version):
        (x,), n = tensors([floats(4)], grad=True), paddle.to_tensor(whole, dtype)
        loss = version(x, n).sum()
        n.add_(paddle.ones_like(n))
        loss.backward()
        return x.grad.numpy()

    sotjit.reset()
    np.testing.assert_allclose(gradient(native(function)), gradient(function), rtol=1e-5)
    assert sotjit.stats().native_ops > sotjit.stats().eager_ops == 0


def test_backward_releases_what_was_saved_although_the_loss_lives():
    compiled, (w,) = native(lambda x, w: paddle.sin(x * w).sum()), tensors([floats(4)], grad=True)
    compiled(paddle.ones([4]), w)
    x = paddle.ones([4])
    loss, reference = compiled(x, w), weakref.ref(x)
    del x
    loss.backward()
    gc.collect()
    assert reference() is None
    assert not loss.stop_gradient


def test_dropping_a_result_releases_what_was_saved():
    compiled, x = native(nn.Linear(4, 4)), paddle.ones([2, 4])
    compiled(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_hooks_that_move_saved_tensors_leave_the_gradients_right():
    def scenario(function, x, w):
        function(x, w)
        with paddle.autograd.saved_tensors_hooks(lambda t: t.numpy(), paddle.to_tensor):
            _, loss = function(x, w)
        loss.backward()
        return x.grad, w.grad

    both(scenario, hidden_and_loss)


def test_no_grad_inside_cuts_the_gradient():
    def function(x, w):
        with paddle.no_grad():
            factor = x * w
        return x * factor, factor, w.detach() * x

    check(function, floats(3, 4), floats(4))


def test_dropout_draws_eagers_mask_without_splitting_the_segment():
    def function(x):
        return F.dropout(F.dropout(x * 2, 0.3).tanh(), 0.5, mode="downscale_in_infer") + 1

    check(function, floats(5, 9), eager_ops=0)


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (6, 3)])
def test_batch_norm_updates_its_statistics_each_time_it_is_used(shape):
    plain = nn.BatchNorm2D(3) if len(shape) == 4 else nn.BatchNorm1D(3)
    twin = copy.deepcopy(plain)
    sotjit.reset()
    functions = native(lambda x: twin(twin(x).exp())), lambda x: plain(plain(x).exp())
    for step in range(2):
        seen = [
            outcome(function, [floats(*shape, seed=step)], True, layer.parameters()[:2])
            + [layer._mean.numpy(), layer._variance.numpy()]
            for function, layer in zip(functions, (twin, plain))
        ]
        assert_close(*seen, tolerance=1e-4)
    assert sotjit.stats().eager_ops == 0


def test_statistics_that_overlap_another_input_are_read_in_order():
    def function(x, mean, variance, view):
        return F.batch_norm(x, mean, variance, training=True) + view * 100

    seen = []
    for each in (native(function), function):
        mean, variance = paddle.zeros([3]), paddle.ones([3])
        seen.append([each(paddle.to_tensor(floats(6, 3)), mean, variance, mean[1:2]).numpy()])
    assert_close(*seen)


def test_batch_norm_trains_natively_on_a_strided_input():
    layer, x = nn.BatchNorm1D(3), paddle.to_tensor(floats(3, 6))
    result = native(layer)(x.T)
    assert_close([layer._mean.numpy()], [0.1 * x.numpy().mean(1)])
    assert result.grad_fn.name() != layer(x.T).grad_fn.name()


def test_a_recurrence_trains():
    paddle.seed(0)
    cell = nn.LSTMCell(8, 16)

    def function(xs):
        state = None
        for t in range(xs.shape[0]):
            hidden, state = cell(xs[t], state)
        return hidden

    check(function, floats(5, 2, 8), parameters=cell.parameters())


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_a_gradient_penalty(name):
    def scenario(function, x, w):
        (slope,) = paddle.grad(function(x, w).sum(), x, create_graph=True)
        (slope * slope).sum().backward()
        return slope, x.grad, w.grad

    both(scenario, SECOND_ORDER[name])


def test_a_transformer_trains():
    paddle.seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu")
    mask = np.triu(np.full((70, 70), -1e4, "float32"), 1)
    function = lambda x, mask: layer(x, mask.detach())
    check(function, floats(8, 70, 64), mask, parameters=layer.parameters(), tolerance=1e-4)


def test_a_weight_that_changes_before_the_backward_pass_counts_as_in_eager():
    gradients = []
    for decorate in (lambda fn: fn, sotjit.symbolic_translate):
        x = paddle.to_tensor([0.5, -1.0, 2.0], stop_gradient=False)
        w = paddle.create_parameter([3], "float32")
        w.set_value(paddle.to_tensor([1.0, 2.0, 3.0]))
        y = decorate(lambda x, w: (x * w).sin())(x, w)
        w.set_value(w * 0.5)
        y.sum().backward()
        gradients.append(paddle.stack([x.grad, w.grad]))
    assert paddle.allclose(*gradients, atol=1e-5)


def test_gradients_of_gradients_pass_a_small_summary_of_a_large_input():
    def function(x, w):
        return (((x + 1).mean(0) * w).sin() * w).sum()

    def gradients(version):
        x, w = tensors([floats(1024, 128), floats(128)], grad=True)
        (slope,) = paddle.grad(version(x, w), w, create_graph=True)
        slope.square().sum().backward()
        return np.concatenate([x.grad.numpy()[0], w.grad.numpy()])

    sotjit.reset()
    np.testing.assert_allclose(gradients(native(function)), gradients(function), 1e-4, 1e-5)
    assert (sotjit.stats().native_ops, sotjit.stats().eager_ops) == (6, 0)


@pytest.mark.parametrize("last", [paddle.tanh, paddle.sin, lambda x: x.sum().exp()])
def test_a_hook_on_a_dropped_result_that_retains_its_gradient(last):
    def scenario(function, x, w):
        result = function(x, w)
        result.register_hook(lambda gradient: -gradient)
        result.retain_grads()
        loss = (result * 3).sum()
        del result
        loss.backward()
        return x.grad, w.grad

    both(scenario, lambda x, w: last(x * w))
