"""Says what a step does, for a profile. Sizes that may change from call to call are left out."""

from __future__ import annotations

from collections.abc import Iterable

from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.tiling import Chain
from sotjit.graph.sizes import Size
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Cell, Conv, Packed, PackedCell, Pool

_PLUMBING = ("load", "const", "iota", "cast")


def _sizes(sizes: Iterable[Size]) -> str:
    return "x".join(str(n) if isinstance(n, int) else "?" for n in sizes)


def label(step: Chain | KernelCall) -> str:
    if isinstance(step, Chain):
        stores = (store.combine for loop in step.loops for store in loop.stores)
        ops = dict.fromkeys([*(each.op for loop in step.loops for each in loop.body), *stores])
        words = ", ".join(op for op in ops if op and op not in _PLUMBING) or "copy"
        return f"loop over {_sizes(step.loops[0].extents)}: {words}"
    shapes = [each.shape for each in (*step.inputs, *step.outputs)]
    match step.attrs:
        case Conv(window, groups) if step.prim is not prims.CONV_WEIGHT_GRAD:
            name = "conv" if step.prim is prims.CONV else "transposed conv"
            text = f"{name} {_sizes(shapes[1][2:])}, {shapes[0][1]} to {shapes[2][1]} channels"
            text += f" in {groups} groups" * (groups > 1)
        case Pool(kind, size, window):
            text = f"{kind} {step.prim} {_sizes(size)}"
        case Packed(format, depth, columns):
            return f"{step.prim} of {_sizes(shapes[0])}, {depth}x{columns} in {format}"
        case Cell(mode) | PackedCell(Cell(mode), _):
            return f"{step.prim} of {mode} over {_sizes(shapes[0])}"
        case _:
            return f"{step.prim} of {', '.join(map(_sizes, shapes[: len(step.inputs)]))}"
    return text + f", stride {_sizes(window.strides)}" * any(n != 1 for n in window.strides)
