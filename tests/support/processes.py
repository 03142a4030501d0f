"""Runs scripts and functions in processes of their own."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import paddle
from support.systems import needs_linux

import sotjit

SOTJIT_RUN = "-m", "sotjit", "run"


def save(net, spec):
    net.eval()
    paddle.jit.save(net, "model/inference", [spec])


def run(source, *prefix, **variables):
    """The last line that the script prints."""
    Path("script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-W", "ignore", *prefix, "script.py"]
    hidden = "FLAGS_", "OMP_"  # What importing Paddle has put into this process's environment.
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    env |= variables
    checkout = str(Path(sotjit.__file__).parents[1])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), checkout]))
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr[-2000:]
    return done.stdout.splitlines()[-1]


def in_a_fork(function):
    needs_linux("fork")
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()
    child = context.Process(target=lambda: writer.send(function()), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    return reader.recv()
