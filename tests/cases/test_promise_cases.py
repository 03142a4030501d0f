"""The cases of the promise equal eager, and are captured."""

import subprocess
import sys

from cases import promise_cases

from benchmarks.harness import pages


def test_all_cases_equal_eager_and_are_captured(monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")  # It would run the ops, and take their memory.
    command = [sys.executable, "-m", "conformance", "-s", "promise", "--timeout", "300"]
    done = subprocess.run(command, cwd=pages.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    count = sum(name.startswith("case_") for name in vars(promise_cases))
    assert f"| {count} of {count} | {count - 1} |" in done.stdout  # One only saves its Layer.
