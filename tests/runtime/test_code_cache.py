"""The cache and the stated limits."""

import gc
import os
import sys
import threading
import warnings
import weakref

import paddle
import pytest
from support.case_values import in_threads, vec
from support.tracing import check, jit, ops, same

import sotjit
from sotjit import errors, psdb
from sotjit.directives import graph_breaks
from sotjit.opcodes import HANDLERS


def test_a_second_call_is_a_cache_hit():
    sotjit.reset()
    fn = jit(lambda x: x + 1)
    assert same(fn(vec()), fn(vec()))
    assert (sotjit.stats().translations, sotjit.stats().cache_hits) == (1, 1)


def test_at_the_bound_it_warns_once_and_runs_eagerly():
    def fn(x, table, key):
        return x + table[key]

    sotjit.reset()
    table = {f"k{n}": n for n in range(graph_breaks.MAX_FRAGMENTS + 9)}
    with pytest.warns(sotjit.SotjitWarning, match="the guard `key == 'k") as caught:
        assert all(same(jit(fn)(vec(), table, key), vec() + n) for key, n in table.items())
    assert len(caught) == 1
    assert (sotjit.stats().graphs, sotjit.stats().fallbacks) == (graph_breaks.MAX_FRAGMENTS, 1)


@pytest.mark.parametrize("way", ["argument", "closure", "layer", "method"])
def test_the_cache_keeps_no_model_alive(way):
    def run():
        class Net(paddle.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y * 2 if y.sum() > 0 and net else y

        net = Net(3, 3)
        calls = {
            "argument": lambda: sotjit.symbolic_translate(lambda m, x: m(x))(net, vec()),
            "closure": lambda: sotjit.symbolic_translate(lambda x: net(x))(vec()),
            "layer": lambda: sotjit.symbolic_translate(net)(vec()),
            "method": lambda: sotjit.symbolic_translate(net.forward)(vec()),
        }
        assert same(calls[way](), net(vec()))
        return weakref.ref(net), weakref.ref(net.weight)

    sotjit.reset()
    references = run()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert sotjit.stats().graphs >= 1


def test_objects_are_freed_when_the_call_returns():
    class Token:
        pass

    def fn(x, holder):
        token = holder.pop()
        psdb.breakgraph()
        return x + (token is None)

    for _ in range(2):
        holder = [Token()]
        reference = weakref.ref(holder[0])
        gc.disable()
        try:
            jit(fn)(vec(), holder)
            assert reference() is None
        finally:
            gc.enable()


def test_cached_calls_leave_memory_flat():
    def helper(x):
        return x * x.sum().item()

    fn = sotjit.symbolic_translate(lambda x: list(map(helper, [x + 1]))[0] - 1)
    x, blocks = vec(), []
    for _ in range(3):
        for _ in range(2000):
            fn(x)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 100


def test_concurrent_first_calls_translate_once():
    sotjit.reset()
    fn, start = jit(lambda x: x * 2), threading.Barrier(4)
    results = in_threads(*[lambda: start.wait() * 0 + fn(vec())] * 4)
    assert all(same(result, vec() * 2) for result in results)
    assert sotjit.stats().translations == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_runs_and_translates():
    fn = sotjit.symbolic_translate(lambda x: x * 2)
    fn(vec())
    if (child := os.fork()) == 0:
        os._exit(0 if same(fn(vec()), vec() * 2) and same(fn(vec(1, 2)), vec(2, 4)) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_an_internal_error_warns_once_and_doubles_no_effect(monkeypatch):
    def fn(x, log):
        log.append("before")
        x.scale_(2)
        return -x

    monkeypatch.setenv("SOTJIT_STRICT", "0")
    monkeypatch.setattr(errors, "_reported", set())
    monkeypatch.setitem(HANDLERS, "UNARY_NEGATIVE", lambda *_: 1 / 0)
    x, log = vec(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            sotjit.reset()
            result = jit(fn)(x, log)
    assert log == ["before"] * 2 and same(result, vec() * -4)
    assert len(caught) == 1 and sotjit.stats().fallbacks == 1


def test_a_graph_that_fails_on_its_data_has_eagers_effects():
    def fn(x, index, log):
        log.append(paddle.rand([1]))
        x.scale_(2)
        try:
            picked = paddle.gather(x, index)
            x.scale_(10)
            log.append(picked)
        except (IndexError, ValueError):
            log.append("failed")

    seen = []
    sotjit.reset()
    for version in (fn, sotjit.symbolic_translate(fn)):
        paddle.seed(0)
        x, log = vec(), []
        for index in (1, 7, 2):
            version(x, paddle.to_tensor([index]), log)
        seen.append(str((x, log)))
    assert seen[0] == seen[1]
    assert (sotjit.stats().graphs, sotjit.stats().breaks) == (1, 0)


def test_a_loop_that_waits_for_another_thread_ends(monkeypatch):
    def fn(x, flags):
        y = x + 1
        while not flags["go"]:
            pass
        return y

    monkeypatch.setattr(graph_breaks, "MAX_IDLE_INSTRUCTIONS", 2000)
    flags = {"go": False}
    threading.Timer(0.5, flags.update, [{"go": True}]).start()
    report = sotjit.explain(fn, vec(), flags)
    assert ops(report) == [["add"]] and "too many instructions" in report.fallbacks[0].reason


def test_a_large_graph_is_split_where_a_loop_repeats(monkeypatch):
    def fn(x):
        for step in range(400):
            x = x * 0.5 + step
        return x

    monkeypatch.setattr(graph_breaks, "SPLIT_NODES", 50)
    sotjit.reset()
    assert same(jit(fn)(vec()), fn(vec()))
    assert 3 <= sotjit.stats().graphs <= 4 and sotjit.stats().fallbacks == 0


def test_deep_recursion_goes_on_past_the_inlining_limit():
    def count_down(x, depth):
        return x if depth == 0 else count_down(x + 1, depth - 1)

    check(count_down, vec(), 100)
    sotjit.reset()
    assert same(jit(count_down)(vec(), 700), vec() + 700)
    assert 0 < sotjit.stats().translations < 9
