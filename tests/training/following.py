"""Trains a model in eager and compiled, and compares all that can be seen after each step."""

import numpy as np
import paddle
from paddle import nn

import sotjit

BATCHES = 4, 6, 5, 4, 7, 1, 3, 8, 2, 6, 9, 4, 5, 1, 7, 3, 2, 8, 6, 4


def data(step, *shape, dtype="float32"):
    return paddle.to_tensor(np.random.default_rng(step).standard_normal(shape), dtype)


def perceptron(activation=nn.Tanh, **options):
    return nn.Sequential(nn.Linear(5, 9, **options), activation(), nn.Linear(9, 3))


def seen(tensor):
    if not isinstance(tensor, paddle.Tensor):
        return tensor
    return tensor.numpy(), (tensor.stop_gradient, tensor.is_leaf)


def snapshot(result, watched):
    results = result if isinstance(result, tuple | list) else [result]
    found = {f"result {k}": seen(each) for k, each in enumerate(results)}
    for number, owner in enumerate(watched):
        for name, value in owner.state_dict().items():
            found[f"{number} {name}"] = seen(value)
            if isinstance(owner, nn.Layer):
                grad = value.grad  # Its own `stop_gradient` depends on what made it.
                found[f"{number} {name}.grad"] = grad if grad is None else seen(grad.detach())
    return found | {"next draw": paddle.rand([1]).item()}


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        if isinstance(wanted, tuple):
            assert found[key] and found[key][1] == wanted[1], key
            slack = tolerance * np.abs(wanted[0]).max(initial=1e-3)
            np.testing.assert_allclose(found[key][0], wanted[0], 0, slack, err_msg=key, strict=True)
        else:
            assert found[key] == wanted, key


def run(build, wrap, steps):
    """Also gives the report of each step."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        step, *watched = build(wrap)
        for number, batch in enumerate(BATCHES[:steps]):
            with sotjit.record() as report:
                result = step(data(number, batch, 5, dtype=paddle.get_default_dtype()))
            yield snapshot(result, watched), report


def follows(build, steps=4, breaks=0, eager_ops=0, tolerance=2e-4, backend="native"):
    """`build(jit)` gives a step, which takes a batch, and the Layers and optimizers to compare.

    `breaks` are those of any one step after the first. They and `eager_ops` may be None, for some.
    """
    sotjit.reset()
    expected = [state for state, _ in run(build, lambda function: function, steps)]
    states, reports = zip(*run(build, sotjit.symbolic_translate(backend=backend), steps))
    for found, wanted in zip(states, expected):
        assert_same(found, wanted, tolerance)
    later = reports[1:]
    assert sotjit.stats().fallbacks == 0 and any(report.graphs for report in later)
    most = max(len(report.breaks) for report in later)
    assert most > 0 if breaks is None else most == breaks, str(later[0])
    if backend == "native" and eager_ops is not None:
        infos = [info for report in later for info in report.fragments if info.graph]
        left = [[x.name for x in info.graph.nodes if x not in info.kernels()] for info in infos]
        assert len(left[-1]) == eager_ops, left[-1]
    assert not any(report.fragments and report.recompiles for report in reports[8:])
    return reports


def whole_step(optimizer_for, loss_of=None, model_for=perceptron):
    """A builder for `follows`."""

    def build(jit):
        model = model_for()
        optimizer = optimizer_for(model.parameters())

        def step(x):
            loss = loss_of(model, x) if loss_of else (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return jit(step), model, optimizer

    return build
