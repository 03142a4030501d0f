"""A saved `while` loop with stable sizes becomes one native call, with the branches inside it."""

import concurrent.futures
import signal

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from saved.exporting import check, normal, save, save_legacy

import sotjit
from sotjit.backends.native.runtime import _runner
from sotjit.saved import hot_loops

LIMIT = InputSpec([], "int64")


def native_calls(model, *inputs):
    calls = []
    _runner.set_profiler(lambda labels, _: calls.append(labels))
    try:
        model(*inputs)
    finally:
        _runner.set_profiler(None)
    return len(calls)


def is_one_call(model, x):
    model(x, np.array(200))
    return native_calls(model, x, np.array(3)) == native_calls(model, x, np.array(90))


def zero():
    return paddle.zeros([], "int64")


class Recurrent(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, x, limit):
        h, step = x * 2, zero()
        while step < limit:
            h = (self.linear(h) * 0.5 + x).tanh() + 1 / paddle.shape(x)[0].astype("float32")
            step += 1
        return h, step


def branching(x, limit):
    step, evens = zero(), zero()
    while step < limit:
        if step % 3 == 0:
            x = x.cos() * 0.5
            evens += 1
        else:
            x = x * 0.9 + 0.1
        if step % 2 == 0:
            x = x + 0.25
        step += 1
    return x, evens


def trading_places(x, limit):
    a, b, c, step = x + 1, x * 2, x * 3, zero()
    while step < limit:
        a, b, c = b, a, c * 0.5 + a
        step += 1
    return a, b, c


def nested(x, limit):
    step = zero()
    while step < limit:
        inner = zero()
        while inner < step % 3:
            x = x.sin() * 0.5 + 1
            inner += 1
        x = x * 0.9
        step += 1
    return x


def growing(x, limit):
    step = zero()
    while step < limit:
        x = paddle.concat([x, x[-1:] * 0.5])
        step += 1
    return x


def widening_on_one_side(x, limit):
    step = zero()
    while step < limit:
        y = paddle.concat([x, x]) if step % 2 == 0 else x * 0.5
        x = x * 0.5 + y.mean(0) * 0.25
        step += 1
    return x


def calls_for(*cases):
    return [[normal(rows, 4), np.array(limit)] for rows, limit in cases]


@pytest.mark.parametrize("model", [Recurrent, branching, trading_places, nested])
def test_a_stable_loop_equals_paddle_and_is_one_call(model, tmp_path, monkeypatch):
    save(model() if model is Recurrent else model, tmp_path, [None, 4], LIMIT)
    calls = calls_for((2, 70), (2, 0), (2, 1), (2, 6), (3, 5), (3, 81), (1, 40), (2, 7))
    check(tmp_path, *calls)
    loaded = sotjit.load(tmp_path)
    assert is_one_call(loaded, normal(2, 4))
    results = [loaded(*call) for call in calls]
    monkeypatch.setattr(hot_loops.HotLoop, "finish", lambda *_: False)
    np.testing.assert_equal(results, [loaded(*call) for call in calls])


@pytest.mark.parametrize("model", [growing, widening_on_one_side])
def test_a_loop_whose_sizes_change_stays_in_python(model, tmp_path):
    save(model, tmp_path, [None, 4], LIMIT)
    check(tmp_path, *calls_for((2, 70), (2, 3)))
    assert not is_one_call(sotjit.load(tmp_path), normal(2, 4))


def test_a_loop_with_a_large_state_stays_in_python(tmp_path):
    save(trading_places, tmp_path, [None, 4], LIMIT)
    assert not is_one_call(sotjit.load(tmp_path), normal(10_000, 4))


def test_a_side_that_first_runs_late_is_joined_afterwards(tmp_path):
    def model(x, limit):
        step = zero()
        while step < limit:
            x = x.sin() + 1 if step < 100 else x * 0.99
            step += 1
        return x

    save(model, tmp_path, [None, 4], LIMIT)
    check(tmp_path, *calls_for((2, 90), (2, 300), (2, 120)))
    loaded = sotjit.load(tmp_path)
    loaded(normal(2, 4), np.array(300))
    assert is_one_call(loaded, normal(2, 4))


def test_it_follows_a_change_of_the_weights(tmp_path):
    layer, x = Recurrent(), normal(2, 4)
    save(layer, tmp_path, [None, 4], LIMIT)
    loaded = sotjit.load(tmp_path)
    assert is_one_call(loaded, x)
    for parameter in (*loaded.parameters(), *layer.parameters()):
        parameter.set_value(paddle.full_like(parameter, 0.1))
    expected = Recurrent.forward(layer, paddle.to_tensor(x), paddle.to_tensor(5))[0]
    np.testing.assert_allclose(loaded(x, np.array(5))[0], expected.numpy(), 1e-5, 1e-5)


def test_threads_share_it(tmp_path):
    loaded = sotjit.load(save(branching, tmp_path, [None, 4], LIMIT))
    calls = calls_for((2, 300), (3, 301), (2, 77), (5, 90))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda call: loaded(*call), calls * 5)]
    np.testing.assert_equal(results, [loaded(*call) for call in calls] * 5)


def test_a_bad_index_in_a_late_turn_raises(tmp_path):
    def model(x, limit):
        total, step = x[0] * 0, zero()
        while step < limit:
            total += paddle.gather(x, step.reshape([1])).sum(0)
            step += 1
        return total

    loaded = sotjit.load(save(model, tmp_path, [300, 4], LIMIT), full_graph=True)
    assert is_one_call(loaded, x := normal(300, 4))
    with pytest.raises((ValueError, IndexError), match="index"):
        loaded(x, np.array(301))
    np.testing.assert_allclose(loaded(x, np.array(300))[0], x.sum(0), 1e-4, 1e-4)


def test_a_signal_ends_an_endless_loop(tmp_path):
    def expire(*_):
        raise KeyboardInterrupt

    loaded = sotjit.load(save(branching, tmp_path, [None, 4], LIMIT))
    assert is_one_call(loaded, x := normal(2, 4))
    before = signal.signal(signal.SIGVTALRM, expire)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            loaded(x, np.array(2**60))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert is_one_call(loaded, x)


def test_the_loop_of_an_old_program(tmp_path):
    def build():
        x, limit = paddle.static.data("x", [None, 4]), paddle.static.data("limit", [], "int64")
        _, y = paddle.static.nn.while_loop(
            lambda step, _: step < limit,
            lambda step, y: (step + 1, y + x),
            [zero(), x * 2],
        )
        return [x, limit], [y]

    loaded, x = sotjit.load(save_legacy(build, tmp_path, legacy_format=True)), normal(2, 4)
    assert is_one_call(loaded, x)
    for limit in (0, 1, 4):
        np.testing.assert_allclose(loaded(x, np.array(limit))[0], x * (2 + limit), 1e-5)
