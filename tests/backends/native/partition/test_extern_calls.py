"""An op that stays eager, or an alias that the caller sees, leaves the rest of a step native."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from support.peaks import peak_of
from training.following import data, follows, perceptron, whole_step

import sotjit
from sotjit.prims.lowerings.registry import RULES


@pytest.fixture
def without_lowering(monkeypatch):
    def remove(*names):
        for name in names:
            monkeypatch.delitem(RULES, name)

    return remove


def adam(parameters):
    return paddle.optimizer.Adam(0.01, parameters=parameters)


def eager_nodes(report):
    (info,) = [info for info in report.fragments if info.graph]
    return [node.name for node in info.graph.nodes if node not in info.kernels()]


def last_eager_nodes(reports):
    return eager_nodes([report for report in reports if report.graphs][-1])


def second_order(model, x):
    x = x.detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(model(x).sin(), x, create_graph=True)
    (curvature,) = paddle.grad(slope * slope, x, create_graph=True)
    return (curvature - 1).square().mean() + slope.mean()


def two_results(model, x):
    a, b, _ = paddle.split(model(x), 3, axis=1)
    return (a * b.exp()).mean()


def noisy(model, x):
    hidden = F.dropout(model(F.dropout(x, 0.2)), 0.3)
    coins = paddle.bernoulli(F.sigmoid(hidden).detach())
    return (F.dropout(hidden, 0.1) * coins - 1).square().mean()


def recomputed(model, x):
    hidden = model[0](x)
    for _ in range(2):
        hidden = recompute(lambda h: (h.tanh() * 2)[x[:, 0] < 9].tanh() + h, hidden)
    return model[1:](hidden).square().mean()


def normalised():
    return nn.Sequential(nn.Linear(5, 9, bias_attr=False), nn.BatchNorm1D(9), *perceptron()[1:])


@pytest.mark.parametrize(
    ("removed", "loss_of", "model_for"),
    [
        (["tanh"], None, perceptron),
        (["tanh", "square", "mean"], None, perceptron),
        (["tanh"], None, normalised),
        (["tanh"], second_order, perceptron),
        (["sin", "multiply"], second_order, perceptron),
        (["split_with_num"], two_results, perceptron),
        (["exp"], lambda model, x: (model(x) * model[2].bias.exp()).mean(), perceptron),
    ],
)
def test_only_the_op_itself_is_eager(without_lowering, removed, loss_of, model_for):
    without_lowering(*removed)
    reports = follows(whole_step(adam, loss_of, model_for), steps=5, eager_ops=None)
    assert set(last_eager_nodes(reports)) == set(removed)


def drawn_in_place(model, x):
    hidden = model(x)
    return (hidden * paddle.empty_like(hidden).normal_() - 1).square().mean()


def drawn_twice(model, x):
    hidden = model(x)
    return (hidden * (hidden.detach() * 2).uniform_().exponential_()).mean()


def written_on_the_tape(model, x):
    return (model(x) * 2).sin().scale(0.5).tanh_().square().mean()


@pytest.mark.parametrize("loss_of", [drawn_in_place, drawn_twice, written_on_the_tape])
def test_an_eager_write_to_a_private_tensor_leaves_the_rest_native(without_lowering, loss_of):
    without_lowering("tanh")
    reports = follows(whole_step(adam, loss_of), eager_ops=None)
    assert "gradients" not in last_eager_nodes(reports)


@pytest.mark.parametrize(("size", "eager"), [(1, set()), (2, {"tensor_unfold"})])
def test_windows_leave_the_rest_native(size, eager):
    loss_of = lambda model, x: (model(x).unfold(1, size, 1) - 1).square().mean()
    assert set(last_eager_nodes(follows(whole_step(adam, loss_of), eager_ops=None))) == eager


def test_a_few_windows_of_a_long_signal_take_little_memory():
    signal, some = paddle.rand([100_000]), lambda x: x.unfold(0, 512, 1)[100:132] * 2
    compiled = sotjit.symbolic_translate(some, backend="native")
    assert eager_nodes(sotjit.explain(compiled, signal)) == ["tensor_unfold", "getitem"]
    assert compiled(signal).equal_all(some(signal)) and peak_of(lambda: compiled(signal)) < 20


def test_an_eager_write_shows_in_a_view():
    def loss_of(model, x):
        hidden = model(x)
        first = (noise := paddle.zeros_like(hidden))[0]
        noise.normal_()
        return (hidden * first).mean()

    follows(whole_step(adam, loss_of), eager_ops=None)


def test_an_op_under_recompute_is_called_again(without_lowering):
    without_lowering("tanh")
    reports = follows(whole_step(adam, recomputed), eager_ops=None)
    assert "gradients" not in last_eager_nodes(reports)


@pytest.mark.parametrize("call", [recompute, lambda function, x: function(x)])
def test_the_peak_follows_eagers(without_lowering, call):
    without_lowering("tanh")
    x, w = paddle.ones([8192, 128]), paddle.ones([128])
    w.stop_gradient = False

    def step():
        hidden = x * w
        for _ in range(12):
            hidden = call(lambda h: ((h * 2).tanh() * 2).tanh(), hidden)
        hidden.sum().backward()
        w.clear_gradient()

    compiled = sotjit.symbolic_translate(step, backend="native")
    reports = [sotjit.explain(compiled) for _ in range(2)]
    assert set(last_eager_nodes(reports)) == {"tanh"}
    assert peak_of(compiled) < 1.1 * peak_of(step) + 24


def test_random_ops_draw_in_eagers_order():
    reports = follows(whole_step(adam, noisy), eager_ops=None)
    assert "gradients" not in last_eager_nodes(reports)


def test_the_gradient_does_not_run_the_op_again(without_lowering):
    without_lowering("tanh")
    step, *_ = whole_step(adam)(sotjit.symbolic_translate)
    for _ in range(3):
        step(data(0, 4, 5))
    paddle.amp.debugging.enable_operator_stats_collection()
    try:
        step(data(0, 4, 5))
        counts = paddle.base.core.get_low_precision_op_list()
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    assert counts["tanh"].split(",")[2] == "1"


def test_an_error_in_the_op_is_eagers_and_changes_nothing(without_lowering):
    without_lowering("gather")
    model = perceptron()
    optimizer = adam(model.parameters())

    @sotjit.symbolic_translate
    def step(x, rows):
        paddle.gather(model(x), rows).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(2):
        report = sotjit.explain(step, data(0, 4, 5), paddle.to_tensor([0, 3]))
    assert eager_nodes(report) == ["gather"]
    before = model[0].weight.numpy()
    with pytest.raises(IndexError):
        step(data(0, 4, 5), paddle.to_tensor([0, 4]))
    np.testing.assert_array_equal(model[0].weight, before)


def test_an_input_that_overlaps_an_updated_one_is_noticed(without_lowering):
    without_lowering("tanh")

    def step(x, average, w):
        average.scale_(0.5)
        return paddle.grad((x * w).tanh().sum(), w)[0].detach()

    def outcome(function):
        average, w = data(0, 3), data(1, 3)
        w.stop_gradient = False
        return [function(x, average, w).numpy() for x in (data(2, 3), average.detach())]

    sotjit.reset()
    np.testing.assert_allclose(outcome(sotjit.symbolic_translate(step)), outcome(step), 1e-5)


def test_returned_views_and_leaves_are_real():
    def build(jit):
        model = perceptron()
        optimizer = adam(model.parameters())

        def step(x):
            loss = model(x).mean()
            x = x * 2
            x.stop_gradient = False
            y = model(x)
            u, v, _ = paddle.split(y, 3, axis=1)
            (slope,) = paddle.grad(u, x, create_graph=True)
            (loss + (slope[:, :1] * v).square().mean()).backward()
            optimizer.step()
            optimizer.clear_grad()
            return y, u, v.T, x, x.detach()[:, 1]

        def checked(x):
            y, u, v, x, column = results = compiled(x)
            y.detach().add_(y.detach())
            x.detach().add_(x.detach())
            with pytest.raises(SystemError):
                u.sum().backward()
            return *results[:4], column.detach(), x.grad.detach()

        compiled = jit(step)
        return checked, model, optimizer

    assert "gradients" not in last_eager_nodes(follows(build, eager_ops=None))


def test_a_returned_view_with_a_history_is_real_and_keeps_its_gradient():
    def fields(model, x):
        y = model(x)
        u, v, _ = paddle.split(y, 3, axis=1)
        (slope,) = paddle.grad(u, x, create_graph=True)
        return y, u, v, slope[:, :1], (slope[:, 1:2] * v + u).square().mean()

    def outcome(function):
        paddle.seed(0)
        model, x, seen = perceptron(), data(0, 4, 5), []
        x.stop_gradient = False
        y, u, v, column, loss = function(model, x)
        v.register_hook(lambda g: seen.append(g.numpy()))
        seen += paddle.grad(loss + column.sum(), [u, y], retain_graph=True)
        (loss + column.sum()).backward()
        u.detach().zero_()
        return [np.asarray(each) for each in (*seen, y, u, x.grad, model[0].weight.grad)]

    with sotjit.record() as report:
        found = outcome(sotjit.symbolic_translate(fields, backend="native"))
    for ours, eagers in zip(found, outcome(fields), strict=True):
        np.testing.assert_allclose(ours, eagers, 1e-4, 1e-6)
    assert eager_nodes(report) == []


def test_a_history_that_starts_after_the_step_stays_alive(without_lowering):
    without_lowering("tanh")

    def build(jit):
        model = perceptron()
        optimizer = adam(model.parameters())

        def step(x):
            x = x * 2
            x.stop_gradient = False
            column = model(x)[:, 0]
            paddle.grad(column, x, create_graph=True)[0].square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            return column, x, (model[0].weight * 2).sum()

        def checked(x):
            *_, penalty = results = compiled(x)
            penalty.backward()
            return results

        compiled = jit(step)
        return checked, model, optimizer

    assert last_eager_nodes(follows(build, eager_ops=None)) == ["tanh"]
