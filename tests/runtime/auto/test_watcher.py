"""`install(auto=True)` finds the outermost code that repeats, and compiles it where that pays."""

import gc
import itertools
import queue
import signal
import sys
import textwrap
import threading
import time
import traceback
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from support.auto_runs import follows_eager, make_job, ops, under_auto, used
from support.tracing import same

import sotjit
from sotjit.backends import eager
from sotjit.runtime import _hook
from sotjit.runtime.auto import forecast, tiering_policy
from sotjit.runtime.auto.compile_budget import Budget

STEP = """
loss = model(paddle.randn([6, 4])).square().mean()
loss.backward()
optimizer.step()
optimizer.clear_grad()
"""
FORMS = {
    "function": """
def step():
    STEP
    return loss
losses = [float(step()) for _ in range(40)]
""",
    "module": """
for turn in range(40):
    STEP
    losses.append(loss.item())
    if turn % 10 == 9:
        print(turn)
""",
    "while": """
def main(turn=0):
    while turn < 40:
        STEP
        losses.append(float(loss.numpy()))
        turn += 1
main()
""",
    "epochs": """
def fit(callbacks):
    try:
        for epoch in range(10):
            for _ in range(4):
                STEP
                for callback in callbacks:
                    callback(loss)
    except KeyboardInterrupt:
        print("stopped")
    finally:
        print("done")
fit([lambda loss: losses.append(loss.numpy().item())])
""",
    "generator": """
def train():
    while True:
        STEP
        yield loss.item()
losses = [loss for _, loss in zip(range(40), train())]
""",
}


def run_form(form):
    lines = FORMS[form].splitlines()
    indented = (textwrap.indent(STEP, x[:-4]) if x.endswith("STEP") else x for x in lines)
    names = dict(zip(("model", "optimizer"), make_job()), paddle=paddle, losses=[])
    exec(compile("\n".join(indented), f"{form}.py", "exec"), names)
    return [*names["losses"], *(x.sum().item() for x in names["model"].state_dict().values())]


@pytest.mark.parametrize("form", FORMS)
def test_a_step_becomes_one_graph_wherever_its_loop_is(form):
    (step,) = used(follows_eager(lambda: run_form(form), backend="auto"))
    assert {"linear", "gradients", "momentum_"} <= ops(step)
    assert len(step.kernels()) > 10 and step.calls > 10


def test_paddles_own_fit_is_compiled_whole():
    def fit():
        network, optimizer = make_job()
        model = paddle.Model(network)
        model.prepare(optimizer, nn.MSELoss())
        data = paddle.io.TensorDataset([paddle.randn([240, 4]), paddle.randn([240, 2])])
        model.fit(data, batch_size=4, shuffle=False, verbose=0)
        return network[0].weight.numpy()

    assert any({"linear", "gradients", "momentum_"} <= ops(x) for x in used(follows_eager(fit)))


def test_the_code_around_a_break_in_a_callee_is_compiled():
    def step(x):
        y = (x.sin() * 2 + 1).cos().exp().tanh()
        scale = float(np.sort(y.numpy())[0])
        return (y.tanh() + 3).log().sin().sum() * scale

    report = follows_eager(lambda: [step(paddle.full([4], k / 9)).item() for k in range(40)])
    assert [("exp" in ops(x), "log" in ops(x)) for x in used(report)] == [(1, 0), (0, 1)]


def test_sizes_that_vary_inside_an_object_are_symbols_before_anything_is_compiled():
    def train():
        model, optimizer = make_job()
        for size in range(3, 40):
            batch = {"features": [paddle.ones([size, 4]).cumsum(0)], "log": np.sort([size])}
            model(batch["features"][0]).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return model[0].weight.numpy()

    (compiled,) = (x for x in follows_eager(train, backend="auto").fragments if x.groups)
    assert compiled.graph.symbols and compiled.calls > 15


def test_a_statement_whose_guards_keep_failing_is_left_out():
    def train():
        model, _ = make_job()
        schedule = paddle.optimizer.lr.PiecewiseDecay(
            [*range(1, 60)], [*np.linspace(0.1, 0, 60).tolist()]
        )
        optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
        for _ in range(50):
            model(paddle.randn([6, 4])).square().mean().backward()
            optimizer.step()
            schedule.step()
            optimizer.clear_grad()
        return model[0].weight.numpy()

    report = follows_eager(train)
    (step,) = used(report)
    assert "sgd_" in ops(step) and step.calls > 25 and len(report.graphs) == 3


def test_code_that_keeps_recompiling_goes_back_to_eager_for_good():
    def program():
        x, total = paddle.ones([2]), 0.0
        for turn in range(600):
            settings = type("Settings", (), {"scale": turn})()
            y = (x * settings.scale).sin().cos().exp().tanh().sum()
            total += y.numpy()
        return total

    report = follows_eager(program)
    assert len(report.graphs) <= 6 and not used(report)
    assert "Hot code that was not compiled" in str(report) and "keeps failing" in str(report)


def test_the_report_names_hot_code_that_cannot_be_compiled(tmp_path):
    def program():
        x = paddle.ones([4])
        for _ in range(300):
            x = paddle.to_tensor(np.sort(x.numpy()))
        return x.numpy()

    report = follows_eager(program)
    report.save_html(page := tmp_path / "report.html")
    line = f"test_watcher.py:{program.__code__.co_firstlineno + 3} in {program.__qualname__}: "
    assert line in str(report) and "Hot code that was not compiled" in page.read_text()


def first_compiled_turn(turns):
    before = sotjit.stats().native_ops
    model, x = nn.Conv2D(16, 16, 3), paddle.ones([8, 16, 64, 64])
    for turn in turns:
        model(x).tanh().exp().sum()
        if sotjit.stats().native_ops > before:
            return turn
    return None


def test_a_long_loop_is_compiled_early_and_at_the_same_turn_in_each_run(empty_cache):
    run = lambda turns: under_auto(lambda: first_compiled_turn(turns), now=False, backend="auto")[0]
    assert 3 < run(range(5000)) == run(range(5000)) < 30 < run(itertools.count())


def test_little_more_is_expected_at_the_end_of_a_counted_loop():
    def expected_at_the_end(turns):
        budget = Budget(now=False)
        for _ in turns:
            budget.past += 1
            budget.look_ahead(sys._getframe())
        return budget.expected(100, since=0)

    assert expected_at_the_end(range(100)) < 15
    assert expected_at_the_end(map(int, range(100))) == 100  # A `map` does not tell its length.


def test_a_short_loop_and_tiny_work_are_left_alone():
    def program():
        first_compiled_turn(range(10))
        x = paddle.ones([3])
        for _ in range(50_000):
            x.sin()

    _, report = under_auto(program, now=False, backend="auto")
    assert not report.graphs and "longer than it saves" in str(report)


def test_the_closure_of_lbfgs_is_compiled_and_the_step_replaced():
    def fit():
        paddle.seed(0)
        model, x = nn.Linear(3, 1), paddle.randn([20, 3])
        optimizer = paddle.optimizer.LBFGS(0.05, 3, parameters=model.parameters())

        def closure():
            optimizer.clear_grad()
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            return loss

        losses = [float(optimizer.step(closure)) for _ in range(12)]
        steps.append(paddle.optimizer.LBFGS.step)
        return losses

    steps = []
    (closure,) = used(follows_eager(fit, backend="auto"))
    assert "gradients" in ops(closure) and steps[1] is not steps[0] is paddle.optimizer.LBFGS.step


def test_each_request_may_have_a_thread_of_its_own():
    def serve():
        model, answers = make_job()[0].eval(), []

        def handle(number):
            y = model(paddle.full([2, 4], number / 10))
            answers.append(y.tanh().exp().sin().cos().abs().sqrt().log().sum().item())

        for number in range(40):
            (thread := threading.Thread(target=handle, args=[number])).start()
            thread.join()
        return answers

    (handler,) = used(follows_eager(serve))
    assert {"linear", "log"} <= ops(handler) and handler.calls > 20


def test_a_decorated_caller_still_makes_one_graph():
    model, x = make_job()[0].eval(), paddle.ones([3, 4])
    sotjit.install(auto=True, now=True)
    for target in (model, lambda x: model(x)):
        report = sotjit.explain(sotjit.symbolic_translate(target, full_graph=True), x)
        assert len(report.graphs) == 1 and same(report.result, model(x))


def test_disabled_code_and_static_mode_are_left_alone(tmp_path):
    model, x = make_job()[0].eval(), paddle.ones([3, 4])
    predict = lambda: model(x).tanh().exp()
    loop = sotjit.disable(lambda: [predict() for _ in range(40)][-1])
    sotjit.install(auto=True, now=True, backend="eager")
    expected = loop()
    assert sotjit.stats().translations == 0
    for _ in range(40):
        predict()
    hits = sotjit.stats().cache_hits
    assert hits and same(loop(), expected) and sotjit.stats().cache_hits == hits
    paddle.jit.save(model, str(tmp_path / "m"), [paddle.static.InputSpec([None, 4])])
    assert same(paddle.jit.load(str(tmp_path / "m"))(x), model(x))


def test_no_layer_or_optimizer_is_kept_alive():
    def train(model, optimizer):
        for _ in range(30):
            model(paddle.ones([3, 4])).sum().backward()
            optimizer.step()

    sotjit.install(auto=True, now=True)
    train(*(job := make_job()))
    assert sotjit.stats().native_ops
    references = [*map(weakref.ref, (*job, job[0][0].weight))]
    del job
    gc.collect()
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize("stop", [sotjit.uninstall, sotjit.reset])
def test_a_running_loop_lets_go_of_its_regions(stop):
    sotjit.install(auto=True, now=True, backend="eager")
    x, hits = paddle.ones([3]), []
    for turn in range(32):
        x = (x * 2).sin().cos().exp().tanh()
        hits.append(sotjit.stats().cache_hits)
        if turn == 29:
            stop()
    assert hits[29] > hits[28] and hits[31] == hits[30]
    sotjit.uninstall()
    assert not _hook.is_installed()


def test_a_comprehension_of_layer_calls_is_compiled():
    def program():
        model = nn.Sequential(make_job()[0], nn.Tanh(), nn.Linear(2, 2), nn.Tanh()).eval()
        return [model(paddle.full([2, 4], k / 10)).numpy() for k in range(40)]

    assert any("linear" in ops(x) and x.calls > 10 for x in used(follows_eager(program)))


def test_a_feeding_thread_does_not_move_the_switch():
    def feed(batches, pause):
        for _ in range(60):
            batches.put(paddle.ones([8, 16, 64, 64]).sin().cos())
            time.sleep(pause)

    def program(pause):
        (feeder := threading.Thread(target=feed, args=(batches := queue.Queue(), pause))).start()
        turn = first_compiled_turn(batches.get().shape and k for k in range(5000))
        feeder.join()
        return turn

    run = lambda pause: under_auto(lambda: program(pause), now=False, backend="auto")[0]
    assert 3 < run(0) == run(0.01) < 60


def test_watching_that_leads_to_nothing_rests():
    def program():
        x, start = paddle.ones([3]), _hook.events_seen()
        for _ in range(100_000):
            x = x.sin()
            np.isscalar(x)
        return _hook.events_seen() - start

    with mock.patch.object(tiering_policy, "_may_pay", return_value=False):
        events, _ = under_auto(program, now=False)
    assert 0 < events < 100_000 * 30 / 2  # Half of what one line's visits would cost.


def test_a_fault_in_the_search_leaves_the_program_to_python(monkeypatch):
    monkeypatch.setenv("SOTJIT_STRICT", "0")
    monkeypatch.setattr(tiering_policy, "_may_pay", lambda *_: 1 / 0)
    with pytest.warns(sotjit.SotjitWarning, match="ZeroDivisionError"):
        assert not follows_eager(lambda: run_form("module")).graphs


def test_a_compile_that_was_interrupted_is_made_later():
    def backend(graph):
        compiles.append(graph)
        if len(compiles) == 1:
            signal.raise_signal(signal.SIGINT)
        return eager.compile_graph(graph).run

    def program():
        x = paddle.ones([3])
        for _ in range(40):
            try:
                x = (x * 2).sin().cos().exp().tanh()
            except KeyboardInterrupt as error:
                frames.extend(each.name for each in traceback.extract_tb(error.__traceback__))

    compiles, frames = [], []
    under_auto(program, backend=backend)
    assert len(compiles) == 2 and frames == ["program"]


def test_the_forecast_reads_no_loop_that_an_error_is_ending():
    def batches():
        try:
            yield from range(9)
        finally:
            readable.append(forecast.can_read_loops(sys._getframe()))

    readable = [forecast.can_read_loops(sys._getframe())]
    with pytest.raises(ZeroDivisionError):
        for _ in batches():
            for divisor in range(3):
                readable.append(1 / divisor)
    assert readable == [True, False]


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="auto cannot be 'yes'"):
        sotjit.install(auto="yes")
    with pytest.raises(ValueError, match="now=True needs auto=True"):
        sotjit.install(now=True)
