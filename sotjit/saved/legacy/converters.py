"""The op converters for those old ops in the table that do not map directly to one of `c_ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.graph.ops.shape_env import dtype_name
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import DataType
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved import op_converters, quantization, tensor_arrays
from sotjit.saved.legacy import decompositions, lod
from sotjit.saved.program import Decomposition, Slot, Unsupported
from sotjit.saved.program_builder import ProgramBuilder
from sotjit.semantics.paddle import framework_rules

Converter = Callable[..., None]  # It takes a `ProgramBuilder`, and then the row's arguments.
_CONVERTERS: dict[str, Converter] = {}
_CPU = paddle.CPUPlace()


def convert(w: ProgramBuilder, function: str, arguments: Sequence[Any]) -> None:
    if function in _CONVERTERS:
        _CONVERTERS[function](w, *arguments)
    else:
        w.last(getattr(c_ops, function), *arguments)


def converter(function: Converter) -> Converter:
    _CONVERTERS[function.__name__] = function
    return function


def _as_in_new_programs(op: str, operands: str) -> Converter:
    return lambda w, *args: op_converters.convert(w, op, dict(zip(operands.split(), args)))


_CONVERTERS |= {
    "array_length": _as_in_new_programs("array_length", "x"),
    "array_read": _as_in_new_programs("array_read", "array i"),
    "array_to_tensor": _as_in_new_programs("array_to_tensor", "x axis use_stack"),
    "assign_value": _as_in_new_programs("assign_value", "values shape dtype"),
    "check": _as_in_new_programs("assert", "cond"),
    "expand_as": _as_in_new_programs("expand_as", "x y target_shape"),
    "increment": _as_in_new_programs("increment", "x value"),
    "shape": _as_in_new_programs("shape", "input"),
    "dequantize_linear": quantization.dequantize_linear,
    "fake_dequantize": quantization.fake_dequantize,
    "fake_dequantize_channels": quantization.fake_dequantize_channels,
    "fake_quantize": quantization.fake_quantize,
    "quantize_linear": quantization.quantize_linear,
}


@converter
def in_test_mode(w: ProgramBuilder, is_test: bool, function: str, *arguments: Any) -> None:
    """Convert an op that is another function in training mode, by the one for test mode."""
    convert(w, function, arguments)


# Arithmetic


@converter
def elementwise(w: ProgramBuilder, name: str, x: Slot, y: Slot, axis: int) -> None:
    op = Decomposition(decompositions.divide) if name == "divide" else getattr(c_ops, name)
    if axis < -1:
        raise Unsupported(f"its op {name} has {axis} for the attribute axis")
    if axis == -1:
        w.last(op, x, y)
    else:
        w.last(Decomposition(decompositions.aligned), [x, y], op, axis)


@converter
def closeness(
    w: ProgramBuilder, op: str, x: Slot, y: Slot, rtol: Any, atol: Any, equal_nan: bool
) -> None:
    bounds = (fill_value(None, each) if isinstance(each, str) else each for each in (rtol, atol))
    w.last(getattr(c_ops, op), x, y, *bounds, equal_nan)


@converter
def reduce(w: ProgramBuilder, op: str, x: Slot, axes: Any, keeps: bool, is_all: bool) -> None:
    w.last(getattr(c_ops, op), x, None if is_all else axes, keeps)


@converter
def extreme(w: ProgramBuilder, op: str, x: Slot, axes: Any, keeps: bool, is_all: bool) -> None:
    if is_all and axes:  # The old executor takes the shape from one, and the data from the other.
        raise Unsupported(f"its op reduce_{op} has both axes and reduce_all")
    reduce(w, op, x, axes, keeps, is_all)


@converter
def reduce_sum(
    w: ProgramBuilder, x: Slot, axes: Any, keeps: bool, is_all: bool, dtype: Any
) -> None:
    w.last(c_ops.sum, x, [] if is_all else axes, dtype, keeps)


@converter
def position(
    w: ProgramBuilder, op: str, x: Slot, axis: Any, keeps: bool, flat: bool, dtype: Any
) -> None:
    dtype = DataType.INT64 if dtype is None else dtype
    w.last(getattr(c_ops, op), x, *versions.position_arguments(axis, keeps, flat, dtype))


@converter
def l2_normalize(w: ProgramBuilder, x: Slot, axis: int, epsilon: float) -> None:
    squares = w.call(c_ops.sum, w.call(c_ops.square, x), [axis], None, True)
    w.last(c_ops.divide, x, w.call(c_ops.sqrt, w.call(c_ops.scale, squares, 1.0, epsilon, True)))


@converter
def unique(w: ProgramBuilder, x: Slot, *options: Any) -> None:
    *others, is_sorted = options
    if not is_sorted:
        raise Unsupported("its op unique does not sort")
    w.last(c_ops.unique, x, *others)


@converter
def scaled_matmul(
    w: ProgramBuilder, x: Slot, y: Slot, flips_x: bool, flips_y: bool, alpha: float
) -> None:
    if alpha == 1:
        w.last(c_ops.matmul, x, y, flips_x, flips_y)
    else:
        w.last(c_ops.scale, w.call(c_ops.matmul, x, y, flips_x, flips_y), alpha, 0.0, True)


@converter
def mul(w: ProgramBuilder, x: Slot, y: Slot, x_axis: int, y_axis: int) -> None:
    w.last(Decomposition(decompositions.flat_product), [x, y], x_axis, y_axis)


@converter
def fc(
    w: ProgramBuilder, x: Slot, weight: Slot, bias: Slot | None, axis: int, activation: str
) -> None:
    y = w.call(Decomposition(decompositions.flat_product), [x, weight], axis, 1)
    if bias:
        y = w.call(c_ops.add, y, w.call(c_ops.reshape, bias, [-1]))
    w.last(c_ops.relu if activation else c_ops.assign, y)


# New tensors


def fill_value(value: Any, text: str) -> Any:
    """A fill op's value.

    Its text attribute is preferred, as that has more digits than a float32.
    """
    try:
        return float(text) if text and not isinstance(value, Slot) else value
    except ValueError:
        raise Unsupported(f"it has {text!r} for a number") from None


@converter
def fill_constant(w: ProgramBuilder, shape: Any, value: Any, text: str, dtype: Any) -> None:
    operands = {"shape": shape, "value": fill_value(value, text), "dtype": dtype}
    op_converters.convert(w, "full_with_tensor", operands)


@converter
def fill_like_batch(w: ProgramBuilder, *args: Any) -> None:
    *first, value, text, dtype = args
    w.last(Decomposition(decompositions.filled_like_batch), *first, fill_value(value, text), dtype)


@converter
def fill_any_like(w: ProgramBuilder, x: Slot, value: float, dtype: Any) -> None:
    if dtype is None:
        w.last(Decomposition(decompositions.filled_like), x, value)
    else:
        w.last(c_ops.full_like, x, value, dtype, _CPU)


@converter
def arange(w: ProgramBuilder, start: Slot, end: Slot, step: Slot) -> None:
    w.last(Decomposition(decompositions.arange), start, end, step)


# Moving elements


@converter
def flatten_to_matrix(w: ProgramBuilder, x: Slot, axis: int) -> None:
    w.last(c_ops.assign, w.call(Decomposition(decompositions.as_matrix), x, axis))


@converter
def repeat_interleave(
    w: ProgramBuilder, x: Slot, counts: Slot | None, count: int, axis: int
) -> None:
    op = c_ops.repeat_interleave_with_tensor_index if counts else c_ops.repeat_interleave
    w.last(op, x, counts or count, axis, -1)


@converter
def split(w: ProgramBuilder, x: Slot, sections: Any, count: int, axis: Any) -> None:
    w.last(*((c_ops.split_with_num, x, count) if count > 0 else (c_ops.split, x, sections)), axis)


@converter
def strided_slice(w: ProgramBuilder, *args: Any) -> None:
    *others, dropped = args
    if dropped:
        part = w.call(c_ops.strided_slice, *others)
        w.last(Decomposition(decompositions.without_axes), part, dropped)
    else:
        w.last(c_ops.strided_slice, *others)


@converter
def triangle(w: ProgramBuilder, x: Slot, diagonal: int, is_lower: bool) -> None:
    w.last(c_ops.tril if is_lower else c_ops.triu, x, diagonal)


@converter
def lookup_table(w: ProgramBuilder, ids: Slot, table: Slot, padding: int) -> None:
    w.last(c_ops.embedding, w.call(c_ops.squeeze, ids, [-1]), table, padding, False)


@converter
def set_value(
    w: ProgramBuilder,
    x: Slot,
    value: Slot | None,
    numbers: Any,
    shape: Any,
    dtype: Any,
    *bounds: Any,
) -> None:
    if not value:
        value = op_converters.written_constant(w, numbers, shape, dtype_name(dtype))
    w.last(c_ops.set_value_with_tensor, x, value, *bounds)


# Layers


@converter
def affine_channel(w: ProgramBuilder, x: Slot, scale: Slot, bias: Slot, layout: str) -> None:
    w.last(Decomposition(decompositions.scaled_channels), [x, scale, bias], layout)


@converter
def resize(w: ProgramBuilder, op: str, *args: Any) -> None:
    """Convert a first-version interpolation op, which has one scale for both height and width."""
    *first, scale, method, aligns, mode = args
    w.last(getattr(c_ops, op), *first, [scale] * 2 if scale > 0 else [], method, aligns, mode)


@converter
def rnn(w: ProgramBuilder, *args: Any) -> None:
    w.last(framework_rules.rnn, *args)


@converter
def multiclass_nms(w: ProgramBuilder, boxes: Slot, scores: Slot, *options: Any) -> None:
    found, _, counts = results = [w.new_slot() for _ in range(3)]
    w.call(c_ops.multiclass_nms3, boxes, scores, None, *options, results=results)
    has_any = w.call(c_ops.any, w.call(c_ops.cast, counts, paddle.bool), [], False)
    nothing = w.call(c_ops.full, [1, 1], -1.0, getattr(paddle, w.spec(boxes).dtype), _CPU)
    w.plain(lod.detections, found, counts, has_any, nothing, result=w.results[0])


# Arrays of tensors, and control flow


@converter
def write_to_array(w: ProgramBuilder, x: Slot, at: Slot) -> None:
    w.plain(tensor_arrays.array_write, w.results[0], x, at, result=w.results[0])


@converter
def select(w: ProgramBuilder, choices: list[Slot], mask: Slot) -> None:
    w.plain(tensor_arrays.array_read, choices, mask, result=w.results[0])
