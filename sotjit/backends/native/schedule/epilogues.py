"""Folds the pointwise loop after a product or convolution into that kernel's own stores."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math

from sotjit.backends.native import kernels
from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.irbuilder import FLOATS, FunctionBuilder, Register
from sotjit.backends.native.schedule.launches import KernelCall, StoredTensor
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop, LoopOp
from sotjit.backends.native.target import Target
from sotjit.prims import primitives as prims

_WORTH_COMPILING = 2**12  # Elements.


def fold_epilogues(steps: list[Loop | KernelCall], target: Target) -> list[Loop | KernelCall]:
    uses = collections.Counter(buffer for step in steps for buffer in step.buffers)
    waiting: dict[Buffer | None, KernelCall] = {}
    position = {step: number for number, step in enumerate(steps)}
    result: dict[Loop | KernelCall, None] = {}
    for step in steps:
        if isinstance(step, KernelCall):
            if step.prim.takes_epilogue and step.written[0].space == "arena":
                waiting[step.written[0]] = step
        else:
            single = {buffer for buffer in step.buffers if buffer in waiting and uses[buffer] == 2}
            call = max(
                (waiting[buffer] for buffer in single), key=position.__getitem__, default=None
            )
            if call and (fused := _fuse(call, step, target)):
                del result[call]
                step = fused
        result[step] = None
    return list(result)


def _fuse(call: KernelCall, loop: Loop, target: Target) -> KernelCall | None:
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
    if loop.extents[-1] == shape[1 if call.prim is prims.CONV else -1]:
        kinds.setdefault((0, 1), "column")
    loads = [k for k in range(len(loop.operands)) if k != store.operand]
    loads.sort(key=lambda k: loop.operands[k].buffer is not product.buffer)
    extras = [loop.operands[k] for k in loads[1:]]
    if any(extra.strides not in kinds for extra in extras):
        return None
    vectors = kernels.Vectors(call.dtype, target)
    text = _text(tuple(loop.body), tuple(loads), store.value, vectors)
    epilogue = kernels.Epilogue(text, tuple(kinds[extra.strides] for extra in extras))
    output = StoredTensor(shape, result._replace(strides=product.strides))
    return dataclasses.replace(call, outputs=[output], epilogue=epilogue, extras=extras)


@functools.lru_cache(maxsize=256)
def _text(
    body: tuple[LoopOp, ...], loads: tuple[int, ...], result: int, vectors: kernels.Vectors
) -> str:
    function, lanes = FunctionBuilder(), vectors.lanes
    given = {operand: function.parameter(FLOATS[vectors.dtype].vector(lanes)) for operand in loads}
    values: list[Register] = []
    for number, (op, _, args, attr) in enumerate(body):
        operands = [values[arg] for arg in args]
        values.append(
            given[attr]
            if op == "load"
            else arithmetic.compute(
                function, body, number, operands, lanes, vectors.target.converts_halves
            )
        )
    return function.define("@epilogue", values[result], inline=True)
