"""Threads join in as sizes grow, and Paddle's own leave them their cores."""

import os
import subprocess
import sys

import pytest
from support.systems import needs_linux

GROWING = """
import os
import paddle
import sotjit

def function(x):
    return paddle.nn.functional.softmax(x * 2) + 1

compiled = sotjit.symbolic_translate(function, dynamic=True)
counts = []
for rows in (2, 2, 3000):
    x = paddle.rand([rows, 130])
    assert paddle.allclose(compiled(x), function(x))
    counts.append(len(os.listdir("/proc/self/task")))
print(counts[2] - counts[1], sotjit.stats().translations)
"""
SPINNING = """
import ctypes
import paddle
import sotjit

sotjit.symbolic_translate(lambda x: x + 1)(paddle.ones([3]))
print(ctypes.CDLL(sotjit.host.system.OPENMP).kmp_get_blocktime())
"""


def printed(script, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KMP_", "OMP_"))}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=inherited | variables, text=True).split()


def test_a_loop_that_was_compiled_at_a_small_size_shares_a_large_one():
    needs_linux("/proc")
    assert printed(GROWING, SOTJIT_NUM_THREADS="3") == ["2", "1"]


@pytest.mark.parametrize(
    ("variables", "milliseconds"),
    [
        ({"SOTJIT_NUM_THREADS": "2"}, "1"),
        ({"SOTJIT_NUM_THREADS": "2", "KMP_BLOCKTIME": "30"}, "30"),
        ({"SOTJIT_NUM_THREADS": "1"}, "200"),
    ],
)
def test_openmp_spins_briefly_beside_helpers_unless_the_user_chose(variables, milliseconds):
    assert printed(SPINNING, **variables) == [milliseconds]
