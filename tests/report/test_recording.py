import re

import paddle
import pytest

import sotjit
from sotjit.report import findings

SCALE = 3


def branchy(x, mode="a"):
    y = paddle.tanh(x) * len(mode)
    if y.sum() > 0:
        return y * SCALE
    return -y


BRANCH_LINE = branchy.__code__.co_firstlineno + 2


@pytest.fixture(autouse=True)
def fresh():
    sotjit.reset()


def test_explain_gives_the_result_graphs_breaks_and_guards():
    x = paddle.ones([8, 4])
    report = sotjit.explain(branchy, x, mode="ab")
    assert paddle.allclose(report.result, branchy(x, "ab"))
    assert [[node.name for node in graph.nodes] for graph in report.graphs] == [
        ["tanh", "multiply", "sum", "greater_than"],
        ["multiply"],
    ]
    (stop,) = report.breaks
    assert (stop.filename, stop.lineno) == (__file__, BRANCH_LINE) and "paddle.where" in stop.hint
    assert {"x.shape[0] == 8", "mode == 'ab'", "SCALE == 3"} <= set(report.guards)
    assert report.fallbacks == report.recompiles == []


def test_explain_keeps_a_decorated_targets_options_and_its_cache():
    translated, x = sotjit.symbolic_translate(branchy, backend="eager"), paddle.ones([2])
    translated(x)
    for _ in range(2):
        report = sotjit.explain(translated, x)
        assert len(report.graphs) == 2 and "4 ops, none fused" in str(report)
    with sotjit.record() as report:
        translated(x)
    assert str(report).startswith("Nothing was translated")


def test_explain_keeps_the_options_of_a_layers_decorated_forward():
    class Net(paddle.nn.Layer):
        @sotjit.symbolic_translate(backend="eager")
        def forward(self, x):
            return x + 1

    report = sotjit.explain(Net(), paddle.ones([2]))
    assert len(report.graphs) == 1 and not report.breaks and not report.fallbacks


def test_a_fallback_is_reported_apart_from_breaks():
    def fn(x):
        sotjit.psdb.fallback()
        return x

    report = sotjit.explain(fn, paddle.ones([2]))
    assert not report.breaks and report.fallbacks[0].lineno == fn.__code__.co_firstlineno + 1
    assert "Fallback at" in str(report)


def test_a_recompile_gives_the_guard_with_the_old_and_new_value():
    translated = sotjit.symbolic_translate(lambda x, mode: x * len(mode))
    with sotjit.record() as report:
        for rows, dtype, mode in [(8, "float32", "a"), (9, "float32", "a"), (9, "float32", "b")]:
            translated(paddle.ones([rows, 4], dtype), mode)
        translated(paddle.ones([9, 4], "float64"), "b")
    assert [(again.guard, again.old, again.new) for again in report.recompiles] == [
        ("x.shape[0] == 8", "8", "9"),
        ("mode == 'a'", "'a'", "'b'"),
        ("x.dtype is paddle.float32", "paddle.float32", "paddle.float64"),
    ]


def test_the_text_shows_a_repeated_break_and_a_storm_once(monkeypatch):
    monkeypatch.setattr(findings, "STALL", float("inf"))  # A slow recompile would show its graph.
    translated = sotjit.symbolic_translate(lambda xs: branchy(sum(xs)), backend="eager")
    with sotjit.record() as report:
        for length in range(1, 21):
            translated([paddle.ones([2]) for _ in range(length)])
    text = str(report)
    assert len(report.breaks) == 20 and text.count("if y.sum() > 0:") == 1
    assert "len(xs) changed, which cost 19 recompiles" in text
    assert "`len(xs) == 1` failed: was 1, now 2" in text and len(text.splitlines()) < 45


def test_the_text_of_a_large_model_stays_short():
    model = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(8, 2, 16), 4)
    report = sotjit.explain(model, paddle.ones([2, 5, 8]))
    text = str(report)
    assert len(report.guards) > 1000 and len(text.splitlines()) < 45
    assert "src.shape[1] == 5" in text and re.search(r"kernel \d", text) and "__" not in text


def test_calls_are_timed_only_while_recording():
    translated, x = sotjit.symbolic_translate(lambda x: x + 1), paddle.ones([2])
    with sotjit.record() as report:
        for _ in range(3):
            translated(x)
    translated(x)
    (fragment,) = report.fragments
    assert fragment.calls == 3 and fragment.run_seconds > 0
    assert translated._site.fragments == (translated._site.translated[0].run,)
