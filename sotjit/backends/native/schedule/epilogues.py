"""Folds the pointwise loop after a GEMM or convolution into that kernel, as its epilogue.

The kernel's raw result then needs neither a buffer nor a second trip through memory:

    before:  t = matmul(x, w);  y = loop(maximum(t + bias, 0))
    after:   y = matmul(x, w, epilogue=maximum(_ + bias, 0))
"""

from __future__ import annotations

import collections
import dataclasses
import math

from sotjit.backends.native.schedule.launches import FusedLoop, KernelCall, StoredTensor
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop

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
    result = loop.operands[store.operand]
    whole = (loop.extents[-1], 1)[-len(loop.extents) :]
    if (
        len(loop.stores) > 1
        or store.combine
        or loop.written[0].space in ("update", "input")
        or loop.indirect
        or loop.count < _WORTH_COMPILING
        or result.strides != whole
        or math.prod(loop.extents) != math.prod(shape)
        or Access(product.buffer, 0, whole) not in loop.operands
        or not all(each.buffer and each.buffer.dtype == call.dtype for each in loop.operands)
    ):
        return None
    kinds = {whole: "full", (0,) * len(whole): "scalar"}
    if loop.extents[-1] == shape[1 if call.prim.gives_image else -1]:
        kinds.setdefault((0, 1), "column")
    loads = [k for k in range(len(loop.operands)) if k != store.operand]
    loads.sort(key=lambda k: loop.operands[k].buffer is not product.buffer)
    extras = [loop.operands[k] for k in loads[1:]]
    if any(extra.strides not in kinds for extra in extras):
        return None
    extra_kinds = tuple(kinds[extra.strides] for extra in extras)
    epilogue = FusedLoop(tuple(loop.body), tuple(loads), store.value, extra_kinds)
    output = StoredTensor(shape, result._replace(strides=product.strides))
    return dataclasses.replace(call, outputs=[output], epilogue=epilogue, extras=extras)
