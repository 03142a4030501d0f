"""The command behind the conformance table counts what is captured, and notices each failure."""

import os
import subprocess
import sys

import pytest

from benchmarks.harness import pages
from conformance import table
from conformance.suites import SUITES

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
CASES = """
import os, paddle, sotjit
from signal import SIGALRM, SIGKILL, alarm, raise_signal

def decorates(jit):
    return jit(decorates) is not decorates

def case_graph(jit): return jit(lambda x: x + 1)(paddle.ones([2]))
def case_break(jit): return jit(lambda x: x + (x * 2).sum().item())(paddle.ones([2]))
def case_fallback(jit): return jit(lambda: sotjit.psdb.fallback())()
def case_rounding(jit): return [1 + 1e-5 * decorates(jit), float("nan")]
def case_value(jit): return {"y": [paddle.ones([1]) + decorates(jit) / 2]}
def case_dtype(jit): return paddle.ones([1], "float64" if decorates(jit) else "float32")
def case_length(jit): return [0] * (1 + decorates(jit))
def case_text(jit): print(decorates(jit))
def case_error(jit): return 1 / (not decorates(jit))
def case_internal(jit):
    faulty = sotjit.symbolic_translate(backend=lambda graph: 1 / 0)
    return (faulty if decorates(jit) else jit)(lambda x: x + 1)(paddle.ones([2]))
def case_crash(jit): return decorates(jit) and raise_signal(SIGKILL)
def case_exit(jit): return decorates(jit) and os._exit(0)
def case_hang(jit): return decorates(jit) and alarm(0) and raise_signal(SIGALRM)
def case_broken(jit): raise KeyError("in eager too")
"""


def conformance(*arguments):
    command = [sys.executable, "-m", "conformance", *arguments]
    environment = os.environ | {"SOTJIT_STRICT": "0"}  # The command has to turn it on itself.
    return subprocess.run(command, cwd=pages.ROOT, env=environment, capture_output=True, text=True)


def test_each_kind_of_failure_is_named_and_counted(tmp_path):
    (cases := tmp_path / "some_cases.py").write_text(CASES)
    done = conformance("-s", "differential", "--sources", cases)
    *failures, _, _, row = done.stdout.splitlines()
    assert [" ".join(line.split()[:3]) for line in failures] == [
        "wrong value: result['y'][0]:",
        "wrong dtype: result:",
        "wrong length: result:",
        "wrong text: stdout:",
        "raised error: ZeroDivisionError:",
        "raised internal: InternalError:",
        "crashed crash: SIGKILL",
        "crashed exit: exit",
        "hung hang: no",
        "invalid broken: KeyError:",
    ]
    assert row == f"| {cases} | {PYTHON} | 4 of 14 | 2 | 1 | 1 |"
    assert done.returncode == 1 and done.stderr.endswith("Cases that failed: 10\n")


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        ("differential", "guard_global_value"),
        ("api", "paddle.nn.functional.silu"),
        ("cpython", "scope.ScopeTests.testSimpleNesting"),
    ],
)
def test_a_case_of_each_suite_is_captured(suite, case):
    if suite == "cpython":
        pytest.importorskip("test.test_scope", reason="this Python comes without its tests")
    done = conformance("-s", suite, "-k", case, "--verbose")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"equal   {case}: graphs" in done.stdout
    assert f"| {SUITES[suite].title} | {PYTHON} |" in done.stdout


def test_the_backend_cases_equal_eager_and_are_captured(monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")  # It would run the ops, and take their memory.
    done = conformance("-s", "backend")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("| 24 of 24 | 24 | 0 | 2 |\n")  # Two look for NaN, in CPython.


def test_an_update_keeps_the_rows_of_other_suites_and_pythons(tmp_path):
    (page := tmp_path / "limits.md").write_text(table.PAGE.read_text("utf-8"), "utf-8")
    before = page.read_text("utf-8").splitlines()
    table.update(page, [(SUITES["api"].title, "3.12", "1 of 2", "1", "0", "0")])
    after = page.read_text("utf-8").splitlines()
    changed = [new for old, new in zip(before, after, strict=True) if old != new]
    assert changed == [f"| {SUITES['api'].title} | 3.12 | 1 of 2 | 1 | 0 | 0 |"]
