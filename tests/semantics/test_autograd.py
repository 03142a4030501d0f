"""Paddle's autograd tools around and inside a translated function."""

import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from support.case_values import linear, ramp
from support.tracing import same

import sotjit


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(context, grad):
        return grad * 3 * context.saved_tensor()[0] ** 2


def with_py_layer(layer, x):
    return Cube.apply(layer(x)) + 1


def with_recompute(layer, x):
    return recompute(layer, x * 2, preserve_rng_state=False).tanh()


def with_recompute_by_hooks(layer, x):
    return recompute(layer, x * 2, use_reentrant=False, preserve_rng_state=False).tanh()


def with_auto_cast(layer, x):
    with paddle.amp.auto_cast():
        return layer(x) if x.sum() > 0 else x


@paddle.no_grad()
def frozen_part(layer, x):
    return layer(x) * float(x.max())


def with_no_grad(layer, x):
    return frozen_part(layer, x) * layer(x) + layer(x).detach()


def with_stop_gradient(layer, x):
    constant = layer(x)
    constant.stop_gradient = True
    return constant * layer(x)


@pytest.mark.filterwarnings("ignore:amp_guard")
@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize(
    "fn",
    [
        with_py_layer,
        with_recompute,
        with_recompute_by_hooks,
        with_auto_cast,
        with_no_grad,
        with_stop_gradient,
    ],
)
def test_gradients_equal_eagers(fn, backend):
    sotjit.reset()
    seen = []
    for version in (fn, *[sotjit.symbolic_translate(fn, backend=backend)] * 2):
        layer, x = linear(), ramp(2, 3, grad=True)
        loss = version(layer, x).sum()
        loss.backward()
        seen.append([loss, x.grad, layer.weight.grad])
    assert all(all(map(same, tensors, seen[0])) for tensors in seen[1:])
    assert sotjit.stats().graphs >= 1
    assert sotjit.stats().fallbacks == 0


@pytest.mark.parametrize("warm", [False, True])
def test_recompute_around_a_decorated_layer(warm):
    sotjit.reset()
    gradients = []
    for decorate in (lambda layer: layer, sotjit.symbolic_translate):
        layer = decorate(paddle.nn.Sequential(linear(), paddle.nn.GELU()))
        x = ramp(2, 3, grad=True)
        if warm:
            layer(x)
        recompute(layer, x, use_reentrant=False, preserve_rng_state=False).sum().backward()
        gradients.append(x.grad)
    assert same(*gradients) and sotjit.stats().graphs == warm
