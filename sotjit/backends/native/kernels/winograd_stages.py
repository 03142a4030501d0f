"""The stages of a Winograd convolution: transforms of whole operands, and a GEMM for each point.

`winograd` explains the method, and decides which of these stages to run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table, Word
from sotjit.backends.native.executable.planning import (
    ceil_div,
    largest,
)
from sotjit.backends.native.kernels import winograd_transforms
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import TaskGrid, block_bounds
from sotjit.backends.native.kernels.winograd_pieces import Pieces
from sotjit.backends.native.kernels.winograd_transforms import (
    FAILED,
    LEFT,
)
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size


class Tiling(NamedTuple):
    """The square tiles of a convolution's output, whose pixels lie `dilations` apart."""

    out: Strided
    side: int
    dilations: tuple[int, ...]

    @property
    def span(self) -> int:
        """The side of an input tile."""
        return self.side + 2

    @property
    def grid(self) -> list[Size]:
        return [d * ceil_div(n, d * self.side) for n, d in zip(self.out.shape[2:], self.dilations)]

    @property
    def tiles(self) -> Size:
        return self.out.shape[0] * self.grid[0] * self.grid[1]

    def fields(self, image: Strided, padding: Sequence[Size] = (0, 0)) -> dict[str, Word]:
        """The descriptor fields that locate the pixels of `image` under each tile."""
        return {
            "tiles_down": self.grid[0],
            "tiles_across": self.grid[1],
            "y_dilation": self.dilations[0],
            "x_dilation": self.dilations[1],
            "top": padding[0],
            "left": padding[1],
            "image_height": image.shape[2],
            "image_width": image.shape[3],
            "image_stride": image.strides[0],
            "y_stride": image.strides[2],
            "x_stride": image.strides[3],
        }


class PointMatrices(NamedTuple):
    """The layout of a buffer with a matrix for each Winograd point: [panel][point][row][column].

    A panel has `width` columns. `point` and `panel` are strides, and `size` counts all elements.
    """

    width: Size
    point: Size
    panel: Size
    size: Size

    @classmethod
    def of(
        cls, vectors: Vectors, span: int, rows: Size, columns: Size, width: Size
    ) -> PointMatrices:
        point = vectors.padded_stride(rows * width)
        panel = vectors.padded_stride(span**2 * point)
        return cls(width, point, panel, ceil_div(columns, width) * panel)


class GemmOperand(NamedTuple):
    """How the tasks of the GEMMs get one of their two operands.

    With a `transform`, a task makes each block in its scratch when it needs it. Without one, the
    whole operand is ready, and a block is found by the task's index and by its position along the
    depth.
    """

    buffer: PointMatrices
    task_stride: Size
    depth_stride: Size
    transform: Table | None = None


@kernel
def transform_task(f: KernelBuilder) -> None:
    """The task that transforms a range of the rows of an operand that is made as a whole."""
    operands, _, task = f.stage()
    first = task * f["block"]
    buffer = f.operands(operands + f["operand"], 1)[0] + first * f["width"]
    last = (first + f["block"]).at_most(f["rows"])
    f.invoke(f["transform"], operands, buffer, first, last, 0, f["columns"])


@kernel
def multiply_points(f: KernelBuilder) -> None:
    """The task that runs each point's GEMM for one block, and transforms sums to the result."""
    operands, sums, task = f.stage()
    with f.when(Pointer(operands[FAILED], INT)[0].equals(0)):
        _multiply_block(f, operands, sums, task)


def _multiply_block(f: KernelBuilder, operands: Pointer, sums: Pointer, task: Register) -> None:
    i, j, own = task // f["across"], task % f["across"], sums + f["sums_size"]
    first, last, start, stop = block_bounds(f, task)
    left, right = f.operands(operands + LEFT, 2)
    for block in f.range(0, f["depth_blocks"]):
        k = block * f["kc"]
        end = (k + f["kc"]).at_most(f["depth"])
        factors = []
        for name, whole, index, ranges in (
            ("a", left, i, (first, last, k, end)),
            ("b", right, j, (k, end, start, stop)),
        ):
            with f.when(lazy := f[f"{name}_transform"].differs(0)):
                f.invoke(f[f"{name}_transform"], operands, own, *ranges)
            ready = whole + index * f[f"{name}_task_stride"] + block * f[f"{name}_block_stride"]
            factors.append(Pointer(lazy.select(own.value, ready.value), f.element))
        for point in f.range(0, f["points"]):
            f.invoke(
                f["multiply"],
                *(factors[0] + point * f["a_point"], factors[1] + point * f["b_point"]),
                sums + point * f["c_point"],
                *(f.table("a_rows"), f.table("a_depth"), f.table("c_rows")),
                *(last - first, end - k, stop - start, f["ldb"], f["panel_stride"], k),
            )
    f.invoke(f["output_transform"], operands, sums, first, last, start, stop)


class WinogradStages:
    """Adds the stages of one Winograd convolution to a plan.

    All stages take the same list of operands, whose positions `winograd_transforms` names.
    """

    def __init__(
        self, plan: StagePlan, tiling: Tiling, arrays: Sequence[ArrayRef], cycles: Size
    ) -> None:
        self.plan, self.tiling = plan, tiling
        self.num_threads = plan.num_threads(cycles)
        zeros = plan.temporary(one_axis(largest(*(array.layout.shape[1] for array in arrays))))
        plan.copy(None, zeros)
        self.arrays = [*arrays, plan.failed, zeros, zeros, zeros, *plan.extras]

    def buffer(self, rows: Size, columns: Size, width: Size) -> PointMatrices:
        return PointMatrices.of(self.plan.vectors, self.tiling.span, rows, columns, width)

    def image_transform(
        self,
        operand: int,
        padding: Sequence[Size] | None,
        buffer: PointMatrices,
        window: tuple[Size, ...] = (3, 3),
    ) -> Table:
        """The closure that transforms tiles of the image `operand` into `buffer`.

        With `padding` these are overlapping input tiles. With None they are output tiles, of a
        gradient.
        """
        tile, span, image = self.tiling.side, self.tiling.span, self.arrays[operand].layout
        pieces = Pieces(window, image.shape[1], self.plan.vectors.lanes)
        fields = self.tiling.fields(image, padding or (0, 0)) | pieces.fields()
        return winograd_transforms.image_to_points(
            self.plan.vectors,
            tile,
            span,
            span if padding else tile,
            operand=operand,
            **fields,
            **buffer._asdict(),
        )

    def transform(self, closure: Table, slot: int, buffer: PointMatrices, *sizes: Size) -> None:
        """Add a stage that transforms a whole operand of (rows, columns) into the array `slot`."""
        self.arrays[slot] = self.plan.temporary(one_axis(buffer.size))
        rows, columns = sizes
        block = ceil_div(rows, self.num_threads)
        body = transform_task(
            self.plan.vectors,
            transform=closure,
            operand=slot,
            width=buffer.width,
            block=block,
            rows=rows,
            columns=columns,
        )
        self.plan.add(body, self.arrays, ceil_div(rows, block), self.num_threads)

    def multiply(
        self,
        a: GemmOperand,
        b: GemmOperand,
        a_layout: Strided,
        sums: PointMatrices,
        output_transform: Table,
        sizes: tuple[Size, Size, Size],
    ) -> None:
        """Add the stage of the GEMMs, whose `sizes` are (rows, depth, columns).

        `a_layout` is the layout of one block of `a`, so its shape is `mc` by `kc`.
        """
        (rows, depth, columns), (mc, kc) = sizes, a_layout.shape
        micro = table.select(self.plan.vectors.target, self.plan.vectors.dtype)
        blocks = TaskGrid(rows, columns, mc, sums.width)
        body = multiply_points(
            self.plan.vectors,
            multiply=micro.gemm(self.plan.vectors, micro, columns),
            output_transform=output_transform,
            points=self.tiling.span**2,
            **blocks.fields(),
            depth=depth,
            kc=kc,
            depth_blocks=ceil_div(depth, kc),
            a_rows=a_layout.axes(0, 1).offsets(),
            a_depth=a_layout.axes(1).offsets(),
            a_point=a.buffer.point,
            a_task_stride=a.task_stride,
            a_block_stride=a.depth_stride,
            a_transform=a.transform,
            ldb=b.buffer.width,
            panel_stride=b.buffer.panel,
            b_point=b.buffer.point,
            b_task_stride=b.task_stride,
            b_block_stride=b.depth_stride,
            b_transform=b.transform,
            c_rows=one_axis(mc, sums.width).offsets(),
            c_point=sums.point,
            sums_size=sums.size,
        )
        # `points_to_image` writes the pixels outside the image to the end of the sums.
        own = largest(columns, *(x.buffer.size if x.transform else 0 for x in (a, b)))
        self.plan.add(body, self.arrays, blocks.tasks, self.num_threads, sums.size + own)
