"""Paddle's C++ ops, which its Python API wraps, and the tables that describe them."""

from __future__ import annotations

import types
from typing import Any

import paddle
from paddle.base import core

c_ops: Any = paddle._C_ops
legacy_c_ops: Any = paddle._legacy_C_ops

# By the name of the op.
PARAMETER_NAMES: dict[str, list[str]] = core.eager.ops.get_core_ops_args_info()
PARAMETER_KINDS: dict[str, list[str]] = core.eager.ops.get_core_ops_args_type_info()
RESULT_NAMES: dict[str, list[str]] = core.eager.ops.get_core_ops_returns_info()

# sotjit's names for the ops that are private methods of tensors, by the names of their functions.
METHOD_OPS = {"_getitem_dygraph": "getitem", "set_item": "setitem"}
COPY_TO, USE_CUDNN = "_copy_to", "_tensor_use_gpudnn"

_MODULES = ("paddle.base.libpaddle.pir.ops", "paddle.base.libpaddle.eager.ops")


def is_op(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and function.__module__ in _MODULES


def has_eager_op(name: str) -> bool:
    return hasattr(core.eager.ops, name)


def rnn(*args: Any) -> Any:
    """Call Paddle's `rnn` op, supplying an empty tensor for the dropout state, unused on a CPU."""
    state = core.eager.Tensor(paddle.uint8, [], "", core.VarDesc.VarType.DENSE_TENSOR, False)
    return c_ops.rnn(*args[:4], state, *args[5:])
