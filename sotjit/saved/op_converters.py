"""The eager calls for each op of a static program.

Most ops are the function of the same name in `c_ops`. This module has that rule and the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import paddle

from sotjit.graph.ops.parameters import parameters_of
from sotjit.graph.ops.registry import schema_of
from sotjit.graph.ops.shape_env import dtype_name
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import DataType
from sotjit.paddle_compat.ops import PARAMETER_KINDS, PARAMETER_NAMES, c_ops, has_eager_op
from sotjit.saved import tensor_arrays
from sotjit.saved.program import Slot, Unsupported
from sotjit.saved.program_builder import ProgramBuilder
from sotjit.semantics.paddle import framework_rules

Operands: TypeAlias = Mapping[str, Any]  # An op's tensors and then its attributes, by name.

_CPU = paddle.CPUPlace()
_OUTSIDE = ("read_file", "save", "load", "c_", "all_", "send_v", "recv_", "partial_send", "p_send")


OpConverter: TypeAlias = Callable[[ProgramBuilder, Operands], object]
CONVERTERS: dict[str, OpConverter] = {}


def converts(names: str) -> Callable[[OpConverter], OpConverter]:
    def enter(converter: OpConverter) -> OpConverter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return enter


def is_attribute(op: str, name: str) -> bool:
    """Whether an op's operand is a number or list, such as an axis, that may be a constant."""
    if parameter := parameters_of(rule).get(name) if (rule := schema_of(op).rule) else None:
        if not parameter.takes_tensors:
            return True
    kind = dict(zip(PARAMETER_NAMES.get(op, ()), PARAMETER_KINDS.get(op, ()))).get(name)
    return kind == "" or (op, name) == ("full_with_tensor", "value")


def convert(writer: ProgramBuilder, op: str, operands: Operands) -> None:
    if op in CONVERTERS:
        CONVERTERS[op](writer, operands)
        return
    if not has_eager_op(op) or op.startswith(_OUTSIDE):
        raise Unsupported(f"it has the op {op}")
    names = PARAMETER_NAMES.get(op, ())
    order = names if set(names) == set(operands) else operands
    writer.last(getattr(c_ops, op), *(operands[name] for name in order))


@converts("slice")
def slice_axes(writer: ProgramBuilder, o: Operands) -> None:
    names = "input axes starts ends infer_flags decrease_axis".split()
    writer.last(c_ops.slice, *(o[name] for name in names))


def _position(target: Callable[..., Any], writer: ProgramBuilder, o: Operands) -> None:
    others = versions.position_arguments(o["axis"], o["keepdims"], o["flatten"], o["dtype"])
    writer.last(target, o["x"], *others)


CONVERTERS["argmax"] = functools.partial(_position, c_ops.argmax)
CONVERTERS["argmin"] = functools.partial(_position, c_ops.argmin)


@converts("sum")
def total(writer: ProgramBuilder, o: Operands) -> None:
    dtype = None if o["dtype"] == DataType.UNDEFINED else o["dtype"]
    writer.last(c_ops.sum, o["x"], o["axis"], dtype, o["keepdim"])


@converts("logsumexp")
def logsumexp(writer: ProgramBuilder, o: Operands) -> None:
    axis = None if o["reduce_all"] else o["axis"]
    writer.last(c_ops.logsumexp, o["x"], axis, o["keepdim"])


@converts("expand_as")
def expand_as(writer: ProgramBuilder, o: Operands) -> None:
    shape = writer.call(c_ops.shape64, o["y"]) if o["y"] else o["target_shape"]
    writer.last(c_ops.expand, o["x"], shape)


@converts("shape")
def shape(writer: ProgramBuilder, o: Operands) -> None:
    writer.last(c_ops.cast, writer.call(c_ops.shape64, o["input"]), DataType.INT32)


@converts("full_int_array")
def prequantized(writer: ProgramBuilder, o: Operands) -> None:
    writer.last(paddle.to_tensor, o["value"], dtype_name(o["dtype"]), _CPU)


@converts("assign_value")
def assign_value(writer: ProgramBuilder, o: Operands) -> None:
    dtype = dtype_name(o["dtype"])
    writer.last(paddle.to_tensor, np.array(o["values"], dtype).reshape(o["shape"]), dtype, _CPU)


@converts("full")
def full(writer: ProgramBuilder, o: Operands) -> None:
    value, is_whole = o["value"], dtype_name(o["dtype"]).startswith("int")
    value = int(value) if is_whole and isinstance(value, float) and math.isfinite(value) else value
    writer.last(c_ops.full, o["shape"], value, o["dtype"], _CPU)


@converts("full_with_tensor")
def full_with_tensor(writer: ProgramBuilder, o: Operands) -> None:
    if not isinstance(o["value"], Slot):
        full(writer, o)
        return
    value = writer.call(c_ops.cast, writer.call(c_ops.reshape, o["value"], []), o["dtype"])
    writer.last(c_ops.expand, value, o["shape"])


def written_constant(writer: ProgramBuilder, values: Any, shape: Any, dtype: str) -> Slot:
    """The slot of a new tensor with the constant that a `set_value` op has in its attributes."""
    data = np.array(values, dtype).reshape(shape)
    return writer.call(paddle.to_tensor, data.squeeze() if data.size == 1 else data, dtype, _CPU)


@converts("set_value")
def set_value(writer: ProgramBuilder, o: Operands) -> None:
    value = written_constant(writer, o["values"], o["shape"], writer.spec(o["x"]).dtype)
    bounds = (o[name] for name in "starts ends steps axes decrease_axes none_axes".split())
    writer.last(c_ops.set_value_with_tensor, o["x"], value, *bounds)


@converts("increment")
def increment(writer: ProgramBuilder, o: Operands) -> None:
    writer.last(c_ops.scale, o["x"], 1.0, o["value"], True)


@converts("assign_out memcpy memcpy_d2h memcpy_h2d")
def copy(writer: ProgramBuilder, o: Operands) -> None:
    writer.last(c_ops.assign, o["x"])


@converts("matmul_with_flatten")
def matmul_with_flatten(writer: ProgramBuilder, o: Operands) -> None:
    """The fully connected layer of old programs."""
    weight, kept = writer.spec(o["y"]).shape, o["x_num_col_dims"]
    if len(weight) != 2 or None in weight:
        raise Unsupported("it has a matmul_with_flatten whose weight is not a matrix")
    rows = writer.call(c_ops.reshape, o["x"], [*[0] * kept, weight[0]])
    writer.last(c_ops.matmul, rows, o["y"], False, False)


@converts("rnn")
def rnn(writer: ProgramBuilder, o: Operands) -> None:
    writer.last(framework_rules.rnn, *{**o, "dropout_state_in": None}.values())


def _in_python(op: str, *functions: tuple[Callable[..., Any], str]) -> None:
    """Register an op that runs as Python: a (function, operand names) pair for each result."""

    def converter(writer: ProgramBuilder, o: Operands) -> None:
        for result, (function, names) in zip([*writer.results, None], functions):
            writer.plain(function, *(o[name] for name in names.split()), result=result)

    CONVERTERS[op] = converter


@converts("array_pop")
def array_pop(writer: ProgramBuilder, o: Operands) -> None:
    """It changes its operand, though its name does not say so."""
    (array, index), (rest, item) = o.values(), writer.results
    writer.plain(tensor_arrays.array_read, array, index, result=item)
    writer.plain(tensor_arrays.array_without, array, index, result=array)
    writer.plain(tuple, array, result=rest)


_JOINED = "x axis use_stack"
_in_python("create_array", (tensor_arrays.create_array, ""))
_in_python("array_write", (tensor_arrays.array_write, "array x i"))
_in_python("array_read", (tensor_arrays.array_read, "array i"))
_in_python("array_length", (tensor_arrays.array_length, "x"))
_in_python(
    "array_to_tensor",
    (tensor_arrays.array_to_tensor, _JOINED),
    (tensor_arrays.array_sizes, _JOINED),
)
_in_python("assign_array", (tuple, "x"))
_in_python("slice_array", (tensor_arrays.slice_array, "input starts ends"))
_in_python("slice_array_dense", (tensor_arrays.slice_array_dense, "input starts"))
_in_python("assert", (tensor_arrays.check, "cond"))
