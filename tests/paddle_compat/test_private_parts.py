"""What sotjit takes for granted of Paddle, its other builds, and the process around it."""

import ast
import functools
import importlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import paddle
import pytest
from paddle.base import core
from saved.exporting import small

import sotjit

SOURCES = [ast.parse(path.read_text()) for path in Path(sotjit.__file__).parent.rglob("*.py")]


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_each_name_that_is_reached_from_paddle_exists():
    count = 0
    for tree in SOURCES:
        roots = {"paddle": paddle}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "paddle":
                exec(ast.unparse(node), roots)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.fullmatch(
                r"[\w.]+", text := ast.unparse(node)
            ):
                root, *path = text.split(".")
                if root in roots:
                    functools.reduce(getattr, path, roots[root])
                    count += 1
    assert count > 200


def test_each_private_attribute_is_ours_or_that_of_one_of_paddles_objects(tmp_path):
    nodes = [node for tree in SOURCES for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {"_asdict", "_replace", "_fields", "_make", "_getframe", "_name_"}
    x = paddle.to_tensor([1.0], stop_gradient=False)
    modules = "base.framework", "jit.api", "jit.pir_translated_layer", "profiler.utils"
    modules += "_C_ops", "_legacy_C_ops"
    loaded = paddle.jit.load(str(small(tmp_path) / "inference"))
    owners = [
        x,
        x.get_tensor(),
        x.exp().grad_fn,
        core,
        core._get_amp_attrs(),
        core.FetchList,
        paddle.optimizer.SGD(parameters=[x]),
        paddle.base.framework.Program,
        loaded,
        loaded._get_program_holder(),
        paddle,
    ]
    owners += [paddle.jit.to_static(lambda: 0), paddle.nn.Layer(), paddle.base.framework.global_var]
    owners += [threading.RLock(), subprocess]  # Two are CPython's.
    owners += [importlib.import_module(f"paddle.{name}") for name in modules]
    used = {node.attr for node in attributes if re.match("_[a-z]", node.attr)} - ours
    assert len(used) > 20
    assert {name for name in used if not any(hasattr(owner, name) for owner in owners)} == set()


AS_ON_CUDA = """
import paddle
paddle.is_compiled_with_cuda = paddle.base.core.is_compiled_with_cuda = lambda: True
paddle.set_flags({"FLAGS_use_legacy_linear": False})
import sotjit
layer, x = paddle.nn.Linear(4, 3), paddle.rand([2, 4])
report = sotjit.testing.assert_results(lambda x: layer(x).tanh(), x)
(fragment,) = report.fragments
assert [node.name for node in fragment.kernels()] == ["linear_v2", "tanh"], report
assert any("amp_level" in guard for guard in report.guards) and not report.breaks
"""


@pytest.mark.skipif(not hasattr(paddle._C_ops, "linear_v2"), reason="it is new in Paddle 3.3.1")
def test_the_branches_of_a_build_for_cuda_are_captured():
    assert "SotjitWarning" not in run(AS_ON_CUDA).stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in 3.12")
def test_a_debugger_that_uses_monitoring_sees_each_line():
    def function(x):
        y = x + 1
        return y * 2

    monitoring, lines, compiled = sys.monitoring, [], sotjit.symbolic_translate(function)
    sotjit.reset()
    compiled(paddle.ones([1]))
    monitoring.use_tool_id(monitoring.DEBUGGER_ID, "a debugger")
    try:
        monitoring.register_callback(
            monitoring.DEBUGGER_ID, monitoring.events.LINE, lambda _, n: lines.append(n)
        )
        monitoring.set_local_events(
            monitoring.DEBUGGER_ID, function.__code__, monitoring.events.LINE
        )
        compiled(paddle.ones([1]))
    finally:
        monitoring.set_local_events(monitoring.DEBUGGER_ID, function.__code__, 0)
        monitoring.free_tool_id(monitoring.DEBUGGER_ID)
    compiled(paddle.ones([1]))
    assert (len(lines), sotjit.stats().cache_hits) == (2, 1)
