"""Backward passes and stored gradients inside the graph."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from support.peaks import peak_of, resident
from support.versions import needs_paddle_3_3
from training.following import data, follows, perceptron, whole_step

import sotjit


def adam(weights):
    return paddle.optimizer.Adam(0.01, epsilon=1e-3, parameters=weights)


def with_model(function, model_for=perceptron):
    """A builder for a step that takes the model too."""

    def build(jit):
        model = model_for()
        return functools.partial(jit(function), model), model

    return build


def accumulates(model, x):
    model(x).sum().backward()
    (model(x * 2) ** 2).backward(paddle.ones([len(x), 3]) * 0.3)
    return model[0].weight.grad


def reads_and_writes(model, x):
    model.clear_gradients(False)
    model(x).square().mean().backward()
    first, last = model[0].weight, model[2].weight
    first.grad = first.grad.detach() * 2
    with paddle.no_grad():
        last.grad.scale_(0.5)
        norm = last.grad.norm()
    model[0].bias.grad = None
    return norm, model[0].bias.grad, first.grad.stop_gradient


def holds_a_cleared_gradient(model, x):
    model(x).sum().backward()
    held = model[0].weight.grad
    copy = held.detach().clone()
    model.clear_gradients()
    model(x * 3).sum().backward()
    return held, copy


def retains(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    (y * y).sum().backward()
    return y, y.detach().mean()


def several_roots(model, x):
    hidden = model[0](x)
    paddle.autograd.backward([hidden.sum(), model[2](hidden.detach()).mean()])


def grad_with_options(model, x):
    hidden = model[0](x)
    y = model[2](hidden.tanh()) * hidden.sum()
    wrt = [hidden, model[0].weight, model[2].bias]
    seeded = paddle.grad(y, wrt, x[:, :3], retain_graph=True)
    unused = paddle.grad(hidden.mean(), wrt[1:], allow_unused=True, retain_graph=True)
    return [*seeded, *unused, *paddle.grad(y.sum(), wrt[2], no_grad_vars=[hidden])]


def grad_frees_nothing(model, x):
    loss = model(x).square().sum()
    (slope,) = paddle.grad(loss, model[0].bias)
    loss.backward()
    return slope


def third_order(model, x):
    x = x.detach()
    x.stop_gradient = False
    y = model(x)
    for order in range(3):
        (y,) = paddle.grad((y * y).sum(), x, create_graph=order < 2)
    return y


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize(
    "step",
    [
        accumulates,
        reads_and_writes,
        holds_a_cleared_gradient,
        retains,
        several_roots,
        grad_with_options,
        grad_frees_nothing,
        third_order,
    ],
)
def test_it_is_one_graph(step, backend):
    if step is reads_and_writes:
        needs_paddle_3_3("`grad = None`")
    follows(with_model(step), backend=backend, eager_ops=None)


def penalty(model, x):
    mixed = 0.3 * x + 0.7 * x.flip([0])
    mixed.stop_gradient = False
    (slope,) = paddle.grad(model(mixed).sum(), mixed, create_graph=True)
    return model(x).mean() + (slope.norm(axis=1) - 1).square().mean()


def only_slopes(model, x):
    """The biases get no gradient, so the optimizer must skip them."""
    x = x * 1
    x.stop_gradient = False
    return paddle.grad(model(x).sum(), x, create_graph=True)[0].square().sum()


def test_a_gradient_penalty():
    follows(whole_step(adam, penalty), steps=20)


def test_what_eager_gives_no_gradient_gets_none():
    follows(whole_step(adam, only_slopes, lambda: perceptron(nn.ReLU)))


def test_a_loss_with_derivatives_can_be_differentiated_outside():
    def build(jit):
        def residual(model, x):
            x.stop_gradient = False
            u = model(x)
            return (paddle.grad(u, x, create_graph=True)[0][:, :3] * u).square().mean()

        return whole_step(adam, jit(residual))(lambda function: function)

    follows(build, eager_ops=1)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.unused = (nn.Linear(5, 5) for _ in range(3))
        self.frozen.weight.stop_gradient = True

    def forward(self, x):
        return paddle.matmul(self.frozen(self.first(x).tanh()), self.first.weight, transpose_y=True)


def convolutional():
    layers = nn.Conv2D(1, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, [1, 5, 1]), *layers, nn.Linear(20, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu")
    return nn.Sequential(nn.Linear(5, 24), nn.Unflatten(1, [3, 8]), layer)


@pytest.mark.parametrize("model_for", [Tied, convolutional, transformer])
def test_models(model_for):
    momentum = lambda weights: paddle.optimizer.Momentum(0.01, parameters=weights)
    follows(whole_step(momentum, model_for=model_for), tolerance=2e-3)


def test_dropout_draws_paddles_stream():
    follows(whole_step(adam, lambda model, x: F.dropout(model(x), 0.4).square().sum()))


@pytest.mark.parametrize("freezes", [False, True])
def test_two_optimizers(freezes):
    def build(jit):
        maker, critic = nn.Linear(5, 5), perceptron()
        optimizers = [adam(each.parameters()) for each in (critic, maker)]

        def step(x):
            fake, losses = maker(x), []
            for optimizer in optimizers:
                is_makers = optimizer is optimizers[1]
                for weight in critic.parameters() if freezes else ():
                    weight.stop_gradient = is_makers
                loss = -critic(fake).mean() if is_makers else critic(fake.detach()).mean()
                optimizer.clear_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss)
            return losses

        return jit(step), maker, critic, *optimizers

    follows(build, eager_ops=None if freezes else 0)


def test_a_hook_sees_each_gradient_from_when_it_is_added_until_it_is_removed():
    def build(jit):
        step, model, optimizer = whole_step(adam)(jit)
        calls, handles = [], []

        def hooked(x):
            if len(x) == 5:
                handles.append(model[0].bias.register_hook(lambda g: calls.append(1) or g * 2))
            if len(x) == 7:
                handles[0].remove()
            return step(x), len(calls)

        return hooked, model, optimizer

    reports = follows(build, steps=5, breaks=1)
    assert "with a gradient hook" in reports[2].breaks[0].reason and not reports[4].breaks


@pytest.mark.parametrize("is_made_here", [False, True])
def test_grad_needs_no_break_for_hooks_and_history_off_its_path(is_made_here):
    def build(jit):
        model, calls = perceptron(), []
        model[2].weight.register_hook(lambda g: calls.append(1) or g * 2)

        @jit
        def slope(x, scale):
            x = x + 0 if is_made_here else x
            return paddle.grad((model(x) * scale).sum(), x, create_graph=True)[0]

        def step(x):
            x.stop_gradient = False
            loss = slope(x, model[2].bias + 1 if is_made_here else model[2].bias).square().sum()
            loss.backward()
            return loss, len(calls)

        return step, model

    follows(build, eager_ops=None)


def test_grad_follows_older_history_that_leads_to_its_input():
    slope = sotjit.symbolic_translate(lambda x, y: paddle.grad((x * y).sum(), x)[0].item())
    x, y = (paddle.to_tensor(3.0, stop_gradient=False) for _ in range(2))
    assert [slope(x, y), slope(x, x * 1), slope(x, y), slope(x, x)] == [3, 6, 3, 6]


def test_history_from_outside_gets_its_gradient():
    def build(jit):
        model = perceptron()
        inner = jit(lambda hidden: model[2](hidden).sum().backward())
        return lambda x: inner(model[0](x)), model

    follows(build, breaks=1)


def test_eager_passes_may_come_between_compiled_ones():
    def build(jit):
        model_for = lambda: nn.Sequential(nn.Linear(5, 512), nn.Linear(512, 512))
        step, model, optimizer = whole_step(adam, model_for=model_for)(jit)
        weight = model[1].weight

        def mixed(x):
            if len(x) == 5:
                model(x).sum().backward()
            if len(x) == 7:
                weight._set_grad_ivar(paddle.ones_like(weight))
            if len(x) == 3:  # Eager's next backward pass ignores this.
                weight.grad.detach().add_(paddle.ones_like(weight))
            return step(x)

        return mixed, model, optimizer

    follows(build, steps=8, tolerance=2e-3)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_loss_that_was_differentiated_refuses_a_second_pass(backend):
    step, _, _ = whole_step(adam)(sotjit.symbolic_translate(backend=backend))
    for number in range(3):
        loss = step(data(number, 4, 5))
    with pytest.raises(SystemError):
        loss.backward()


def twice(model, x):
    loss = model(x).sum()
    loss.backward()
    loss.backward()


def after_a_change(model, x):
    hidden = model[0](x).exp()
    hidden.scale_(2.0)
    hidden.sum().backward()


def unused(model, x):
    paddle.grad(model[0](x), model[2].weight)


def scales_a_gradient(model, x):
    model(x).sum().backward()
    model[0].bias.grad.scale_(0.5)


def changes_a_new_leaf(model, x):
    x = x * 2
    x.stop_gradient = False
    x.scale_(0.5)


@pytest.mark.parametrize(
    "step", [twice, after_a_change, unused, scales_a_gradient, changes_a_new_leaf]
)
def test_eagers_errors_stay(step):
    errors = []
    for version in (step, sotjit.symbolic_translate(step)):
        with pytest.raises(Exception) as caught:
            version(perceptron(), data(0, 4, 5))
        errors.append(caught.type)
    assert errors[0] is errors[1]


class Clipped(PyLayer):
    @staticmethod
    def forward(ctx, x, gain, limit):
        ctx.limit, y = limit, (x * gain).tanh()
        ctx.save_for_backward(y, x)
        return y, y.abs()

    @staticmethod
    def backward(ctx, first, second):
        y, x = ctx.saved_tensor()
        return (first * (1 - y * y) + second).clip(-ctx.limit, ctx.limit), (first * x).sum(0)


def through_pylayers(model, x):
    hidden = model[0](x)
    y, _ = Clipped.apply(hidden, model[0].bias, 0.05)
    y, size = Clipped.apply(y + hidden, model[0].bias, limit=0.5)
    return model[2](y).square().mean() + size.mean()


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_pylayer(backend):
    follows(whole_step(adam, through_pylayers), steps=20, backend=backend)


def test_a_pylayer_whose_backward_pass_is_outside_breaks():
    build = lambda jit: whole_step(adam, jit(through_pylayers))(lambda function: function)
    follows(build, breaks=3, eager_ops=None)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(reentrant):
    def loss_of(model, x):
        block = lambda hidden: model[2](F.dropout(hidden.tanh(), 0.2))
        return recompute(block, model[0](x), use_reentrant=reentrant).square().mean()

    follows(whole_step(adam, loss_of), steps=20 if reentrant else 3)


def test_recompute_updates_batch_norm_twice_as_in_eager():
    def loss_of(model, x):
        return recompute(model[1], model[0](x)).exp().mean()

    model_for = lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1D(4))
    follows(whole_step(adam, loss_of, model_for), 3, breaks=3, eager_ops=None, tolerance=5e-3)


@pytest.mark.parametrize(
    "backend", ["pir", lambda graph: sotjit.backends.eager.compile_graph(graph).run]
)
def test_other_backends_get_no_node_of_training(backend):
    step, _, _ = whole_step(adam)(sotjit.symbolic_translate(backend=backend))
    with sotjit.record() as report:
        for number in range(2):
            step(data(number, 4, 5))
    nodes = [node for graph in report.graphs for node in graph.nodes]
    assert nodes and all(node.outputs and node.name != "gradients" for node in nodes)


def test_a_tiny_loss_is_left_to_paddles_own_autograd():
    model = nn.Linear(5, 3)
    for rows, is_native in ((4, False), (4096, True)):
        report = sotjit.explain(lambda x: model(x).mean(), data(0, rows, 5))
        assert bool(report.fragments[0].kernels()) == is_native


@pytest.mark.parametrize("is_whole", [True, False])
def test_recompute_saves_memory(is_whole, monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    blocks = [nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in range(12)]
    x = data(0, 4096, 32)
    x.stop_gradient = False

    def peak(call):
        def loss_of(x):
            for block in blocks:
                x = call(block, x)
            return x.square().mean()

        jit = sotjit.symbolic_translate(full_graph=True)
        step = (
            jit(lambda x: loss_of(x).backward())
            if is_whole
            else lambda x: jit(loss_of)(x).backward()
        )
        for _ in range(2):
            step(x)
        return peak_of(lambda: step(x))

    assert peak(recompute) < 0.5 * peak(lambda block, x: block(x))


def test_a_running_total_keeps_no_activations():
    step, _, _ = whole_step(adam, lambda model, x: model(x).mean())(lambda function: function)
    add = sotjit.symbolic_translate(lambda total, x: total + step(x), backend="native")
    x, total = data(0, 100_000, 5), paddle.zeros([])
    used = []
    for _ in range(24):
        total = add(total, x)
        used.append(resident())
    assert used[-1] - used[3] < 20


def test_recompute_repeats_a_change_to_a_local_list():
    def step(model, x):
        calls = []
        recompute(lambda y: calls.append(1) or model[2](y), model[0](x)).sum().backward()
        return len(calls)

    assert sotjit.symbolic_translate(step)(perceptron(), data(0, 4, 5)) == 2


def test_eager_adds_to_what_a_graph_added_to_zeros_that_eager_cleared():
    def build(jit):
        model = perceptron()
        compiled = jit(lambda x: model(x).sum().backward())

        def step(x):
            model.clear_gradients()
            compiled(x)
            model(x * 2).sum().backward()

        return step, model

    follows(build, eager_ops=None)


def test_a_gradient_from_an_earlier_call_is_cleared():
    def build(jit):
        model = perceptron()

        @jit
        def compiled(x):
            model.clear_gradients()
            model(x).sum().backward()

        def step(x):
            held = model[0].weight.grad
            compiled(x)
            return held if held is None else held.detach()

        return step, model

    follows(build)


@pytest.mark.parametrize(
    "differentiate", [lambda y, x: paddle.grad(y, x)[0], lambda y, x: y.backward()]
)
def test_two_inputs_may_turn_out_to_be_one(differentiate):
    def gradients(version):
        a, b = data(0, 3), data(1, 3)
        a.stop_gradient = b.stop_gradient = False
        results = [version(a, other) for other in (b, b, a)]
        return (a.grad if results[-1] is None else results[-1]).numpy()

    plain = lambda p, q: differentiate((p * q * q).sum(), p)
    assert gradients(sotjit.symbolic_translate(plain)) == pytest.approx(gradients(plain), 1e-5)


class Noisy(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensor()[0] * paddle.rand(g.shape)


def noisy_branches(model, x):
    y = model(x)
    (Noisy.apply(y) + Noisy.apply(y * 0.5).tanh()).sum().backward()


def changed_result(model, x):
    Noisy.apply(model(x)).scale_(2.0).sum().backward()


def late_closure(model, x):
    x = model[0](x)[:, :5]
    for scale in (2.0, 3.0):
        x = recompute(lambda y: (y * scale).tanh(), x)  # noqa: B023
    x.sum().backward()


@pytest.mark.parametrize("step", [noisy_branches, changed_result, late_closure])
def test_what_depends_on_when_a_backward_pass_runs_is_left_to_paddle(step):
    follows(with_model(step), steps=2, breaks=None, eager_ops=None)


def test_batch_norm_may_run_twice_before_a_backward_pass():
    loss_of = lambda model, x: (model(x) * model(x.exp())).mean()
    momentum = lambda weights: paddle.optimizer.Momentum(0.01, parameters=weights)
    follows(whole_step(momentum, loss_of, convolutional), tolerance=2e-3)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_by_a_function(clip):
    def step(model, x):
        model.clear_gradients()
        model(x).square().sum().backward()
        return clip(model.parameters(), 0.1)

    follows(with_model(step), eager_ops=None)


def test_a_second_pass_may_block_an_input_of_a_compiled_function():
    def second_order(function):
        x = data(0, 4, 4)
        x.stop_gradient = False
        hidden = x * 0.5
        (slope,) = paddle.grad(function(hidden, x).sum(), hidden, create_graph=True)
        return paddle.grad((slope * x).sum(), x, no_grad_vars=hidden)[0].numpy()

    cubic = lambda h, x: h * h * x
    with sotjit.record() as report:
        found = second_order(sotjit.symbolic_translate(cubic, backend="native"))
    np.testing.assert_allclose(found, second_order(cubic), 1e-5)
    assert report.fragments[0].kernels()
