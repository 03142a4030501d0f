"""Hands a scheduled `Call` to the kernel of `kernels` that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from sotjit.backends.native import kernels
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.schedule.steps import Call
from sotjit.graph.ir import map_leaves

Item = TypeVar("Item")


def _mask_last(call: Call, tensors: Sequence[Item]) -> list[Item]:
    """The inputs and then the outputs, except that attention takes its mask after both."""
    inputs = len(call.inputs)
    first = {"attention": 3, "attention_grad": 4}.get(call.prim.name, inputs)
    return [*tensors[:first], *tensors[inputs:], *tensors[first:inputs]]


def operands(call: Call) -> list[Access]:
    return [
        *(tensor.access for tensor in _mask_last(call, call.inputs + call.outputs)),
        *call.extras,
    ]


def numbers(call: Call) -> tuple[Any, ...]:
    """All of the call that may be symbolic: each tensor's shape and strides, then the attribute."""
    attrs = map_leaves(lambda leaf: leaf, call.attrs)  # As plain tuples, which `eval` can read.
    return *((each.shape, each.access.strides) for each in call.inputs + call.outputs), attrs


def prepare(call: Call, values: Sequence[Any], frozen: kernels.Frozen | None) -> kernels.Step:
    """`values` is what the call's `numbers` came to."""
    *layouts, attr = values
    op, tensors = call.prim.name, _mask_last(call, [kernels.Strided(*pair) for pair in layouts])
    arguments: list[Any] = [call.dtype, *tensors]
    if op.startswith("attention"):
        arguments.insert(5 if op == "attention" else 8, attr[0])  # The scale, before any mask.
    elif op.startswith("pool"):
        kind, kernel, window = attr
        if op == "pool_grad" and kind != "max":  # It reads no input, but wants its shape.
            tensors[0] = tensors[-1]
        arguments = [call.dtype, kind, *tensors, kernel, kernels.Window(*window)]
    elif op.startswith("conv"):
        arguments += [kernels.Window(*attr[0]), attr[1]]
    if op in ("matmul", "conv"):
        arguments += [call.epilogue, frozen]
    return getattr(kernels, op)(*arguments)
