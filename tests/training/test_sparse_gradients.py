"""A backward pass that gives a sparse gradient is left to Paddle, and so is its update."""

import functools

import numpy as np
import paddle
import pytest
from paddle import nn

import sotjit

BACKENDS = "native", "eager", "pir"
OPTIMIZERS = {
    "SGD": paddle.optimizer.SGD,
    "lazy Adam": functools.partial(paddle.optimizer.Adam, lazy_mode=True),
}
# Later steps leave out rows that have momentum, which only a dense Adam would go on moving.
ROWS = [0, 1, 1], [2, 3, 0], [4, 5, 5], [6, 2, 7]


def sparse_model():
    paddle.seed(0)
    return nn.Sequential(nn.Embedding(8, 4, sparse=True), nn.Linear(4, 2))


def trained(jit, optimizer_class):
    model = sparse_model()
    optimizer = optimizer_class(0.1, parameters=model.parameters())

    @jit
    def step(rows):
        (model(rows) - 1).square().mean().backward()
        is_sparse = model[0].weight.grad.is_selected_rows()
        optimizer.step()
        optimizer.clear_grad()
        return is_sparse

    assert all(step(paddle.to_tensor(rows)) for rows in ROWS)
    return [weight.numpy() for weight in model.parameters()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_follows_eager(name, backend):
    sotjit.reset()
    expected = trained(lambda step: step, OPTIMIZERS[name])
    with sotjit.record() as report:
        found = trained(sotjit.symbolic_translate(backend=backend), OPTIMIZERS[name])
    for weight, wanted in zip(found, expected):
        np.testing.assert_allclose(weight, wanted, atol=1e-5)
    assert report.graphs
    if backend != "pir":  # There, every backward pass breaks the graph.
        assert "backward through embedding gives a sparse gradient" in str(report)


@pytest.mark.parametrize("layer", [0, 1])
def test_paddle_grad_breaks_only_if_it_reaches_the_table(layer):
    sotjit.reset()
    model, rows = sparse_model(), paddle.to_tensor(ROWS[0])

    def gradient(rows):
        return paddle.grad(model(rows).sum(), model[layer].weight)[0]

    with sotjit.record() as report:
        found = sotjit.symbolic_translate(gradient)(rows)
    assert found.is_selected_rows() == gradient(rows).is_selected_rows() == (layer == 0)
    assert bool(report.breaks) == (layer == 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_later_backward_pass_gives_the_sparse_gradient(backend, scale):
    def loss(model, rows):
        table = model[0].weight if scale is None else model[0].weight * scale
        return model[1](nn.functional.embedding(rows, table, sparse=True)).square().sum()

    sotjit.reset()
    gradients = []
    for function in loss, sotjit.symbolic_translate(loss, backend=backend, full_graph=True):
        model = sparse_model()
        function(model, paddle.to_tensor(ROWS[0])).backward()
        gradients.append(model[0].weight.grad)
    expected, found = gradients
    assert found.is_selected_rows() == expected.is_selected_rows()
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
