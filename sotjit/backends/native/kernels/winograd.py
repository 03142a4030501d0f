"""3x3 convolutions of stride 1 by Winograd's method, with up to four times fewer multiplications.

The work is one matrix product for each point of `transforms`. The smaller factor is transformed
first, as a whole; the larger one block by block, just before its use, so it never leaves the cache.
Without `fast_math`, the direct way runs instead wherever a test of `evenness` fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table, Word
from sotjit.backends.native.executable.planning import (
    at_most,
    ceil_div,
    equal,
    even_blocks,
    largest,
    less,
    select,
    smallest,
)
from sotjit.backends.native.kernels import winograd_checks, winograd_transforms
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, finisher
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import TILE_ROWS, panel_width, tiles_for
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, either
from sotjit.backends.native.kernels.tasks import TaskGrid, block_of
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.kernels.winograd_transforms import (
    FACTOR,
    FAILED,
    LEFT,
    RIGHT,
    SOURCE,
    TAPS,
)
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size

_ROWS_AHEAD = 12  # How far the weights are prefetched.
_BLOCK_TILES = 24
_BLOCK_DEPTH = 64
_LEAST_CHANNELS = 16


def _tile_count(out: Strided, tile: int) -> Size:
    return out.shape[0] * ceil_div(out.shape[2], tile) * ceil_div(out.shape[3], tile)


def _cycles(vectors: Vectors, w: Strided, out: Strided, tile: int) -> Size:
    """A rough cost of the products, the weights' transform and the images' transforms."""
    (outputs, inputs), tiles = w.shape[:2], _tile_count(out, tile)
    fifths = outputs * inputs * (3 * largest(tiles, 4) + 10) + 15 * tiles * (outputs + inputs)
    return (tile + 2) ** 2 * fifths // (5 * vectors.lanes)


def best_tile(vectors: Vectors, w: Strided, out: Strided, window: Window, groups: int) -> Size:
    """The side of the fastest output tile, or 0 where the direct way is the one to use."""
    plain = groups == 1 and window.strides == window.dilations == (1, 1) and w.shape[2:] == (3, 3)
    if vectors.dtype != "float32" or not plain or w.step != 1:
        return 0
    if any(n % vectors.lanes != 0 or less(n, _LEAST_CHANNELS) for n in w.shape[:2]):
        return 0
    small, large = (_cycles(vectors, w, out, tile) for tile in winograd_transforms.TILES)
    direct = w.size * (pixels(out).size + 2) // (2 * vectors.lanes)
    tile = select(at_most(small, large), *winograd_transforms.TILES)
    return select(less(100 * smallest(small, large), 85 * direct), tile, 0)


def _by_tile(
    tile: Size, make: Callable[[int, bool], PlannedLaunch], direct: PlannedLaunch
) -> PlannedLaunch:
    """The step for `best_tile`'s answer. `make` is told whether the traced sizes take its step."""
    small, large = winograd_transforms.TILES
    return either(
        equal(tile, small),
        lambda usual: make(small, usual),
        lambda usual: either(
            equal(tile, large), lambda too: make(large, usual and too), lambda _: direct
        ),
    )


def _tiling(image: Strided, out: Strided, tile: int, padding: Sequence[Size]) -> dict[str, Word]:
    """The fields from which `transforms` finds the pixels of `image` under each tile of `out`."""
    return {
        "tiles_down": ceil_div(out.shape[2], tile),
        "tiles_across": ceil_div(out.shape[3], tile),
        "top": padding[0],
        "left": padding[1],
        "height": image.shape[2],
        "breadth": image.shape[3],
        "image_step": image.strides[0],
        "y_step": image.strides[2],
        "x_step": image.strides[3],
    }


class _PointMatrices(NamedTuple):
    """One matrix for each point, in panels of `width` columns: [panel][point][row][column]."""

    width: Size
    point: Size
    panel: Size
    size: Size

    @classmethod
    def of(
        cls, vectors: Vectors, tile: int, rows: Size, columns: Size, width: Size
    ) -> _PointMatrices:
        point = vectors.staggered(rows * width)
        panel = vectors.staggered((tile + 2) ** 2 * point)
        return cls(width, point, panel, ceil_div(columns, width) * panel)


class _Factor(NamedTuple):
    """How a task reads a factor: the strides of its blocks, and the transform to run on each."""

    buffer: _PointMatrices
    task_stride: Size
    depth_stride: Size
    transform: Table | None = None


@kernel
def transform_task(f: Kernel) -> None:
    """Transform a range of the rows of a whole factor."""
    operands, _, task = f.stage()
    first = task * f["block"]
    buffer = f.operands(operands + f["operand"], 1)[0] + first * f["width"]
    last = (first + f["block"]).at_most(f["rows"])
    f.invoke(f["transform"], operands, buffer, first, last, 0, f["columns"])


@kernel
def multiply_points(f: Kernel) -> None:
    """Compute one block of rows and columns at every point, and transform it to the result."""
    operands, sums, task = f.stage()
    with f.when(Pointer(operands[FAILED], INT)[0].equals(0)):
        _multiply_block(f, operands, sums, task)


def _multiply_block(f: Kernel, operands: Pointer, sums: Pointer, task: Register) -> None:
    i, j, own = task // f["across"], task % f["across"], sums + f["sums_size"]
    first, last, start, stop = block_of(f, task)
    left, right = f.operands(operands + LEFT, 2)
    for block in f.range(0, f["depth_blocks"]):
        k = block * f["block_depth"]
        end = (k + f["block_depth"]).at_most(f["depth"])
        factors = []
        for name, whole, index, ranges in (
            ("a", left, i, (first, last, k, end)),
            ("b", right, j, (k, end, start, stop)),
        ):
            with f.when(lazy := f[f"{name}_transform"].differs(0)):
                f.invoke(f[f"{name}_transform"], operands, own, *ranges)
            ready = whole + index * f[f"{name}_task"] + block * f[f"{name}_depth"]
            factors.append(Pointer(lazy.select(own.value, ready.value), f.element))
        for point in f.range(0, f["points"]):
            f.invoke(
                f["multiply"],
                *(factors[0] + point * f["a_point"], factors[1] + point * f["b_point"]),
                sums + point * f["c_point"],
                *(f.table("a_rows"), f.table("a_steps"), f.table("c_rows")),
                *(last - first, end - k, stop - start, f["b_step"], f["b_panel"], k),
            )
    f.invoke(f["collect"], operands, sums, first, last, start, stop)


class _Stages:
    """Adds the stages of one op, which all take the operands that `transforms` lists."""

    def __init__(
        self, plan: StagePlan, tile: int, arrays: Sequence[ArrayRef], cycles: Size
    ) -> None:
        self.plan, self.tile, self.num_threads = plan, tile, plan.num_threads(cycles)
        zeros = plan.temporary(line(largest(*(array.layout.shape[1] for array in arrays))))
        plan.copy(None, zeros)
        self.arrays = [*arrays, plan.failed, zeros, zeros, zeros, *plan.extras]

    def buffer(self, rows: Size, columns: Size, width: Size) -> _PointMatrices:
        return _PointMatrices.of(self.plan.vectors, self.tile, rows, columns, width)

    def image_transform(
        self, operand: int, out: Strided, padding: Sequence[Size] | None, buffer: _PointMatrices
    ) -> Table:
        """For an input image with its padding, or else for one that is tiled like the output."""
        side, image = self.tile + (2 if padding else 0), self.arrays[operand].layout
        tiling = _tiling(image, out, self.tile, padding or (0, 0))
        return winograd_transforms.image_to_points(
            self.plan.vectors, self.tile, side, operand=operand, **tiling, **buffer._asdict()
        )

    def transform(self, closure: Table, slot: int, buffer: _PointMatrices, *sizes: Size) -> None:
        """Make a whole factor of the given rows and columns."""
        self.arrays[slot] = self.plan.temporary(line(buffer.size))
        _add_transform(self.plan, closure, self.arrays, slot, buffer, sizes, self.num_threads)

    def multiply(
        self,
        a: _Factor,
        b: _Factor,
        a_layout: Strided,
        sums: _PointMatrices,
        collect: Table,
        sizes: tuple[Size, Size, Size],
    ) -> None:
        """`a_layout` is that of one block of `a`, and so gives the block's rows and depth."""
        (rows, depth, columns), (block_rows, block_depth) = sizes, a_layout.shape
        blocks = TaskGrid(rows, columns, block_rows, sums.width)
        body = multiply_points(
            self.plan.vectors,
            multiply=tiles_for(self.plan.vectors, columns),
            collect=collect,
            points=(self.tile + 2) ** 2,
            **blocks.fields(),
            depth=depth,
            block_depth=block_depth,
            depth_blocks=ceil_div(depth, block_depth),
            a_rows=a_layout.axes(0, 1).offsets(),
            a_steps=a_layout.axes(1).offsets(),
            a_point=a.buffer.point,
            a_task=a.task_stride,
            a_depth=a.depth_stride,
            a_transform=a.transform,
            b_step=b.buffer.width,
            b_panel=b.buffer.panel,
            b_point=b.buffer.point,
            b_task=b.task_stride,
            b_depth=b.depth_stride,
            b_transform=b.transform,
            c_rows=line(block_rows, sums.width).offsets(),
            c_point=sums.point,
            sums_size=sums.size,
        )
        # `points_to_image` writes the pixels outside the image to the end of the sums.
        own = largest(columns, *(x.buffer.size if x.transform else 0 for x in (a, b)))
        self.plan.add(body, self.arrays, blocks.tasks, self.num_threads, sums.size + own)


def _add_transform(
    plan: StagePlan,
    closure: Table,
    arrays: Sequence[ArrayRef],
    slot: int,
    buffer: _PointMatrices,
    sizes: Sequence[Size],
    num_threads: Size,
) -> None:
    rows, columns = sizes
    body = transform_task(
        plan.vectors,
        transform=closure,
        operand=slot,
        width=buffer.width,
        block=ceil_div(rows, num_threads),
        rows=rows,
        columns=columns,
    )
    plan.add(body, arrays, ceil_div(rows, ceil_div(rows, num_threads)), num_threads)


def conv(
    new_plan: Callable[[], StagePlan],
    tile: Size,
    direct: PlannedLaunch,
    padding: Sequence[Size],
    epilogue: Epilogue | None = None,
    frozen: bool = False,
    backward: bool = False,
) -> PlannedLaunch:
    """`direct` runs where `tile` is 0, and where a test fails or a result is not finite."""
    out = new_plan().operands[2].layout

    def make(side: int, many_tiles: bool, usual: bool) -> PlannedLaunch:
        plan = new_plan()
        _add_conv(plan, side, many_tiles, padding, epilogue, frozen and usual, backward)
        return plan.step(fallback=direct)

    def for_side(side: int, usual: bool) -> PlannedLaunch:
        return either(
            less(out.shape[1], _tile_count(out, side)),
            lambda too: make(side, True, usual and too),
            lambda too: make(side, False, usual and too),
        )

    return _by_tile(tile, for_side, direct)


def weight_grad(
    new_plan: Callable[[], StagePlan], tile: Size, direct: PlannedLaunch, padding: Sequence[Size]
) -> PlannedLaunch:
    def for_side(side: int, _: bool) -> PlannedLaunch:
        plan = new_plan()
        _add_weight_grad(plan, side, padding)
        return plan.step(fallback=direct)

    return _by_tile(tile, for_side, direct)


def _add_conv(
    plan: StagePlan,
    tile: int,
    many_tiles: bool,
    padding: Sequence[Size],
    epilogue: Epilogue | None,
    frozen: bool,
    backward: bool,
) -> None:
    """The rows are tiles. `backward` flips the weights and swaps their channels."""
    x, w, result = plan.operands
    vectors, out, width = plan.vectors, result.layout, panel_width(plan.vectors)
    sizes = tiles, depth, columns = _tile_count(out, tile), x.layout.shape[1], out.shape[1]
    column_stride, row_stride = w.layout.strides[:2][:: -1 if backward else 1]
    block_depth, guarded = (
        even_blocks(depth, _BLOCK_DEPTH, vectors.lanes),
        not vectors.target.fast_math,
    )

    def weight_transform(buffer: _PointMatrices) -> Table:
        strides = {"row_stride": row_stride, "column_stride": column_stride}
        strides["ahead"] = _ROWS_AHEAD * row_stride
        return winograd_transforms.weights_to_points(
            vectors, tile, backward, guarded, **strides, **buffer._asdict()
        )

    x = with_adjacent_channels(plan, x)
    if guarded:
        winograd_checks.require_even_pixels(plan, x)
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as target:
        stages = _Stages(plan, tile, (x, w, target), _cycles(vectors, w.layout, out, tile))
        if many_tiles:
            block_rows, block_columns = even_blocks(tiles, _BLOCK_TILES, TILE_ROWS), columns
            images = stages.buffer(block_rows, block_depth, block_depth)
            weights = stages.buffer(depth, columns, width)
            a = _Factor(images, 0, 0, stages.image_transform(SOURCE, out, padding, images))
            b = _Factor(weights, 0, block_depth * width)
            if frozen:
                stages.arrays[RIGHT] = plan.packed(
                    (tile, w.layout),
                    weights.size,
                    lambda once, *arrays: _add_transform(
                        once, weight_transform(weights), arrays[::-1], 0, weights, sizes[1:], 1
                    ),
                )
            else:
                stages.transform(weight_transform(weights), RIGHT, weights, depth, columns)
        else:
            block_rows, block_columns = tiles, width
            images = stages.buffer(tiles, depth, block_depth)
            weights = stages.buffer(block_depth, block_columns, width)
            a, b = (
                _Factor(images, 0, images.panel),
                _Factor(weights, 0, 0, weight_transform(weights)),
            )
            image_transform = stages.image_transform(SOURCE, out, padding, images)
            stages.transform(image_transform, LEFT, images, tiles, depth)
        sums = stages.buffer(block_rows, block_columns, block_columns)
        collect = winograd_transforms.points_to_image(
            vectors,
            tile,
            **_tiling(target.layout, out, tile, (0, 0)),
            spare=sums.size,
            finish=finisher(vectors, epilogue),
            **sums._asdict(),
        )
        stages.multiply(a, b, Strided.dense((block_rows, block_depth)), sums, collect, sizes)


def _add_weight_grad(plan: StagePlan, tile: int, padding: Sequence[Size]) -> None:
    """The rows are output channels, the columns input channels, and the sum runs over tiles."""
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    vectors, dw, out, width = plan.vectors, plan.operands[2], dout.layout, panel_width(plan.vectors)
    sizes = rows, tiles, columns = out.shape[1], _tile_count(out, tile), x.layout.shape[1]
    stages = _Stages(plan, tile, (x, dout, dw), _cycles(vectors, dw.layout, out, tile))
    block_rows, block_depth = math.lcm(TILE_ROWS, vectors.lanes), even_blocks(tiles, 128, 1)
    panels = select(at_most(tiles, _BLOCK_DEPTH), 1, 2)
    slopes, images = stages.buffer(tiles, rows, block_rows), stages.buffer(tiles, columns, width)
    stages.transform(stages.image_transform(FACTOR, out, None, slopes), LEFT, slopes, tiles, rows)
    image_transform = stages.image_transform(SOURCE, out, padding, images)
    stages.transform(image_transform, RIGHT, images, tiles, columns)
    sums = stages.buffer(block_rows, panels * width, panels * width)
    stages.multiply(
        _Factor(slopes, slopes.panel, block_depth * block_rows),
        _Factor(images, panels * images.panel, block_depth * width),
        Strided((block_rows, block_depth), (1, block_rows)),
        sums,
        winograd_transforms.points_to_weights(
            vectors, tile, row_stride=columns * TAPS, **sums._asdict()
        ),
        sizes,
    )
