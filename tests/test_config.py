"""The environment's variables, and the progress line."""

import io
import logging
import os
import subprocess
import sys
import threading

import paddle
import pytest

import sotjit
from sotjit import config
from sotjit.backends import eager
from sotjit.runtime import progress


def branchy(x, mode="a"):
    y = paddle.tanh(x * 2) + len(mode)
    return y if y.sum() > 0 else -y


@pytest.fixture(autouse=True)
def fresh():
    sotjit.reset()
    yield
    for topic in config.LOG_TOPICS:
        config.logger(topic).setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ("breaks", f"test_config.py:{branchy.__code__.co_firstlineno + 2}: a branch depends"),
        ("recompiles", "`mode == 'a'` failed: was 'a', now 'bc'"),
        ("guards", "x.shape[0] == 7"),
        ("graphs", "float32[7] = tanh("),
        ("bytecode", "fragment of branchy"),
    ],
)
def test_a_log_topic_turns_on_its_logger_alone(topic, expected, monkeypatch, caplog):
    monkeypatch.setenv("SOTJIT_LOG", topic)
    translated = sotjit.symbolic_translate(branchy)
    translated(paddle.ones([7]), "a")
    translated(paddle.ones([7]), "bc")
    assert {record.name for record in caplog.records} == {f"sotjit.{topic}"}
    assert expected in caplog.text


def test_logs_reach_standard_error_with_no_setup():
    script = "import paddle, sotjit; sotjit.symbolic_translate(lambda x: x + 1)(paddle.ones([2]))"
    environment = {**os.environ, "SOTJIT_LOG": "graphs, kernels"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout == "" and done.stderr.count("= add(x0, 1)") == 1
    assert "compiled" in done.stderr or "from the disk cache" in done.stderr


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("SOTJIT_LOG", "breaks,gaurds", "'guards'"),
        ("SOTJIT_STRICT", "yse", "'1'"),
        ("SOTJIT_VERIFY", "2", "'0'"),
        ("SOTJIT_DISABLE", "ture", "'true'"),
        ("SOTJIT_NUM_THREADS", "many", "1, 2"),
    ],
)
def test_a_misspelt_value_lists_the_valid_ones(name, value, valid, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} cannot be .*valid values are .*{valid}"):
        sotjit.symbolic_translate(branchy)


def test_disable_leaves_everything_undecorated(monkeypatch):
    monkeypatch.setenv("SOTJIT_DISABLE", "1")
    assert sotjit.symbolic_translate(branchy) is branchy


def wrong_tanh(graph):
    nodes = [copy_with_wrong_target(node) if node.name == "tanh" else node for node in graph.nodes]
    return eager.compile_graph(type(graph)(**{**vars(graph), "nodes": nodes})).run


def copy_with_wrong_target(node):
    return type(node)(**{**vars(node), "target": lambda x, **_: paddle.sin(x)})


def test_verify_names_the_first_node_that_differs(monkeypatch):
    def chain(x):
        y = paddle.exp(x) + paddle.rand([4])
        y = paddle.tanh(y)
        return paddle.tanh(y * 3) - 1

    monkeypatch.setenv("SOTJIT_VERIFY", "1")
    monkeypatch.setenv("SOTJIT_STRICT", "0")
    line = chain.__code__.co_firstlineno + 2
    with pytest.raises(
        sotjit.InternalError, match=rf"first node .*= tanh\(.*test_config.py:{line}\n"
    ):
        sotjit.symbolic_translate(chain, backend=wrong_tanh)(paddle.ones([4]))


def test_verify_doubles_no_write_or_draw(monkeypatch):
    def step(x, total):
        total.add_(paddle.nn.functional.dropout(x, 0.5))
        return total * 2, paddle.rand([3])

    monkeypatch.setenv("SOTJIT_VERIFY", "1")
    x = paddle.ones([64])
    for arguments in ((x, paddle.zeros([64])), (x, x)):
        report = sotjit.testing.assert_results_with_side_effects(step, *arguments)
        assert len(report.graphs) == 1 and not report.breaks


def test_verify_passes_a_model_in_training(monkeypatch):
    monkeypatch.setenv("SOTJIT_VERIFY", "1")
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4))
    report = sotjit.testing.assert_results_with_side_effects(model, paddle.randn([8, 4]))
    assert report.graphs and not report.fallbacks


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.written = terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(("terminal", "patience"), [(True, 0), (False, 0), (True, 600)])
def test_a_slow_compile_shows_progress_on_a_terminal_only(terminal, patience, monkeypatch):
    stream, shown = Stream(terminal), terminal and not patience

    def slow_backend(graph):
        stream.written.wait(60 if shown else 0.05)
        return eager.compile_graph(graph).run

    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", stream)
    sotjit.symbolic_translate(lambda x: x + 1, backend=slow_backend)(paddle.ones([2]))
    text = stream.getvalue()
    assert ("sotjit: compiling" in text and text.endswith("\r\x1b[K")) if shown else text == ""
