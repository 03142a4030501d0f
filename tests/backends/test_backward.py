"""A replayed `backward()` gives eager's gradients, in no more memory than eager's."""

import paddle
import pytest
from support.case_values import linear, ramp
from support.peaks import peak_of
from support.tracing import jit, same

import sotjit


def two_passes(net, x):
    x = x.detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(net(x).tanh(), x, create_graph=True)
    slope.square().sum().backward()
    first = net.weight.grad.clone()
    net(x).sum().backward()
    return first, x.grad, net.weight.grad, net.bias.grad


def with_a_live_result(net, x):
    net(x).square().sum().backward()
    return (net(x).sin(),)


@pytest.mark.parametrize("step", [two_passes, with_a_live_result])
def test_the_gradients_are_eagers(step):
    found = []
    sotjit.reset()
    for version in (step, jit(step)):
        results = version(net := linear(), ramp(2, 3))
        if step is with_a_live_result:
            results[0].sum().backward()
        found.append([*results, net.weight.grad])
    assert all(map(same, *found)) and (sotjit.stats().graphs, sotjit.stats().breaks) == (1, 0)


def test_activations_are_freed_as_the_pass_goes(monkeypatch):
    """The gradients of the weights take the place of the activations."""
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    weights = [paddle.ones([2**20]) for _ in range(16)]
    for weight in weights:
        weight.stop_gradient = False

    def step(x):
        for weight in weights:
            x = (x + weight).tanh()
        x.sum().backward()
        for weight in weights:
            weight.clear_gradient(False)

    x, compiled = paddle.ones([2**20]), jit(step)
    compiled(x)
    assert peak_of(lambda: compiled(x)) < 1.25 * peak_of(lambda: step(x))
