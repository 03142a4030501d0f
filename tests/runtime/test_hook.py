"""The PEP 523 hook."""

import bdb
import json
import signal
import sys
import threading

import paddle
import pytest
from support.case_values import vec
from support.tracing import check, jit, ops, same

import sotjit
from sotjit import psdb
from sotjit.graph import eager_probe
from sotjit.runtime import _hook

# CPython makes this call, since the tracer does not know the function.
call_in_cpython = lambda fn, *args: next(iter(lambda: fn(*args), None))


def double(x, /, gain=2, *rest, bias=0, **more):
    return [x * gain + bias + len(rest) + len(more)]


def test_a_frame_called_from_cpython_is_translated():
    def fn(x):
        return next(iter(lambda: double(x, 3, "extra", bias=1, x=0), None))

    report = sotjit.explain(fn, vec())
    assert same(report.result[0], vec() * 3 + 3) and ops(report) == [
        ["multiply", "add", "add", "add"]
    ]


@pytest.mark.parametrize("read", [float, bool, paddle.Tensor.item])
def test_a_callback_is_translated_after_its_library_has_read_a_tensor(read):
    def update(total, x):
        return (x * 2).sum()

    library = {}
    source = "def solve(f, x, read):\n    if read(x.sum()):\n        return f(None, x)"
    exec(compile(source, json.__file__, "exec"), library)
    solve = library["solve"]
    report = sotjit.explain(lambda x: solve(update, x, read), vec())
    assert same(report.result, (vec() * 2).sum()) and ops(report) == [["multiply", "sum"]]


def test_an_error_in_a_hooked_frame_reaches_the_caller():
    def fails(x):
        raise KeyError((x + 1).shape[0])

    with pytest.raises(KeyError, match="3"):
        jit(lambda x: call_in_cpython(fails, x))(vec())


def test_the_hook_is_on_only_at_a_break_and_only_for_this_thread():
    seen = []

    def elsewhere(x):
        seen.append(psdb.in_sot() or (x + 1).shape)

    def fn(x):
        seen.append(_hook.is_installed())
        thread = threading.Thread(target=elsewhere, args=[x])
        thread.start()
        thread.join()

    jit(fn)(vec())
    assert seen == [True, [3]] and not _hook.is_installed()


def test_libraries_and_frames_without_tensors_are_skipped():
    def plain(number):
        return [number + 1]

    report = sotjit.explain(lambda x: (json.dumps([1], indent=1), call_in_cpython(plain, 1)), vec())
    assert report.result == ("[\n 1\n]", [2])
    assert not any("plain" in info.function or "json" in info.filename for info in report.fragments)


def test_disable_covers_a_function_and_its_callees():
    def callee(x):
        return x * (2 if psdb.in_sot() else 3)

    outer = sotjit.disable(lambda x: callee(x + 1))
    assert ops(check(lambda x: outer(x - 1) / 2, vec(), graphs=2, breaks=1)) == [
        ["subtract"],
        ["divide"],
    ]


def test_it_survives_paddles_own_hook():
    theirs = paddle.jit.to_static(lambda x: x * 5, full_graph=False)
    untraced = sotjit.disable(lambda x: theirs(x))

    def fn(x):
        return call_in_cpython(double, untraced(x + 1))[0]

    report = sotjit.explain(fn, vec())
    assert same(report.result, (vec() + 1) * 10) and ops(report)[1][0] == "multiply"
    assert not _hook.is_installed()


def test_a_debugger_sees_the_plain_function():
    lines = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is fn.__code__:
                lines.append((frame.f_lineno - fn.__code__.co_firstlineno, sorted(frame.f_locals)))

    def fn(x):
        y = x + 1
        return y * 2

    compiled, before = jit(fn), sys.gettrace()
    compiled(vec())
    try:
        assert same(Debugger().runcall(compiled, vec()), fn(vec()))
    finally:
        sys.settrace(before)
    assert lines == [(1, ["x"]), (2, ["x", "y"])]


def test_an_interrupt_reaches_the_users_handler():
    def fn(x):
        try:
            x = x + 1
            signal.raise_signal(signal.SIGINT)
            return x
        except KeyboardInterrupt:
            return -x

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert same(jit(fn)(vec()), -(vec() + 1)) and not _hook.is_installed()
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_at_any_moment_runs_the_cleanup_of_open_blocks(error):
    def spin(x, log):
        try:
            with paddle.no_grad():
                arm()
                while True:
                    x = x * 1
                    x = x if x.sum().item() else -x
        except error:
            log.append("caught")
        finally:
            log.append("finally")

    def handler(number, frame):
        raise error

    arm = sotjit.disable(lambda: signal.setitimer(signal.ITIMER_REAL, delay))
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        for delay in (0.3, *(0.002 + step * 1e-5 for step in range(20))):  # noqa: B007
            log = []
            jit(spin)(vec(), log)
            assert log == ["caught", "finally"] and paddle.is_grad_enabled()
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_signal_in_a_dry_run_is_not_taken_for_the_ops_error(monkeypatch):
    def handler(number, frame):
        raise TimeoutError

    def run_once(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGALRM)

    monkeypatch.setattr(eager_probe, "run", run_once)
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(TimeoutError):
            jit(lambda x: x.nonzero())(vec())
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_paddles_hook_does_not_trace_the_compiler():
    ours = sotjit.symbolic_translate(lambda x: x * 5 + 1)
    theirs = paddle.jit.to_static(lambda x: ours(x) - 1, full_graph=False)
    with sotjit.record() as report:
        for function, offset in (theirs, 0), (paddle.jit.to_static(ours, full_graph=False), 1):
            assert same(function(vec()), vec() * 5 + offset)
    assert not report.fallbacks
