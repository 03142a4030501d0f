"""Matrices in one of the `formats`: making them, multiplying by them, and looking up columns.

They lie in panels, each a few vectors wide and as deep as the matrix, in the order of reading.
"""

from __future__ import annotations

from collections.abc import Iterator

from sotjit.backends.native.executable.planning import (
    Condition,
    ceil_div,
    equal,
    round_up,
    smallest,
)
from sotjit.backends.native.kernels import gemm, microkernels, packing, quantised
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count, finisher
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.matmul import writable_rows
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.dots import Dot
from sotjit.backends.native.llvm.irbuilder import INT, Type
from sotjit.prims.attributes import Packed
from sotjit.prims.weight_formats import BLOCK, WeightFormat

_PANELS = 4  # Those that one task packs, so that it reads whole lines of a matrix in rows.
_CYCLES_PER_BYTE = 0.2  # Of a matrix that comes from memory.


def _width(vectors: Vectors, format: WeightFormat) -> int:
    return (microkernels if format.dtype else quantised).panel_width(vectors)


def _panel(vectors: Vectors, packed: Packed) -> int:
    """The words from one panel to the next."""
    return _width(vectors, packed.format) * packed.format.column_words(packed.depth)


def _panels(matrix: ArrayRef, packed: Packed) -> ArrayRef:
    return matrix.view(matrix.layout, packed.format.row_scales(packed.depth))


@kernel
def pack_panels(f: Kernel, format: WeightFormat) -> None:
    operands, scratch, task = f.stage()
    source, scales, target = f.operands(operands, 3)
    width, depth, room = _width(f.vectors, format), f["depth"], f["room"]
    first = task * (_PANELS * width)
    count = (f["columns"] - first).at_most(_PANELS * width)
    for at in f.range(0, _PANELS * room, f.lanes):
        (scratch + at).store(f.constant(f.wide, 0))
    tables = f.table("steps"), f.table("offsets") + first
    f.invoke(f["gather"], source, scratch, *tables, depth, count, room)
    for number in f.range(0, (count + width - 1) // width):
        floats, panel = scratch + number * room, target + (task * _PANELS + number) * f["panel"]
        if format.dtype is None:
            for k in f.range(0, depth):
                (floats + k * width).store((floats + k * width).load(width) / scales[k])
            quantised.encode(f, floats, panel, depth, format)
            continue
        for at in f.range(0, depth * width, f.lanes):
            x = (floats + at).load(f.lanes)
            if format.dtype != "float32":
                x = arithmetic.cast(x, "float32", format.dtype, f.vectors.target.converts_halves)
            (panel.to(Type(x.type.element)) + at).store(x)


def pack(vectors: Vectors, matrix: Strided, *others: Strided, packed: Packed) -> PlannedLaunch:
    """The `others` are the scales of the rows, if the format has them, and the result."""
    plan, (format, depth, columns) = StagePlan(vectors, [matrix, *others]), packed
    source, *given, out = plan.operands
    plan.copy(None, out)  # Its gaps too, so that equal matrices give equal bytes.
    for scales in given:
        plan.copy(scales, out.view(Strided.dense((depth, 1))))
    width, steps, offsets = _width(vectors, format), matrix.axes(0, 1), matrix.axes(1)
    room = vectors.staggered(round_up(depth, BLOCK) * width)
    body = pack_panels(
        vectors,
        format,
        gather=packing.packer(vectors, steps, offsets, width),
        steps=steps.offsets(),
        offsets=offsets.offsets(),
        depth=depth,
        columns=columns,
        room=room,
        panel=_panel(vectors, packed),
    )
    tasks = ceil_div(columns, _PANELS * width)
    plan.add(
        body,
        [source, out, _panels(out, packed)],
        tasks,
        plan.num_threads(depth * columns),
        _PANELS * room,
    )
    return plan.step()


@kernel
def look_up_columns(f: Kernel, format: WeightFormat) -> None:
    operands, _, task = f.stage()
    index, scales, matrix, out = f.operands(operands, 4)
    width, depth = _width(f.vectors, format), f["depth"]
    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        column = index.to(INT)[row * f["index_step"]].at_least(0).at_most(f["columns"] - 1)
        panel, target = matrix + column // width * f["panel"], out + row * f["out_step"]
        if format.dtype:
            elements = f.widening(panel, format.dtype) + column % width
            for k in f.range(0, depth):
                target[k] = elements[k * width]
            continue
        dot = Dot.best(f.vectors.target, format.bits)
        for k in f.range(0, depth, BLOCK):
            block = quantised.decode(f, panel, column % width, k // BLOCK, dot)
            for is_whole in f.either(k + BLOCK <= depth):
                mask = None if is_whole else f.first_lanes(depth - k, BLOCK)
                (target + k).store(block * (scales + k).load(BLOCK, mask), mask)


def lookup(
    vectors: Vectors, index: Strided, matrix: Strided, out: Strided, packed: Packed
) -> PlannedLaunch:
    plan, (format, depth, columns) = StagePlan(vectors, [index, matrix, out]), packed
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
            panel=_panel(vectors, packed),
            index_step=index.strides[0],
            out_step=target.layout.strides[0],
        )
        plan.add(
            body,
            [*plan.operands[:2], _panels(plan.operands[1], packed), target],
            num_threads,
            num_threads,
        )
    return plan.step()


def _rounded(plan: StagePlan, a: ArrayRef, scales: ArrayRef, dot: Dot) -> ArrayRef:
    """Its rows, each as the records that `multiply_integers` reads."""
    a = plan.readable(a, a.layout.axes(-1).step == 1, Strided.dense(a.layout.shape))
    rows, depth = a.layout.axes(0, -1), a.layout.shape[-1]
    words = ceil_div(depth, BLOCK) * quantised.record_words(dot)
    records = plan.temporary(Strided.dense((rows.size, words)))
    num_threads = smallest(plan.num_threads(rows.size * depth), rows.size)
    body = quantised.round_rows(
        plan.vectors,
        dot,
        starts=rows.offsets(),
        rows=rows.size,
        tasks=num_threads,
        depth=depth,
        stride=words,
    )
    plan.add(body, [a, scales, records], num_threads, num_threads)
    return records


def _integer_methods(
    vectors: Vectors, product: gemm.Gemm, dot: Dot, panel: int
) -> Iterator[tuple[Condition, gemm.ProductMethod]]:
    (rows, blocks, columns), width = product.sizes, quantised.panel_width(vectors)
    row = quantised.multiply_integer_row(vectors, dot)
    yield equal(rows, 1), gemm.ProductMethod(row, blocks, gemm.THIN_COLUMNS, 0, panel, width)
    tiles = quantised.multiply_integers(vectors, dot)
    block_columns = gemm.block_columns(columns, 4 * panel // width, width)
    yield True, gemm.ProductMethod(tiles, blocks, block_columns, 0, panel, width)


def add_packed_product(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    packed: Packed,
    epilogue: Epilogue | None = None,
) -> None:
    """Add the stages that multiply the first two arrays into the third."""
    (left, right, target), (format, depth, columns), vectors = arrays, packed, plan.vectors
    a, c_rows, b_axes = left.layout, target.layout.axes(0, -1), (line(depth), line(columns))
    stored = None if format.dtype == "float32" else format.dtype
    product = gemm.Gemm(a.axes(0, -1), a.axes(-1), *b_axes, c_rows, stored)
    cycles = product.cycles(vectors) + int(4 * right.layout.size * _CYCLES_PER_BYTE)
    panel, finish = _panel(vectors, packed), finisher(vectors, epilogue)
    if format.dtype:
        blocked = gemm.blocked(vectors, product, finish, panel * 32 // format.bits)
    else:
        dot, blocks = Dot.best(vectors.target, format.bits), line(ceil_div(depth, BLOCK))
        left = _rounded(plan, left, right, dot)
        product = gemm.Gemm(left.layout.axes(0, 1), blocks, blocks, line(columns), c_rows)
        methods = _integer_methods(vectors, product, dot, panel)
        blocked = gemm.first_that_holds(vectors, product, methods, finish)
    arrays = left, _panels(right, packed), target
    gemm.add_blocked(plan, arrays, product, blocked, cycles, packs=False)


def packed_matmul(
    vectors: Vectors,
    a: Strided,
    matrix: Strided,
    out: Strided,
    packed: Packed,
    epilogue: Epilogue | None = None,
) -> PlannedLaunch:
    plan = StagePlan(vectors, [a, matrix, out], extra_count(epilogue))
    left, right, result = plan.operands
    with writable_rows(plan, result) as target:
        add_packed_product(plan, (left, right, target), packed, epilogue)
    return plan.step()
