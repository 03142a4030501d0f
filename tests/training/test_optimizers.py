"""Paddle's optimizers inside the graph."""

import functools
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optim
from paddle.optimizer import lr
from training.following import assert_same, data, follows, perceptron, snapshot, whole_step

import sotjit

PLAIN = {
    name: functools.partial(getattr(optim, name), learning_rate=0.02)
    for name in "SGD Momentum Adam AdamW RMSProp Adagrad Adamax Lamb Adadelta NAdam RAdam".split()
}
VARIANTS = [
    ("SGD", dict(weight_decay=paddle.regularizer.L1Decay(0.1))),
    ("Momentum", dict(use_nesterov=True, weight_decay=0.1, rescale_grad=0.5)),
    ("Adam", dict(amsgrad=True, beta2=0.5, epsilon=1e-3, weight_decay=0.1)),
    ("AdamW", dict(amsgrad=True, weight_decay=0.3, apply_decay_param_fun=lambda n: "w" in n)),
    ("Adam", dict(use_multi_tensor=True, amsgrad=True, epsilon=1e-3, weight_decay=0.1)),
    ("Momentum", dict(use_multi_tensor=True, use_nesterov=True, weight_decay=0.1)),
    ("Adadelta", dict(rho=0.5, epsilon=1e-2, weight_decay=0.1)),
    ("NAdam", dict(momentum_decay=0.5, epsilon=1e-2)),
    ("RAdam", dict(beta2=0.9, epsilon=1e-2)),
    ("RMSProp", dict(centered=True, momentum=0.7, epsilon=1e-2)),
    ("Adagrad", dict(initial_accumulator_value=0.2, epsilon=1e-2)),
    ("Adamax", dict(beta2=0.5, epsilon=1e-2)),
    ("Lamb", dict(epsilon=1e-2, exclude_from_weight_decay_fn=lambda p: p.ndim == 1)),
    ("Lamb", dict(lamb_weight_decay=0.0, always_adapt=True)),
    ("Adam", dict(grad_clip=nn.ClipGradByGlobalNorm(0.5))),
    ("Momentum", dict(grad_clip=nn.ClipGradByNorm(0.5))),
    ("SGD", dict(grad_clip=nn.ClipGradByValue(0.1))),
]


def with_optimizer(name, **options):
    return whole_step(lambda weights: PLAIN[name](parameters=weights, **options))


@pytest.mark.parametrize("name", PLAIN)
def test_a_step_is_one_graph_and_tracks_eager(name):
    follows(with_optimizer(name), steps=20)


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_options(name, options):
    follows(with_optimizer(name, **options), steps=3)


def test_the_eager_backend_captures_it_too():
    follows(with_optimizer("AdamW", grad_clip=nn.ClipGradByGlobalNorm(0.5)), backend="eager")


@pytest.mark.parametrize("name", PLAIN)
def test_float64_keeps_its_digits(name):
    paddle.set_default_dtype("float64")
    try:
        follows(with_optimizer(name), steps=3, tolerance=1e-11)
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.parametrize("name", ["Momentum", "AdamW", "Adamax"])
def test_groups_of_parameters(name):
    def optimizer_for(weights):
        own = dict(learning_rate=0.3, weight_decay=0.1, grad_clip=nn.ClipGradByNorm(0.2))
        return PLAIN[name](parameters=[dict(params=weights[:2], **own), dict(params=weights[2:])])

    follows(whole_step(optimizer_for), steps=3)


def test_a_parameters_own_settings():
    own = paddle.ParamAttr(learning_rate=0.3, regularizer=paddle.regularizer.L2Decay(0.2))
    model_for = functools.partial(perceptron, weight_attr=own, bias_attr=False)
    follows(whole_step(lambda weights: optim.Adam(parameters=weights), model_for=model_for))


SCHEDULES = {
    "warm cosine": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 50), 4, 0.0, 0.1),
    "cosine": lambda: lr.CosineAnnealingDecay(0.1, 7),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 3),
    "polynomial": lambda: lr.PolynomialDecay(0.1, 30),
    "noam": lambda: lr.NoamDecay(16, 4),
    "step": lambda: lr.StepDecay(0.1, 2),
    "exponential": lambda: lr.ExponentialDecay(0.1, 0.9),
    "piecewise": lambda: lr.PiecewiseDecay([2, 4], [0.1, 0.05, 0.01]),
    "multistep": lambda: lr.MultiStepDecay(0.1, [2, 4]),
    "lambda": lambda: lr.LambdaDecay(0.1, lambda epoch: 1 / (1 + epoch)),
    "linear": lambda: lr.LinearLR(0.1, 30),
    "one cycle": lambda: lr.OneCycleLR(0.1, 60, phase_pct=0.1),
    "cyclic": lambda: lr.CyclicLR(0.01, 0.1, 2),
}


@pytest.mark.parametrize(
    ("name", "inside"), [("warm cosine", False), *((x, True) for x in SCHEDULES)]
)
def test_a_schedule_costs_no_translation_for_each_step(name, inside):
    def rates(jit):
        weight, schedule = paddle.create_parameter([], "float32"), SCHEDULES[name]()
        weight.set_value(np.zeros([], "float32"))
        optimizer = optim.SGD(schedule, [weight])

        @jit
        def step():
            (weight * 1).backward()
            optimizer.step()
            optimizer.clear_grad()
            if inside:
                schedule.step()

        for _ in range(40):
            step()
            if not inside:
                schedule.step()
            yield weight.item(), schedule.last_lr

    sotjit.reset()
    found = list(rates(sotjit.symbolic_translate(backend="native", full_graph=True)))
    np.testing.assert_allclose(found, list(rates(lambda function: function)), 1e-6)
    assert sotjit.stats().translations <= (10 if inside else 3)


@pytest.mark.parametrize("clip", [None, nn.ClipGradByGlobalNorm(0.5)])
def test_the_optimizer_alone_is_one_native_call(clip):
    def build(jit):
        model = perceptron()
        optimizer = optim.AdamW(0.02, parameters=model.parameters(), grad_clip=clip)
        update = jit(optimizer.step)

        def step(x):
            optimizer.clear_grad()
            model(x).square().mean().backward()
            update()

        return step, model, optimizer

    follows(build)


@pytest.mark.parametrize("compiled_first", [False, True])
def test_training_resumes_from_the_others_checkpoint(compiled_first, tmp_path):
    def train(jit, steps, source=None):
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            step, *parts = with_optimizer("AdamW")(jit)
            for k, part in enumerate(parts if source else ()):
                part.set_state_dict(paddle.load(f"{source}/{k}"))
            results = [step(data(number, 4, 5)) for number in steps]
        for k, part in enumerate(parts):
            paddle.save(part.state_dict(), f"{tmp_path}/{k}")
        return snapshot(results[-1], parts)

    versions = [lambda function: function, sotjit.symbolic_translate(full_graph=True)]
    expected = train(versions[0], range(8))
    train(versions[compiled_first], range(4))
    assert_same(train(versions[not compiled_first], range(4, 8), tmp_path), expected, 2e-4)


def test_a_step_that_fails_changes_only_what_eagers_does():
    def build(jit):
        table = nn.Embedding(4, 5)
        optimizer, log = optim.Adam(0.1, parameters=table.parameters()), []

        @jit
        def train(x, ids):
            log.append("began")
            (table(ids).sum(0) * x).sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        def step(x):
            try:
                train(x, paddle.to_tensor([1, len(x) - 3]))
            except ValueError:
                log.append("failed")
            return " ".join(log)

        return step, table, optimizer

    follows(build, steps=6)


@pytest.mark.parametrize("way", ["set_value", "copy_", "in place"])
def test_weight_averaging(way):
    def build(jit):
        step, model, optimizer = with_optimizer("SGD")(lambda function: function)
        average = perceptron()

        def averaged(x):
            loss = step(x)
            with paddle.no_grad():
                for old, new in zip(average.parameters(), model.parameters()):
                    if way == "set_value":
                        old.set_value(0.9 * old + 0.1 * new)
                    elif way == "copy_":
                        old.copy_(0.9 * old + 0.1 * new, False)
                    else:
                        old.scale_(0.9).add_(0.1 * new)
            return loss

        return jit(averaged), model, optimizer, average

    follows(build)


def test_an_optimizer_with_no_record_breaks_and_stays_right():
    follows(whole_step(lambda weights: optim.Rprop(0.01, parameters=weights)), 3, breaks=1)


def test_the_second_step_of_a_fresh_process_is_one_graph():
    """The first step also makes Paddle import some modules."""
    script = """if True:
        import paddle, sotjit
        model = paddle.nn.Linear(2, 2)
        model.weight.register_hook(lambda g: g).remove()
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        @sotjit.symbolic_translate(full_graph=True)
        def step():
            model(paddle.ones([3, 2])).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        step()
        report = sotjit.explain(step)
        print(len(report.graphs), len(report.breaks))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "0"], done.stderr


def test_an_optimizer_that_is_new_in_each_call_leaves_the_rest_compiled():
    @sotjit.symbolic_translate(backend="native")
    def step(model, optimizer):
        model(paddle.ones([3, 5])).sum().backward()
        optimizer.step()

    sotjit.reset()
    model = perceptron()
    for _ in range(12):
        step(model, optim.Adam(parameters=model.parameters()))
    assert sotjit.stats().native_ops > 0 and sotjit.stats().translations < 12
