"""A rolled loop is one native call, which behaves as any other does."""

import concurrent.futures
import os
import signal

import paddle
import paddle.nn.functional as F
import pytest

import sotjit
from sotjit.backends.native.loops import batching, nesting
from sotjit.backends.native.runtime import _runner
from sotjit.backends.native.runtime.profile import profile


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(batching, "_MOST_TURNS", 3)
    sotjit.reset()


def recurrence(x, w):
    h, c, outs = x[0], x[1], []
    for t in range(x.shape[0]):
        h, c = paddle.tanh(h @ w + x[t] @ w) * (t / (t + 1)) + c, h * 0.5
        outs.append(h)
    return paddle.stack(outs) + c


def operands(length):
    x, w = paddle.randn([length, 2, 8]), paddle.randn([8, 8]) * 0.3
    x.stop_gradient = w.stop_gradient = False
    return x, w


def with_gradients(function, x, w):
    y = function(x, w)
    return y, *paddle.grad(y.sum(), [x, w])


def assert_equals_eager(compiled, length):
    x, w = operands(length)
    for a, e in zip(with_gradients(compiled, x, w), with_gradients(recurrence, x, w)):
        assert a.allclose(e, 2e-4, 2e-4)


def jit(function):
    return sotjit.symbolic_translate(function, backend="native", dynamic=True)


def test_any_number_of_turns_and_chunks_equals_eager():
    compiled = jit(recurrence)
    for length in (12, *range(4, 12)):
        assert_equals_eager(compiled, length)
    assert sotjit.stats().graphs == 1


def test_the_number_of_native_calls_does_not_grow_with_the_length():
    compiled, counts = jit(recurrence), []
    with_gradients(compiled, *operands(8))
    for length in (5, 40):
        calls = []
        _runner.set_profiler(lambda labels, _, calls=calls: calls.append(labels))
        try:
            with_gradients(compiled, *operands(length))
        finally:
            _runner.set_profiler(None)
        counts.append(len(calls))
        assert sum("call" in labels for labels in calls) >= 2
    assert counts[0] == counts[1]


def test_a_profile_has_the_kernels_inside_the_loop():
    compiled = jit(recurrence)
    compiled(*operands(8))
    with profile() as times:
        compiled(*operands(9))
    assert "call" in times and not any(times.pop("call"))
    assert all(all(seconds) for seconds in times.values())
    assert any(label.startswith("matmul of ?x?x") for label in times)  # That of a whole chunk.


def test_both_passes_are_loaded_from_the_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path))
    assert_equals_eager(jit(recurrence), 8)
    sotjit.reset()
    monkeypatch.setattr(nesting, "_Nest", None)
    assert_equals_eager(jit(recurrence), 8)
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_threads_run_one_loop_at_different_lengths():
    compiled = jit(recurrence)
    cases = [[x.detach() for x in operands(length)] for length in (200, 301, 150, 77)]
    expected = [compiled(*case) for case in cases]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda case: compiled(*case), cases * 10)]
    assert all(a.equal_all(e) for a, e in zip(results, expected * 10))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_child_of_a_fork_runs_the_loop():
    compiled, case = jit(recurrence), operands(9)
    expected = compiled(*case).numpy()
    if not (child := os.fork()):
        try:
            os._exit(int((compiled(*case).numpy() != expected).any()))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_signal_ends_a_loop_that_would_take_hours():
    def iterate(x, count):
        for _ in range(count):
            x = x.sin() + 1
        return x

    def expire(*_):
        raise TimeoutError

    compiled, x = jit(iterate), paddle.ones([4])
    compiled(x, 5), compiled(x, 7)
    before = signal.signal(signal.SIGVTALRM, expire)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            compiled(x, 10**12)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert compiled(x, 9).allclose(iterate(x, 9))


def test_random_numbers_are_eagers_across_chunks():
    def noisy(x):
        h, outs = x[0], []
        for t in range(x.shape[0]):
            h = F.dropout(h, 0.3) * 0.5 + x[t] * t
            outs.append(h)
        return paddle.stack(outs)

    compiled = jit(noisy)
    for length in (12, 5, 10):
        x, results = paddle.randn([length, 6]), []
        for function in (compiled, noisy):
            paddle.seed(length)
            results.append(function(x))
        assert paddle.allclose(*results, 1e-5, 1e-5)
    assert sotjit.stats().graphs == 1
