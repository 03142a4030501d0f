"""Finds the ops that the installed Paddle's Python API calls."""

import re
from pathlib import Path

import paddle
from paddle.base import core

from sotjit.paddle_compat.ops import has_eager_op, is_op


def called_ops():
    """The eager ops that Paddle's Python source names, or that it exports as they are."""
    names = set()
    for file in Path(paddle.__file__).parent.rglob("*.py"):
        source = file.read_text()
        names.update(re.findall(r"\b_C_ops\.([a-z]\w*)", source))
        for imported in re.findall(r"from paddle\._C_ops import (\([^)]*\)|.*)", source):
            names.update(re.findall(r"\w+", re.sub("#.*", "", imported)))
    for module in (paddle, paddle.nn.functional, paddle.linalg, paddle.Tensor):
        names.update(each.__name__ for each in vars(module).values() if is_op(each))
    return set(filter(has_eager_op, names))


def cpu_kernels():
    kernels = core._get_registered_phi_kernels("all")
    return {name for name, keys in kernels.items() if any("CPU" in str(key) for key in keys)}
