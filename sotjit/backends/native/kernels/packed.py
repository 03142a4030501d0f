"""The kernels for frozen matrices that are packed in a `WeightFormat`: pack, multiply and look up.

A packed matrix is a sequence of panels, each `nr` columns wide and as deep as the matrix. Within a
panel, the elements lie in the order in which the format's microkernel reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sotjit.backends.native.executable.planning import (
    ceil_div,
    round_up,
    smallest,
)
from sotjit.backends.native.kernels import gemm, gemm_stages, packing
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure, extra_count
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.matmul import readable_rows, writable_rows
from sotjit.backends.native.kernels.microkernels import integers, pairs, table
from sotjit.backends.native.kernels.microkernels.interface import FloatPanel, Microkernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.llvm.irbuilder import INT
from sotjit.graph.sizes import Size
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Packed
from sotjit.prims.primitives import Primitive
from sotjit.prims.weight_formats import BLOCK, WeightFormat

_PANELS = 4  # Those that one task packs, so that it reads whole lines of a matrix in rows.
_CYCLES_PER_BYTE = 0.2  # Of a matrix that comes from memory.


def _microkernel(vectors: Vectors, format: WeightFormat) -> Microkernel:
    micro = table.select(vectors.target, format.dtype or format.name, format.rounds_inputs)
    return micro._replace(is_non_temporal=format.is_streamed and vectors.tuning.can_bypass_caches)


def _label(prim: Primitive, attrs: Packed, args: Shapes, result: Sequence[Size]) -> str:
    return f"{prim} of {dims(args[0])}, {attrs.depth}x{attrs.columns} in {attrs.format}"


def _panel(vectors: Vectors, packed: Packed) -> int:
    """The distance between the panels of a packed matrix, in words of 32 bits."""
    return _microkernel(vectors, packed.format).nr * packed.format.column_words(packed.depth)


def _panels(matrix: ArrayRef, packed: Packed) -> ArrayRef:
    """The part of a packed matrix that holds its panels, which follow any row scales."""
    return matrix.view(matrix.layout, packed.format.row_scales(packed.depth))


@kernel
def pack_panels(f: KernelBuilder, format: WeightFormat) -> None:
    """The task that gathers a few panels of a matrix as floats, and stores them in `format`."""
    operands, scratch, task = f.stage()
    source, scales, target = f.operands(operands, 3)
    micro = _microkernel(f.vectors, format)
    nr, depth, panel_size = micro.nr, f["depth"], f["panel_size"]
    first = task * (_PANELS * nr)
    count = (f["columns"] - first).at_most(_PANELS * nr)
    for at in f.range(0, _PANELS * panel_size, f.lanes):
        (scratch + at).store(f.constant(f.vector_type, 0))
    tables = f.table("rows"), f.table("offsets") + first
    f.invoke(f["gather"], source, scratch, *tables, depth, count, panel_size)
    for number in f.range(0, (count + nr - 1) // nr):
        floats, panel = (
            scratch + number * panel_size,
            target + (task * _PANELS + number) * f["panel"],
        )
        micro.packer(f, micro, FloatPanel(floats, depth, scales, format), panel)


@implements(prims.PACK, _label)
def pack(
    vectors: Vectors, matrix: Strided, out: Strided, *scales: Strided, attrs: Packed
) -> PlannedLaunch:
    """Plan the packing of a float32 matrix into `out`. Integer formats also take row `scales`."""
    plan, (format, depth, columns) = StagePlan(vectors, [matrix, out, *scales]), attrs
    source, target, *given = plan.operands
    plan.copy(None, target)  # Its gaps too, so that equal matrices give equal bytes.
    for row_scales in given:
        plan.copy(row_scales, target.view(Strided.dense((depth, 1))))
    nr, rows, offsets = _microkernel(vectors, format).nr, matrix.axes(0, 1), matrix.axes(1)
    panel_size = vectors.padded_stride(round_up(depth, BLOCK) * nr)
    body = pack_panels(
        vectors,
        format,
        gather=packing.packer(vectors, rows, offsets, nr),
        rows=rows.offsets(),
        offsets=offsets.offsets(),
        depth=depth,
        columns=columns,
        panel_size=panel_size,
        panel=_panel(vectors, attrs),
    )
    tasks = ceil_div(columns, _PANELS * nr)
    plan.add(
        body,
        [source, target, _panels(target, attrs)],
        tasks,
        plan.num_threads(depth * columns),
        _PANELS * panel_size,
    )
    return plan.finish()


@kernel
def look_up_columns(f: KernelBuilder, format: WeightFormat) -> None:
    """The task that unpacks columns of a packed matrix, by index, into rows of floats."""
    operands, _, task = f.stage()
    index, scales, matrix, out = f.operands(operands, 4)
    micro = _microkernel(f.vectors, format)
    nr, depth = micro.nr, f["depth"]
    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        column = index.to(INT)[row * f["index_stride"]].at_least(0).at_most(f["columns"] - 1)
        panel, target = matrix + column // nr * f["panel"], out + row * f["out_stride"]
        if not micro.has_block_scales:
            dtype, kr = None if format.bits == 32 else format.dtype, micro.kr
            elements = f.widening(panel, dtype) + column % nr * kr
            for k in f.range(0, depth):
                target[k] = elements[k // kr * kr * nr + k % kr]
            continue
        for k in f.range(0, depth, BLOCK):
            block = integers.dequantize_block(f, panel, column % nr, k // BLOCK, micro)
            for is_whole in f.either(k + BLOCK <= depth):
                mask = None if is_whole else f.first_lanes(depth - k, BLOCK)
                (target + k).store(block * (scales + k).load(BLOCK, mask), mask)


@implements(prims.LOOKUP, _label)
def lookup(
    vectors: Vectors, index: Strided, matrix: Strided, out: Strided, *, attrs: Packed
) -> PlannedLaunch:
    """Plan an embedding lookup in a packed matrix: row i of `out` is its column `index[i]`."""
    plan, (format, depth, columns) = StagePlan(vectors, [index, matrix, out]), attrs
    rows = out.shape[0]
    num_threads = smallest(plan.num_threads(rows * depth), rows)
    with writable_rows(plan, plan.operands[2]) as target:
        body = look_up_columns(
            vectors,
            format,
            rows=rows,
            tasks=num_threads,
            depth=depth,
            columns=columns,
            panel=_panel(vectors, attrs),
            index_stride=index.strides[0],
            out_stride=target.layout.strides[0],
        )
        plan.add(
            body,
            [*plan.operands[:2], _panels(plan.operands[1], attrs), target],
            num_threads,
            num_threads,
        )
    return plan.finish()


def _narrowed(plan: StagePlan, a: ArrayRef, scales: ArrayRef, micro: Microkernel) -> ArrayRef:
    """Add a stage that converts the rows of `a` to the microkernel's input, and return them."""
    a = readable_rows(plan, a)
    rows, depth = a.layout.axes(0, -1), a.layout.shape[-1]
    if micro.has_block_scales:
        words = ceil_div(depth, BLOCK) * integers.record_words(micro)
        convert = functools.partial(integers.quantize_rows, plan.vectors, micro)
    else:
        words = plan.vectors.padded_stride(ceil_div(depth, micro.kr))
        convert = functools.partial(pairs.round_rows, plan.vectors)
    records = plan.temporary(Strided.dense((rows.size, words)))
    num_threads = smallest(plan.num_threads(rows.size * depth), rows.size)
    body = convert(
        starts=rows.offsets(),
        rows=rows.size,
        tasks=num_threads,
        depth=depth,
        stride=words,
    )
    plan.add(body, [a, scales, records], num_threads, num_threads)
    return records


def add_packed_gemm(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    packed: Packed,
    epilogue: Epilogue | None = None,
) -> None:
    """Add the stages for `c = a @ b`, where `b` is a packed matrix. `arrays` are a, b and c."""
    (left, right, target), (format, depth, columns), vectors = arrays, packed, plan.vectors
    a, c_rows, b_axes = left.layout, target.layout.axes(0, -1), (one_axis(depth), one_axis(columns))
    micro, panel = _microkernel(vectors, format), _panel(vectors, packed)
    product = gemm.Gemm(a.axes(0, -1), a.axes(-1), *b_axes, c_rows, micro)
    cycles = product.cycles(vectors) + int(4 * right.layout.size * _CYCLES_PER_BYTE)
    if micro.input_dtype != vectors.dtype:  # Its depth counts blocks, or pairs.
        left = _narrowed(plan, left, right, micro)
        blocks = one_axis(ceil_div(depth, BLOCK if micro.has_block_scales else micro.kr))
        product = product._replace(a_rows=left.layout.axes(0, 1), a_depth=blocks, b_depth=blocks)
    else:  # Its panels count elements.
        panel = panel * 32 // format.bits
    blocked = gemm.blocked(vectors, product, epilogue_closure(vectors, epilogue), panel)
    arrays = left, _panels(right, packed), target
    gemm_stages.add_gemm_stage(plan, arrays, product, blocked, cycles, packs_b=False)


@implements(prims.PACKED_MATMUL, _label)
def packed_matmul(
    vectors: Vectors,
    a: Strided,
    matrix: Strided,
    out: Strided,
    *,
    attrs: Packed,
    epilogue: Epilogue | None = None,
) -> PlannedLaunch:
    """Plan `out = a @ matrix`, where the matrix was made by `pack`."""
    plan = StagePlan(vectors, [a, matrix, out], extra_count(epilogue))
    left, right, result = plan.operands
    with writable_rows(plan, result) as target:
        add_packed_gemm(plan, (left, right, target), attrs, epilogue)
    return plan.finish()
