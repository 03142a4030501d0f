"""A signal handler's exception reaches the function's handlers, in a state that eager can leave."""

import contextlib
import functools
import operator
import signal

import paddle
import pytest
from paddle import nn
from support.systems import C_LIBRARY, SPARE_SIGNAL

import sotjit
from sotjit.runtime import fragment_cuts, translate

jit = sotjit.symbolic_translate(backend="eager")


class Timeout(RuntimeError):
    pass


def fail(error, number, frame):
    raise error


@pytest.fixture(params=[KeyboardInterrupt, Timeout])
def error(request):
    previous = signal.signal(SPARE_SIGNAL, functools.partial(fail, request.param))
    yield request.param
    signal.signal(SPARE_SIGNAL, previous)


def send():
    signal.raise_signal(SPARE_SIGNAL)


class Block:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        pass

    def __exit__(self, kind, *rest):
        self.log.append(kind)


@contextlib.contextmanager
def managed(log):
    try:
        yield
    except BaseException:
        log.append("rolled back")
        raise


def heavy(x):
    return (x @ x @ x).tanh()


@pytest.mark.parametrize("after_a_break", [False, True])
def test_every_open_block_sees_it(error, meanwhile, after_a_break):
    @jit
    def fn(x, log):
        log.append("start")
        try:
            with paddle.no_grad(), Block(log):
                if after_a_break:
                    sotjit.psdb.breakgraph()
                with managed(log):
                    x = heavy(x)
            log.append("finished")
        except error:
            log.append("caught")
        finally:
            log.append("finally")
        return x + 1

    x, log = paddle.ones([8, 8]), []
    fn(x, [])
    meanwhile.append(send)
    assert fn(x, log).equal_all(x + 1) and paddle.is_grad_enabled()
    assert log == ["start", "rolled back", error, "caught", "finally"]
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_it_reaches_a_caller_that_is_suspended(error, meanwhile):
    def inner(x):
        sotjit.psdb.breakgraph()
        return x + 1

    @jit
    def fn(x):
        try:
            return inner(x) @ x @ x
        except error:
            return "caught"

    fn(paddle.ones([8, 8]))
    meanwhile.append(send)
    assert fn(paddle.ones([8, 8])) == "caught"
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_it_reaches_the_handler_through_a_decorated_callee(error, meanwhile):
    inner = jit(heavy)

    @jit
    def fn(x):
        try:
            return inner(x)
        except error:
            return "caught"

    meanwhile.append(send)
    assert fn(paddle.ones([8, 8])) == "caught"
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_a_pure_graph_stops_between_its_ops(error):
    calls = []

    def sending(graph):
        first, second = graph.nodes[:2]
        target, first.target = first.target, lambda *a: (send(), target(*a))[1]
        second.target = calls.append
        return sotjit.backends.eager.compile_graph(graph).run

    with pytest.raises(error):
        sotjit.symbolic_translate(heavy, backend=sending)(paddle.ones([8, 8]))
    assert not calls
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_it_reaches_the_handler_while_the_call_is_translated(monkeypatch):
    @jit
    def fn(x):
        try:
            return heavy(x)
        except KeyboardInterrupt:
            return "caught"

    def interrupted(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(translate, "compile_graph", interrupted)
    assert fn(paddle.ones([8, 8])) == "caught"
    assert sotjit.stats().graphs == 0 and not sotjit.stats().fallbacks


class Training:
    def __init__(self):
        paddle.seed(0)
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        self.optimizer = paddle.optimizer.Adam(0.1, parameters=self.net.parameters())
        self.steps, self.log = 0, []

    def step(self):
        self.steps += 1
        loss = self.net(paddle.ones([3, 2])).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def guarded_step(self, error):
        try:
            loss = self.step()
        except error:
            self.log.append(float(loss))
            return
        self.log.append("done")

    def state(self):
        tensors = [x for p in self.net.parameters() for x in (p, p.grad)] + [paddle.rand([1])]
        return self.steps, *(number for x in tensors for number in x.flatten().tolist())


def state_after(steps):
    plain = Training()
    losses = [float(plain.step()) for _ in range(steps)]
    return pytest.approx(plain.state(), abs=1e-4), losses[-1]


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_step_that_has_updated_the_weights_is_counted(error, meanwhile, backend):
    expected, _ = state_after(4)
    training = Training()
    step = sotjit.symbolic_translate(training.step, backend=backend)
    step(), step(), step()
    meanwhile.append(send)
    with pytest.raises(error):
        step()
    assert training.state() == expected
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_the_handler_around_a_training_step_runs(error, meanwhile, backend):
    expected, loss = state_after(4)
    training = Training()
    step = sotjit.symbolic_translate(training.guarded_step, backend=backend)
    step(error), step(error), step(error)
    meanwhile.append(send)
    step(error)
    assert training.log == ["done"] * 3 + [pytest.approx(loss, abs=1e-5)]
    assert training.state() == expected
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_a_handler_that_does_not_raise_sees_a_whole_step(meanwhile):
    weight, steps, seen = paddle.zeros([]), [0], []

    @jit
    def step():
        steps[0] += 1
        weight.add_(paddle.ones([]))

    previous = signal.signal(SPARE_SIGNAL, lambda *_: seen.append((steps[0], float(weight))))
    try:
        meanwhile.append(send)
        step()
    finally:
        signal.signal(SPARE_SIGNAL, previous)
    assert seen == [(1, 1.0)]
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_it_reaches_the_handler_from_a_function_that_is_not_translated(error):
    plain = sotjit.disable(lambda: send())

    @jit
    def fn(x):
        try:
            with paddle.no_grad():
                plain()
        except error:
            return x + 1

    assert fn(paddle.zeros([])) == 1 and paddle.is_grad_enabled()
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_freeing_a_large_result_does_not_swallow_it(error):
    results = [sotjit.symbolic_translate(lambda x: x + 1)(paddle.ones([2**16]))]
    kill = functools.partial(C_LIBRARY["raise"], SPARE_SIGNAL)
    with pytest.raises(error):
        list(map(operator.call, [kill, results.clear]))  # No bytecode runs between the two.
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def then_writes(x, total, log):
    try:
        x = heavy(x)
    except (KeyboardInterrupt, Timeout):
        log.append("caught")
    total.add_(x.mean())


def then_draws(x, total, log):
    try:
        total.add_(heavy(x).mean())
    except:  # noqa: E722
        log.append("caught")
    return nn.functional.dropout(x)


@contextlib.contextmanager
def catching(log):
    try:
        yield
    except ValueError:
        raise
    except BaseException:
        log.append("caught")


def in_a_context_manager(x, total, log):
    with catching(log):
        total.add_(heavy(x).mean())


@pytest.mark.parametrize("fn", [then_writes, then_draws, in_a_context_manager])
def test_a_lasting_effect_does_not_carry_it_past_the_handler(fn, error, meanwhile):
    x, total, log, compiled = paddle.ones([8, 8]), paddle.zeros([]), [], jit(fn)
    with sotjit.record() as report:
        compiled(x, total, log)
    meanwhile.append(send)
    compiled(x, total, log)
    assert log == ["caught"] and total == 2 and report.graphs and not report.fallbacks


def test_another_handler_costs_a_break_only_if_a_signal_may_raise(meanwhile, monkeypatch):
    @jit
    def fn(x, total):
        try:
            x = heavy(x)
        except Timeout:
            return "caught"
        total.add_(x.mean())

    monkeypatch.setattr(
        fragment_cuts, "_SIGNALS", [SPARE_SIGNAL]
    )  # The test runner may handle others.
    x, total = paddle.ones([8, 8]), paddle.zeros([])
    with sotjit.record() as report:
        fn(x, total)
    assert len(report.graphs) == 1 and not report.breaks
    previous = signal.signal(SPARE_SIGNAL, functools.partial(fail, Timeout))
    try:
        meanwhile.append(send)
        assert fn(x, total) == "caught" and total == 1
    finally:
        signal.signal(SPARE_SIGNAL, previous)
