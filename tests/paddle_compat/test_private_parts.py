"""What sotjit takes for granted of Paddle, its other builds, and the process around it."""

import ast
import functools
import importlib
import os
import re
import subprocess
import sys
from inspect import ismodule
from pathlib import Path

import paddle
import pytest
from paddle.base import core
from saved.exporting import small

import sotjit

PACKAGE = Path(sotjit.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
SOURCES = list(TREES.values())
NODES = [node for tree in SOURCES for node in ast.walk(tree)]
OURS = {node.name for node in NODES if isinstance(node, ast.FunctionDef)}
OURS |= {
    node.attr
    for node in NODES
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    if ast.unparse(node.value) in ("self", "cls") or node.attr.startswith("_sotjit")
}
CPYTHONS = {"_asdict", "_replace", "_fields", "_make", "_getframe", "_name_", "_xoptions"}
CPYTHONS |= {"_at_fork_reinit", "_args_from_interpreter_flags"}
PUBLIC_MODULES = (
    "amp autograd device distributed inference nn optimizer optimizer.lr profiler static"
)
PUBLIC = {"paddle", *(f"paddle.{name}" for name in PUBLIC_MODULES.split())}


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@functools.cache
def private_attributes():
    """Those of Paddle's objects that could be named in a string."""
    layer = paddle.nn.Linear(1, 1)
    owners = layer, layer.weight, paddle.optimizer.SGD(0.1, [layer.bias]), paddle.jit.to_static(len)
    return {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}


def is_public(path):
    """Whether a dotted name leads through documented modules to something that one exports."""
    module, rest = "paddle", path.split(".")[1:]
    while rest and f"{module}.{rest[0]}" in PUBLIC:
        module += f".{rest.pop(0)}"
    owner = importlib.import_module(module)
    return not rest or not (rest[0][0] == "_" != rest[0][1] or ismodule(getattr(owner, rest[0])))


def private_uses(tree):
    texts = [node.values[1:] for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    suffixes = {id(x) for parts in texts for x in parts if ast.unparse(x).startswith("'_")}
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=module, names=names) if module.split(".")[0] == "paddle":
                yield from (x.name for x in names if not is_public(f"{module}.{x.name}"))
            case ast.alias(name=name) if name.startswith("paddle.") and not is_public(name):
                yield name
            case ast.Attribute(attr=name):
                text = ast.unparse(node)
                is_private = re.match("_[a-z]", name) and name not in OURS | CPYTHONS
                if is_private or name in ("get_tensor", "grad_"):
                    yield name
                if re.fullmatch(r"paddle(\.\w+)+", text):
                    if not is_public(text) or isinstance(node.ctx, ast.Store | ast.Del):
                        yield text
            case ast.Call(func=ast.Name("setattr" | "delattr"), args=[owner, *_]):
                if ast.unparse(owner).startswith("paddle"):
                    yield ast.unparse(node)
            case ast.Constant(value=str(text)) if id(node) not in suffixes:
                yield from (
                    private_attributes().intersection(re.findall(r"(?:^|(?<=[ .]))_\w+", text))
                    - OURS
                )


def test_only_paddle_compat_names_a_private_part_or_patches():
    outside = {path: tree for path, tree in TREES.items() if path.parts[0] != "paddle_compat"}
    assert {(str(path), use) for path in outside for use in private_uses(outside[path])} == set()


@pytest.mark.parametrize(
    "source",
    [
        "from paddle import _C_ops",
        "from paddle.base import core",
        "import paddle.jit.sot",
        "paddle.framework.core",
        "x._bump_inplace_version()",
        "x.get_tensor()",
        "getattr(layer, '_sub_layers')",
        "paddle.Tensor.set_value = print",
        "setattr(paddle.nn.Layer, 'forward', print)",
    ],
)
def test_each_kind_of_private_use_is_noticed(source):
    assert list(private_uses(ast.parse(source)))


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
    x = paddle.to_tensor([1.0], stop_gradient=False)
    modules = "base.framework", "jit.api", "jit.pir_translated_layer", "profiler.utils"
    modules += "_C_ops", "_legacy_C_ops", "amp.auto_cast", "optimizer.lbfgs"
    loaded = paddle.jit.load(str(small(tmp_path) / "inference"))
    owners = [
        x,
        x.get_tensor(),
        x.exp().grad_fn,
        core,
        core._get_amp_attrs(),
        core.FetchList,
        paddle.optimizer.LBFGS(parameters=[x]),
        paddle.base.framework.Program,
        paddle.base.dygraph.Tracer,
        loaded,
        loaded._get_program_holder(),
        paddle,
    ]
    owners += [paddle.jit.to_static(lambda: 0), paddle.nn.Layer(), paddle.base.framework.global_var]
    owners += [importlib.import_module(f"paddle.{name}") for name in modules]
    used = {node.attr for node in NODES if isinstance(node, ast.Attribute)} - OURS - CPYTHONS
    used = {name for name in used if re.match("_[a-z]", name)}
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
