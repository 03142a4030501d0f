"""Hands a scheduled `KernelCall` to the kernel of `kernels` that runs it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import TypeVar

from sotjit.backends.native import kernels
from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.target import Target
from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Attention, Cell, Conv, Ordering, Packed, PackedCell, Pool, Scan

Item = TypeVar("Item")


def _mask_last(call: KernelCall, tensors: Sequence[Item]) -> list[Item]:
    """The inputs and then the outputs, except that attention takes its mask after both."""
    inputs = len(call.inputs)
    first = {prims.ATTENTION: 3, prims.ATTENTION_GRAD: 4}.get(call.prim, inputs)
    return [*tensors[:first], *tensors[inputs:], *tensors[first:inputs]]


def operands(call: KernelCall) -> list[Access]:
    return [
        *(tensor.access for tensor in _mask_last(call, call.inputs + call.outputs)),
        *call.extras,
    ]


def _layouts(call: KernelCall) -> list[kernels.Strided]:
    return [kernels.Strided(x.shape, x.access.strides) for x in call.inputs + call.outputs]


def geometry(call: KernelCall) -> Hashable:
    """All that the call's plan depends on."""
    return call.prim, call.dtype, call.attrs, call.epilogue, call.inputs[-1].dtype, *_layouts(call)


def frozen_weight(call: KernelCall, frozen: Collection[Buffer]) -> Access | None:
    """The call's second factor, if it is the same for every call of the program."""
    weight = call.inputs[-1]
    is_fixed = weight.access.buffer in frozen and not any(
        isinstance(x, Sym) for x in leaves(weight)
    )
    return weight.access if is_fixed else None


def plan(call: KernelCall, target: Target, frozen: bool) -> kernels.PlannedLaunch:
    """Each primitive's kernel has its name. It takes the layouts, and the attributes by name."""
    layouts, options = _mask_last(call, _layouts(call)), dict[str, object]()
    match call.attrs:
        case Attention(scale):
            options = {"scale": scale}
        case Conv(window, groups):
            options = {"window": kernels.Window(*window), "groups": groups}
        case Pool(kind, size, window):
            options = {"kind": kind, "size": size, "window": kernels.Window(*window)}
            if call.prim is prims.POOL_GRAD and kind != "max":  # It wants only its input's shape.
                layouts[0] = layouts[-1]
        case Scan() | Ordering() | PackedCell():
            options = call.attrs._asdict()
        case Cell():
            options = {"cell": call.attrs}
        case Packed():
            options = {"packed": call.attrs}
    if call.prim.takes_epilogue:
        options["epilogue"] = call.epilogue
    if call.prim is prims.CONV:
        options["frozen"] = frozen
    if call.prim is prims.MATMUL and call.inputs[1].dtype != call.dtype:
        options["stored"] = call.inputs[1].dtype
    kernel = getattr(kernels, call.prim.name)
    return kernel(kernels.Vectors(call.dtype, target), *layouts, **options)
