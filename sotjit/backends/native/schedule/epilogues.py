"""Folds the pointwise loop after a GEMM or convolution into that kernel, as its epilogue.

The kernel's raw result then needs neither a buffer nor a second trip through memory:

    before:  t = matmul(x, w);  y = loop(maximum(t + bias, 0))
    after:   y = matmul(x, w, epilogue=maximum(_ + bias, 0))
"""

from __future__ import annotations

import collections
import dataclasses

from sotjit.backends.native.schedule import layout
from sotjit.backends.native.schedule.launches import FusedLoop, KernelCall, StoredTensor
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.graph.sizes import Size

_WORTH_COMPILING = 2**12  # Elements.


def fold_epilogues(launches: list[Loop | KernelCall]) -> list[Loop | KernelCall]:
    """The launches, with each loop that is a kernel result's only reader fused into that kernel."""
    uses = collections.Counter(buffer for launch in launches for buffer in launch.buffers)
    waiting: dict[Buffer | None, KernelCall] = {}
    position = {launch: number for number, launch in enumerate(launches)}
    result: dict[Loop | KernelCall, None] = {}
    for launch in launches:
        if isinstance(launch, KernelCall):
            if launch.takes_epilogue and launch.written[0].space == "arena":
                waiting[launch.written[0]] = launch
        else:
            single = {
                buffer for buffer in launch.buffers if buffer in waiting and uses[buffer] == 2
            }
            call = max(
                (waiting[buffer] for buffer in single), key=position.__getitem__, default=None
            )
            if call and (fused := _fuse(call, launch)):
                del result[call]
                launch = fused
        result[launch] = None
    return list(result)


def _fuse(call: KernelCall, loop: Loop) -> KernelCall | None:
    """The kernel call with `loop` as its epilogue, or None if the loop cannot be one."""
    (shape, product), store = call.outputs[0], loop.stores[0]
    if (
        len(loop.stores) > 1
        or store.combine
        or loop.written[0].space in ("update", "input")
        or loop.indirect
        or loop.count < _WORTH_COMPILING
        or not all(each.buffer and each.buffer.dtype == call.dtype for each in loop.operands)
    ):
        return None
    loads = [k for k in range(len(loop.operands)) if k != store.operand]
    loads.sort(key=lambda k: loop.operands[k].buffer is not product.buffer)
    places = _by_axes_of(call.outputs[0], loop)
    if not places or places[loads[0]] != product:
        return None
    result, columns = places[store.operand], 1 if call.prim.gives_image else len(shape) - 1
    if result.strides != product.strides and result.strides[columns] != 1:
        return None
    along_columns = tuple(int(axis == columns) for axis in range(len(shape)))
    kinds = {along_columns: "column", (0,) * len(shape): "scalar", result.strides: "full"}
    extras = [places[k] for k in loads[1:]]
    if any(extra.strides not in kinds for extra in extras):
        return None
    extra_kinds = tuple(kinds[extra.strides] for extra in extras)
    epilogue = FusedLoop(tuple(loop.body), tuple(loads), store.value, extra_kinds)
    output = StoredTensor(shape, result)
    return dataclasses.replace(call, outputs=[output], epilogue=epilogue, extras=extras)


def _by_axes_of(tensor: StoredTensor, loop: Loop) -> list[Access] | None:
    """The loop's operands with a stride for each axis of `tensor`, in the order of its memory.

    Returns None unless each axis of the loop is one or more whole axes of the tensor.
    """
    shape, place = tensor
    axes = list(layout.order_by(place.strides, shape))
    strides: list[list[Size]] = [[0] * len(shape) for _ in loop.operands]
    for k, extent in reversed(list(enumerate(loop.extents))):
        covered: Size = 1
        while covered != extent:
            if not axes:
                return None
            axis = axes.pop()
            for row, operand in zip(strides, loop.operands):
                row[axis] = operand.strides[k] * covered
            covered *= shape[axis]
    return [x._replace(strides=tuple(row)) for x, row in zip(loop.operands, strides)]
