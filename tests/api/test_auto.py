"""`install(auto=True)` compiles what has run long enough to pay for it, and changes no result."""

import collections
import gc
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from support.tracing import same

import sotjit
from sotjit.runtime.auto import cost_model


@pytest.fixture(autouse=True)
def installed():
    sotjit.reset()
    sotjit.install(auto=True)
    yield
    sotjit.uninstall()


@pytest.fixture
def slow(monkeypatch):
    """Each Layer and update counts as much longer, so that a few calls pay."""
    monkeypatch.setattr(cost_model, "_LAYER", 0.1)
    monkeypatch.setattr(cost_model, "_UPDATE", 0.1)


def network():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.2), nn.Linear(8, 2))


def train(update, sizes=(6,) * 14):
    model = network()
    optimizer, losses = paddle.optimizer.Momentum(0.1, parameters=model.parameters()), []
    for size in sizes:
        loss = model(paddle.randn([size, 4])).square().mean()
        loss.backward()
        update(optimizer, loss)
        optimizer.clear_grad()
        losses.append(loss.item())
    return [*losses, *(x.sum().item() for x in model.state_dict().values())]


def functions(report):
    return sorted(info.function for info in report.fragments)


@pytest.mark.parametrize("method", ["step", "minimize"])
def test_a_training_loop_follows_eager(slow, method):
    update = lambda optimizer, loss: getattr(optimizer, method)(*[loss][: method == "minimize"])
    with sotjit.record() as report:
        figures = train(update)
    assert functions(report) == [f"Optimizer.{method}", "Sequential.forward"], str(report)
    assert len(report.graphs) == 2 and not report.breaks and not report.fallbacks
    sotjit.uninstall()
    np.testing.assert_allclose(figures, train(update), 1e-4, 1e-5)


def test_sizes_that_have_varied_are_symbols_at_once(slow):
    with sotjit.record() as report:
        train(lambda *_: None, range(3, 17))
    assert functions(report) == ["Sequential.forward"] and report.fragments[0].calls > 8


def test_a_rare_kind_of_call_stays_eager_until_it_has_paid(slow, monkeypatch):
    model, x = network(), paddle.ones([3, 4])
    for _ in range(20):
        model(x)
    monkeypatch.setattr(cost_model, "_LAYER", 0.01)
    model.eval()
    counts = []
    with paddle.no_grad():
        for _ in range(30):
            model(x[:2])
            counts.append(sotjit.stats().translations)
    assert counts[:5] == [1] * 5 and counts[-1] == 2


def test_short_and_tiny_work_is_left_alone():
    train(lambda optimizer, _: optimizer.step())
    tiny, x = nn.ReLU(), paddle.ones([3])
    for _ in range(100_000):
        tiny(x)
    assert sotjit.stats().translations == 0


def test_real_work_is_compiled_at_the_same_call_in_each_run():
    def first_compiled_call():
        sotjit.reset()
        sotjit.install(auto=True, backend="eager")
        model, x = nn.Conv2D(64, 64, 3), paddle.ones([8, 64, 32, 32])
        return next(k for k in range(100) if model(x) is None or sotjit.stats().graphs)

    assert 3 < first_compiled_call() == first_compiled_call()


def test_a_decorated_caller_still_makes_one_graph():
    model, x = network().eval(), paddle.ones([3, 4])
    for target in (model, lambda x: model(x)):
        report = sotjit.explain(sotjit.symbolic_translate(target, full_graph=True), x)
        assert len(report.graphs) == 1 and same(report.result, model(x))


def test_disabled_code_and_static_mode_are_left_alone(slow, tmp_path):
    model, x = network().eval(), paddle.ones([3, 4])

    @sotjit.disable
    def loop():
        return [model(x) for _ in range(20)][-1]

    expected = loop()
    assert sotjit.stats().translations == 0
    for _ in range(20):
        model(x)
    assert sotjit.stats().translations == 1
    paddle.jit.save(model, str(tmp_path / "m"), [paddle.static.InputSpec([None, 4])])
    assert same(paddle.jit.load(str(tmp_path / "m"))(x), expected)


def test_an_error_is_eagers_and_the_next_call_is_outermost(slow):
    model = network().eval()
    for _ in range(20):
        model(paddle.ones([3, 4]))
        with pytest.raises(ValueError, match="InvalidArgument"):
            model(paddle.ones([3, 5]))
    assert sotjit.stats().graphs == 1


def test_no_layer_or_optimizer_is_kept_alive(slow):
    model = network()
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    for _ in range(14):
        model(paddle.ones([3, 4])).sum().backward()
        optimizer.step()
    assert sotjit.stats().graphs == 2
    references = [*map(weakref.ref, (model, optimizer, model[0].weight))]
    del model, optimizer
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_uninstall_gives_back_paddles_methods():
    patched = nn.Layer.__call__, paddle.optimizer.AdamW.step
    sotjit.uninstall()
    assert [x.__wrapped__ for x in patched] == [nn.Layer.__call__, paddle.optimizer.AdamW.step]
    with pytest.raises(ValueError, match="auto cannot be 'yes'"):
        sotjit.install(auto="yes")


SCRIPT = """
import paddle
model = paddle.nn.Conv2D(64, 64, 3)
for _ in range({}):
    model(paddle.ones([8, 64, 32, 32]))
"""


@pytest.mark.parametrize(
    ("flags", "calls", "said"),
    [([], 1, "sotjit run --auto"), (["--auto"], 1, "too rare"), (["--auto"], 40, "1 graph")],
)
def test_the_command_compiles_or_says_what_to_try(tmp_path, flags, calls, said):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(calls))
    command = [sys.executable, "-m", "sotjit", "run", "--explain", *flags, script]
    assert said in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_group_of_parameters_may_be_any_dict(slow):
    def weight():
        model = network()
        group = collections.OrderedDict(params=model.parameters())
        optimizer = paddle.optimizer.SGD(0.1, [group])
        for _ in range(14):
            model(paddle.randn([6, 4])).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return model[0].weight.numpy()

    with sotjit.record() as report:
        compiled = weight()
    assert functions(report) == ["Optimizer.step", "Sequential.forward"]
    sotjit.uninstall()
    np.testing.assert_allclose(compiled, weight(), 1e-4, 1e-5)


class Repeater(nn.Layer):
    def forward(self, x, count):
        for _ in range(count.item()):
            x = x + 1
        return x


def test_the_code_after_a_break_pays_for_its_translations_too(slow):
    sotjit.install(auto=True, backend="eager")
    model, x = Repeater(), paddle.zeros([2])
    run = lambda count: model(x, paddle.to_tensor(count)).tolist() == [count] * 2
    assert all(run(1) for _ in range(30))
    before = sotjit.stats().translations
    assert before == 2 and all(run(count) for count in range(2, 20))
    assert 0 < sotjit.stats().translations - before <= 18 // 3
