"""Sparse gradients of embeddings, and the updates that use them."""

import functools

import numpy as np
import paddle
import pytest
from paddle import nn
from training.following import follows, whole_step

import sotjit
from sotjit.backends.native.runtime.profile import profile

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
    assert backend == "pir" or any(
        node.name in ("sgd_", "adam_") and node.params["rows"]
        for graph in report.graphs
        for node in graph.nodes
    )


class Tables(nn.Layer):
    """Its rows follow from a batch of numbers. One table is used twice, and one has padding."""

    def __init__(self):
        super().__init__()
        self.wide, self.out = nn.Embedding(40, 19, sparse=True), nn.Linear(19, 1)
        self.narrow = nn.Embedding(40, 1, padding_idx=1, sparse=True)

    def forward(self, x):
        rows = (x.abs() * 8).astype("int64")
        # Without the last row, eager's Adam reads past the end of the row numbers.
        rows = paddle.concat([rows, paddle.full_like(rows[:, :1], 39)], 1)
        pairs = self.wide(rows) * self.wide(rows[:, :1].astype("int32") + 1) * 9
        return self.out(pairs) + self.narrow(rows)


def with_optimizer(name, **options):
    make = lambda weights: getattr(paddle.optimizer, name)(0.05, parameters=weights, **options)
    return whole_step(make, model_for=Tables)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("Adagrad", dict(epsilon=1e-2)),
        ("Adam", dict(epsilon=1e-2)),
        ("Adam", dict(epsilon=1e-2, amsgrad=True)),
        ("Adam", dict(epsilon=1e-2, lazy_mode=True)),
        ("Adam", dict(epsilon=1e-2, lazy_mode=True, amsgrad=True, beta2=0.5)),
        ("SGD", dict(grad_clip=nn.ClipGradByGlobalNorm(0.1))),
        ("SGD", dict(grad_clip=nn.ClipGradByNorm(0.1))),
    ],
)
def test_a_step_is_one_native_graph(name, options):
    follows(with_optimizer(name, **options), steps=7)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Momentum", dict(use_nesterov=True, rescale_grad=0.5, weight_decay=0.1)),
        ("RMSProp", dict(centered=True, momentum=0.5, epsilon=1e-2)),
    ],
)
@pytest.mark.parametrize("rows", [10, 3000])
def test_optimizers_that_search_the_rows_miss_those_that_eager_does(name, options, rows):
    """In the larger table, most batches repeat no row."""
    loss_of = lambda table, x: table((x * 1e5).abs().astype("int64") % rows).exp().sum()
    make = lambda weights: getattr(paddle.optimizer, name)(0.05, parameters=weights, **options)
    follows(whole_step(make, loss_of, lambda: nn.Embedding(rows, 3, sparse=True)), steps=7)


def test_the_eager_backend_captures_it_too():
    follows(with_optimizer("Adagrad", grad_clip=nn.ClipGradByGlobalNorm(0.1)), backend="eager")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_lazy_update_has_no_loop_over_the_table(name):
    sotjit.reset()
    table = nn.Embedding(30011, 24, sparse=True)
    optimizer = OPTIMIZERS[name](0.1, parameters=table.parameters())

    @sotjit.symbolic_translate
    def step(rows):
        table(rows).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for rows in ROWS:
        with profile() as times:
            step(paddle.to_tensor(rows))
    assert times and not any(str(n) in label for label in times for n in (30011, 30011 * 24))


def sparse_state(tensor):
    return paddle.to_tensor(tensor.grad.rows()), paddle.to_tensor(tensor.grad.numpy())


def test_a_gradient_that_outlives_the_step_is_sparse():
    def build(jit):
        model = Tables()
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())

        @jit
        def step(x):
            optimizer.clear_grad()
            model(x).square().mean().backward()
            optimizer.step()

        def watched(x):
            step(x)
            return *sparse_state(model.wide.weight), *sparse_state(model.narrow.weight)

        return watched, model

    follows(build)


def test_gradients_of_two_passes_add_up():
    def loss_of(model, x):
        model(x * 0.5).mean().backward()
        return model(x).square().mean()

    follows(whole_step(lambda w: paddle.optimizer.Adagrad(0.1, 1e-2, w), loss_of, Tables))


def test_another_use_of_the_gradient_breaks_at_the_backward_pass():
    def build(jit):
        model = Tables()

        def step(x):
            model(x).square().mean().backward()
            count = model.wide.weight.grad.shape[0]
            model.clear_gradients()
            return count

        return jit(step), model

    reports = follows(build, breaks=None, eager_ops=None)
    assert "backward through embedding gives a sparse gradient" in str(reports[0])


def test_a_table_with_a_dense_use_too_is_left_to_paddle():
    loss_of = lambda model, x: model(x).mean() + model.narrow.weight.square().sum()
    build = whole_step(lambda w: paddle.optimizer.SGD(0.1, w), loss_of, Tables)
    follows(build, breaks=None, eager_ops=None)


def test_a_bad_row_changes_nothing_and_gives_eagers_error():
    sotjit.reset()
    model = sparse_model()
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())

    @sotjit.symbolic_translate
    def step(rows):
        model(rows).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for rows in ROWS:
        step(paddle.to_tensor(rows))
    before = model[0].weight.numpy()
    with pytest.raises(ValueError, match="embedding"):
        step(paddle.to_tensor([1, 8, 2]))
    np.testing.assert_array_equal(model[0].weight.numpy(), before)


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
