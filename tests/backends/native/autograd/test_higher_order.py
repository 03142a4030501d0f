"""`paddle.grad` and `create_graph` through a compiled result do what they do in eager."""

import itertools
import operator
import signal
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.base import core
from paddle.distributed.fleet.recompute import recompute
from support.native_comparison import assert_close, floats, tensors
from support.systems import SPARE_SIGNAL

import sotjit
from sotjit.backends.native.autograd import backward


def compare(scenario, backend="native"):
    """The scenario takes the decorator and two tracked matrices, and gives tensors or None."""
    sotjit.reset()
    seen = []
    for jit in (lambda f: sotjit.symbolic_translate(f, backend=backend), lambda f: f):
        paddle.seed(0)
        found = scenario(jit, *tensors([floats(3, 3), floats(3, 3, seed=1)], grad=True))
        seen.append([x if x is None else np.array(x) for x in found])
    assert_close(*seen, tolerance=1e-4)
    assert sotjit.stats().native_ops and not sotjit.stats().fallbacks
    return seen[0]


def slope_of(y, x):
    return paddle.grad(y.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_nothing_off_the_path_runs(create_graph, backend):
    def scenario(jit, x, w):
        encoder, fired = nn.Linear(3, 3), []
        condition = recompute(encoder, w)
        for number, tensor in enumerate((x, w, condition)):
            tensor.register_hook(lambda _, number=number: fired.append(number))
        y = jit(lambda x, w, c: (x @ w * c).tanh())(x, w, condition)
        return *paddle.grad(y.sum(), x, create_graph=create_graph), fired, encoder.weight.grad

    compare(scenario, backend)


def test_only_the_wanted_gradients_are_computed_and_few_programs_are_compiled(monkeypatch):
    counts, plain = [], backward.GradientBoundary.compile_plain
    spy = lambda self, wanted: counts.append(len(wanted)) or plain(self, wanted)
    monkeypatch.setattr(backward.GradientBoundary, "compile_plain", spy)
    monkeypatch.setattr(backward, "_MOST_PARTIAL_PASSES", 2)

    def scenario(jit, x, w):
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        loss = jit(net)(x).sum()
        return [paddle.grad(loss, each, retain_graph=True)[0] for each in net.parameters()]

    compare(scenario)
    assert counts == [1, 1, 5]


WRITES = {
    "set_value": lambda t: t.set_value(t * 2),
    "copy_": lambda t: t.copy_(t * 2),
    "scale_": lambda t: t.scale_(2.0),
}


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("write", WRITES)
def test_create_graph_uses_the_values_of_the_forward_pass(write, backend):
    def scenario(jit, x, w):
        shift = w.detach() * 1
        y = jit(lambda x, w, shift: ((x - shift) @ w).tanh() * 2)(x, w, shift)
        WRITES[write](shift)
        (slope := slope_of(y, x)).square().sum().backward()
        return slope, x.grad, w.grad

    compare(scenario, backend)


@pytest.mark.parametrize("before_slope", [False, True])
def test_a_step_of_the_optimizer_between_the_passes_counts_as_in_eager(before_slope):
    def scenario(jit, x, w):
        net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())
        optimizer, y = paddle.optimizer.SGD(0.5, parameters=net.parameters()), jit(net)(x)
        y.sum().backward(retain_graph=True)
        before_slope and optimizer.step()
        slope = slope_of(y, x)
        optimizer.step()
        slope.square().sum().backward()
        return slope, x.grad, *(each.grad for each in net.parameters())

    compare(scenario)


def test_an_overwritten_tensor_is_refused_only_on_the_path():
    def scenario(jit, x, w):
        factor = w.detach() * 1
        loss = jit(lambda x, w, factor: (x.sin() + w * factor).sum())(x, w, factor)
        factor.scale_(2.0)
        for create_graph in (False, True):
            with pytest.raises(RuntimeError, match="inplace"):
                paddle.grad(loss, w, create_graph=create_graph)
        return slope_of(loss, x), paddle.is_grad_enabled()

    compare(scenario)


def test_the_gradient_of_a_bias_needs_no_weight():
    def scenario(jit, x, _):
        loss = jit(layer := nn.Linear(3, 3))(x).sum()
        layer.weight.detach().scale_(2.0)
        return paddle.grad(loss, layer.bias)

    compare(scenario)


def test_a_second_pass_refuses_what_eagers_keeps_and_does_not_need():
    def scenario(jit, x, w):
        h = x * 1
        slope = slope_of(jit(lambda h, w: (h @ w).abs())(h, w), x)
        h.detach().scale_(2.0)
        with pytest.raises(RuntimeError, match="inplace"):
            slope.sum().backward()
        return [slope]

    compare(scenario)


@pytest.mark.parametrize(
    "function", [lambda x, w: F.softmax(x @ w.T) @ x, lambda x, w: x * w[:, 0].unsqueeze(0)]
)
def test_a_changed_weight_counts_as_in_eager_through_views_and_as_attentions_key(function):
    def scenario(jit, x, _):
        w = nn.Linear(3, 3).weight
        y = jit(function)(x, w)
        w.set_value(w * -2)
        y.square().sum().backward()
        return x.grad, w.grad

    compare(scenario)


@pytest.mark.parametrize("function", [paddle.abs, F.elu])
def test_a_gradient_reads_the_operand_or_the_result_as_eagers_does(function):
    def scenario(jit, x, _):
        y = jit(function)(x)
        x.set_value(x * -2)
        y.sum().backward()
        return [x.grad]

    compare(scenario)


def test_a_product_gives_zeros_to_a_factor_only_if_both_had_gradients():
    def scenario(jit, x, w):
        y = jit(lambda x, w: x @ w + 1)(x, w)
        slopes = [paddle.grad(y.sum(), each, create_graph=True)[0] for each in ([x], [x, w])]
        return [paddle.grad(each.sum(), [x, w], allow_unused=True)[0] for each in slopes]

    compare(scenario)


STRIDED = {
    "input": (lambda x: F.gelu(x), lambda x: x.T),
    "column": (lambda x: x[:, 0] ** 3, lambda x: x),
    "transposed": (lambda x: x.T.clip(-1, 1), lambda x: x),
    "both": (lambda x: x[1:] ** 3, lambda x: x.T),
}


@pytest.mark.parametrize("write", ["copy_", "scale_"])
@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_tensor_that_eager_copies_may_be_overwritten(name, write):
    def scenario(jit, x, w):
        (function, view), h = STRIDED[name], x * 1
        y = jit(function)(view(h))
        WRITES[write](h.detach())
        y.sum().backward()
        return [x.grad]

    compare(scenario)


@pytest.mark.parametrize(
    ("last", "order"),
    [
        *itertools.product([operator.mul, operator.matmul, lambda y, c: y.abs() * 2], [2, 3]),
        (operator.truediv, 2),
    ],
)
def test_a_gradient_is_zeros_or_none_as_in_eager(last, order):
    def scenario(jit, x, w):
        net, c = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), w.detach()
        y = jit(lambda x: last(net(x), c))(x)
        for _ in range(order - 1):
            y = slope_of(y, x)
        y.sum().backward()
        return x.grad, *(each.grad for each in net.parameters())

    compare(scenario)


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2D, nn.InstanceNorm2D])
def test_the_gradient_penalty_of_a_convolutional_critic(norm):
    def scenario(jit, *_):
        first = nn.utils.spectral_norm(nn.Conv2D(2, 4, 3))
        critic = nn.Sequential(first, norm(4), nn.LeakyReLU(), nn.Conv2D(4, 1, 3))
        (x,) = tensors([floats(3, 2, 6, 6)], grad=True)
        slope_of(jit(critic)(x), x).square().mean().backward()
        return [each.grad for each in critic.parameters()]

    compare(scenario)


def test_a_second_pass_goes_through_a_result_that_eager_keeps():
    def scenario(jit, x, w):
        y = jit(lambda x, w: (x @ w).tanh())(x, w)
        y.register_hook(lambda g: g * 3)
        return paddle.grad(slope_of(y, x).square().sum(), [y, w])

    compare(scenario)


def test_create_graph_needs_no_history_in_the_gradient_and_ignores_later_freezing():
    def scenario(jit, x, w):
        y = jit(lambda x, w: (x @ w).sin())(x, w)
        y.register_hook(lambda g: g.detach())
        w.stop_gradient = True
        slope = slope_of(y, x)
        w.stop_gradient = False
        return paddle.grad(slope.square().sum(), [x, w])

    compare(scenario)


def test_create_graph_inside_hooks_that_move_saved_tensors():
    def scenario(jit, x, w):
        y = jit(lambda x, w: (x @ w).tanh())(x, w)
        with paddle.autograd.saved_tensors_hooks(lambda t: t.numpy(), paddle.to_tensor):
            slope = slope_of(y, x)
        slope.square().sum().backward()
        return x.grad, w.grad

    compare(scenario)


def test_attention_has_a_second_gradient_as_in_eager_with_its_primitives():
    function = lambda x, w: F.softmax((x @ w) @ x.T * 0.5) @ (x * w)

    def scenario(jit, x, w):
        return paddle.grad(slope_of(jit(function)(x, w), x).square().sum(), [x, w])

    core.set_prim_eager_enabled(True)
    try:
        compare(scenario)
    finally:
        core.set_prim_eager_enabled(False)


@pytest.mark.parametrize("profile", [None, lambda *_: None])
def test_an_interrupt_comes_after_the_pass_as_itself(profile, monkeypatch):
    plain = backward.GradientBoundary.compile_plain
    spy = lambda self, wanted: signal.raise_signal(SPARE_SIGNAL) or plain(self, wanted)
    monkeypatch.setattr(backward.GradientBoundary, "compile_plain", spy)
    (x,), before = tensors([floats(3)], grad=True), signal.getsignal(SPARE_SIGNAL)
    sotjit.reset()
    function = sotjit.symbolic_translate(lambda x: x.sin())
    loss = function(function(x)).sum()
    signal.signal(SPARE_SIGNAL, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
    finally:
        sys.setprofile(None)
        signal.signal(SPARE_SIGNAL, before)
    assert_close([x.grad.numpy()], [np.cos(np.sin(floats(3))) * np.cos(floats(3))])
