"""3x3 convolutions of stride 1 by Winograd's method, with up to four times fewer multiplications.

The work is one matrix product for each point of `transforms`. The smaller factor is transformed
first, as a whole; the larger one block by block, just before its use, so it never leaves the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.kernels import transforms
from sotjit.backends.native.kernels.arrays import Array, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, finisher
from sotjit.backends.native.kernels.gemm import even_blocks
from sotjit.backends.native.kernels.kernel import (
    Closure,
    Kernel,
    Table,
    ceil_div,
    kernel,
    lanes,
    staggered,
)
from sotjit.backends.native.kernels.microkernels import TILE_ROWS, multiply_tiles, panel_width
from sotjit.backends.native.kernels.plan import Frozen, Plan
from sotjit.backends.native.kernels.transforms import FACTOR, LEFT, RIGHT, SOURCE, TAPS
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.irbuilder import Pointer
from sotjit.backends.native.runtime import threads

_ROWS_AHEAD = 12  # How far the weights are prefetched.
_BLOCK_TILES = 24
_BLOCK_DEPTH = 64
_LEAST_CHANNELS = 16


def _tile_count(out: Strided, tile: int) -> int:
    return out.shape[0] * ceil_div(out.shape[2], tile) * ceil_div(out.shape[3], tile)


def _cycles(dtype: str, w: Strided, out: Strided, tile: int) -> float:
    """A rough cost of the products, the weights' transform and the images' transforms."""
    (outputs, inputs), tiles = w.shape[:2], _tile_count(out, tile)
    per_point = outputs * inputs * (0.6 * max(tiles, 4) + 2) + 3 * tiles * (outputs + inputs)
    return (tile + 2) ** 2 * per_point / lanes(dtype)


def best_tile(dtype: str, w: Strided, out: Strided, window: Window, groups: int) -> int | None:
    """The side of the fastest output tile, or None where the direct way is the one to use."""
    plain = groups == 1 and window.strides == window.dilations == (1, 1) and w.shape[2:] == (3, 3)
    if dtype != "float32" or not plain or w.step != 1:
        return None
    if any(count % lanes(dtype) or count < _LEAST_CHANNELS for count in w.shape[:2]):
        return None
    tile = min(transforms.TILES, key=functools.partial(_cycles, dtype, w, out))
    direct = w.size * (pixels(out).size / 2 + 1) / lanes(dtype)
    return tile if _cycles(dtype, w, out, tile) < 0.85 * direct else None


@functools.lru_cache(64)
def _tile_pixels(
    image: Strided, out: Strided, tile: int, side: int, padding: tuple[int, ...]
) -> Table:
    """The offset in `image` of each pixel that each tile of `out` covers, or -1 outside it."""
    y, x = (
        np.add.outer(np.arange(0, size, tile) - before, np.arange(side))
        for size, before in zip(out.shape[2:], padding)
    )
    y, x = y[:, None, :, None], x[None, :, None, :]
    inside = (y >= 0) & (y < image.shape[2]) & (x >= 0) & (x < image.shape[3])
    offsets = np.add.outer(image.axes(0, 1).grid(), y * image.strides[2] + x * image.strides[3])
    return Table(np.where(inside, offsets, -1))


class _Buffer(NamedTuple):
    """One matrix for each point, in panels of `width` columns: [panel][point][row][column]."""

    width: int
    point: int
    panel: int
    size: int

    @classmethod
    def of(cls, dtype: str, tile: int, rows: int, columns: int, width: int) -> _Buffer:
        point = staggered(rows * width, dtype)
        panel = staggered((tile + 2) ** 2 * point, dtype)
        return cls(width, point, panel, ceil_div(columns, width) * panel)


class _Factor(NamedTuple):
    """How a task reads a factor: the strides of its blocks, and the transform to run on each."""

    buffer: _Buffer
    task_stride: int
    depth_stride: int
    transform: Closure | None = None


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
    i, j = task // f["column_blocks"], task % f["column_blocks"]
    first, start, own = i * f["block_rows"], j * f["block_columns"], sums + f["sums_size"]
    last = (first + f["block_rows"]).at_most(f["rows"])
    stop = (start + f["block_columns"]).at_most(f["columns"])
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

    def __init__(self, plan: Plan, tile: int, arrays: Sequence[Array], cycles: float) -> None:
        self.plan, self.tile, self.team = plan, tile, threads.worth(cycles)
        zeros = plan.temporary(line(max(array.layout.shape[1] for array in arrays)))
        plan.copy(None, zeros)
        self.arrays = [*arrays, plan.failed, zeros, zeros, zeros, *plan.extras]

    def buffer(self, rows: int, columns: int, width: int) -> _Buffer:
        return _Buffer.of(self.plan.dtype, self.tile, rows, columns, width)

    def image_transform(
        self, operand: int, out: Strided, padding: Sequence[int] | None, buffer: _Buffer
    ) -> Closure:
        """For an input image with its padding, or else for one that is tiled like the output."""
        side, image = self.tile + (2 if padding else 0), self.arrays[operand].layout
        table = _tile_pixels(image, out, self.tile, side, tuple(padding or (0, 0)))
        return transforms.image_to_points(
            self.plan.dtype, self.tile, side, operand=operand, pixels=table, **buffer._asdict()
        )

    def transform(self, closure: Closure, slot: int, buffer: _Buffer, *sizes: int) -> None:
        """Make a whole factor of the given rows and columns."""
        self.arrays[slot] = self.plan.temporary(line(buffer.size))
        _add_transform(self.plan, closure, self.arrays, slot, buffer, sizes, self.team)

    def multiply(
        self,
        a: _Factor,
        b: _Factor,
        a_layout: Strided,
        sums: _Buffer,
        collect: Closure,
        sizes: tuple[int, int, int],
    ) -> None:
        """`a_layout` is that of one block of `a`, and so gives the block's rows and depth."""
        (rows, depth, columns), (block_rows, block_depth) = sizes, a_layout.shape
        body = multiply_points(
            self.plan.dtype,
            multiply=multiply_tiles(self.plan.dtype),
            collect=collect,
            points=(self.tile + 2) ** 2,
            rows=rows,
            depth=depth,
            columns=columns,
            block_rows=block_rows,
            block_depth=block_depth,
            block_columns=sums.width,
            depth_blocks=ceil_div(depth, block_depth),
            column_blocks=(column_blocks := ceil_div(columns, sums.width)),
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
        own = max(columns, *(x.buffer.size if x.transform else 0 for x in (a, b)))
        tasks = ceil_div(rows, block_rows) * column_blocks
        self.plan.add(body, self.arrays, tasks, self.team, sums.size + own)


def _add_transform(
    plan: Plan,
    closure: Closure,
    arrays: Sequence[Array],
    slot: int,
    buffer: _Buffer,
    sizes: Sequence[int],
    team: int,
) -> None:
    rows, columns = sizes
    body = transform_task(
        plan.dtype,
        transform=closure,
        operand=slot,
        width=buffer.width,
        block=ceil_div(rows, team),
        rows=rows,
        columns=columns,
    )
    plan.add(body, arrays, ceil_div(rows, ceil_div(rows, team)), team)


def add_conv(
    plan: Plan,
    tile: int,
    padding: Sequence[int],
    epilogue: Epilogue | None = None,
    frozen: Frozen | None = None,
    backward: bool = False,
) -> None:
    """The rows are tiles. `backward` flips the weights and swaps their channels."""
    x, w, result = plan.operands
    dtype, out, width = plan.dtype, result.layout, panel_width(plan.dtype)
    sizes = tiles, depth, columns = _tile_count(out, tile), x.layout.shape[1], out.shape[1]
    column_stride, row_stride = w.layout.strides[:2][:: -1 if backward else 1]
    block_depth = even_blocks(depth, _BLOCK_DEPTH, lanes(dtype))

    def weight_transform(buffer: _Buffer) -> Closure:
        strides = {"row_stride": row_stride, "column_stride": column_stride}
        strides["ahead"] = _ROWS_AHEAD * row_stride
        return transforms.weights_to_points(dtype, tile, backward, **strides, **buffer._asdict())

    x = with_adjacent_channels(plan, x)
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as target:
        stages = _Stages(plan, tile, (x, w, target), _cycles(dtype, w.layout, out, tile))
        if tiles > columns:
            block_rows, block_columns = even_blocks(tiles, _BLOCK_TILES, TILE_ROWS), columns
            images = stages.buffer(block_rows, block_depth, block_depth)
            weights = stages.buffer(depth, columns, width)
            a = _Factor(images, 0, 0, stages.image_transform(SOURCE, out, padding, images))
            b = _Factor(weights, 0, block_depth * width)
            if frozen:
                stages.arrays[RIGHT] = plan.packed(
                    frozen,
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
        collect = transforms.points_to_image(
            dtype,
            tile,
            pixels=_tile_pixels(target.layout, out, tile, tile, (0, 0)),
            spare=sums.size,
            finish=finisher(dtype, epilogue),
            **sums._asdict(),
        )
        stages.multiply(a, b, Strided.dense((block_rows, block_depth)), sums, collect, sizes)


def add_weight_grad(plan: Plan, tile: int, padding: Sequence[int]) -> None:
    """The rows are output channels, the columns input channels, and the sum runs over tiles."""
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    dtype, dw, out, width = plan.dtype, plan.operands[2], dout.layout, panel_width(plan.dtype)
    sizes = rows, tiles, columns = out.shape[1], _tile_count(out, tile), x.layout.shape[1]
    stages = _Stages(plan, tile, (x, dout, dw), _cycles(dtype, dw.layout, out, tile))
    block_rows, block_depth = math.lcm(TILE_ROWS, lanes(dtype)), even_blocks(tiles, 128, 1)
    panels = 1 if tiles <= _BLOCK_DEPTH else 2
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
        transforms.points_to_weights(dtype, tile, row_stride=columns * TAPS, **sums._asdict()),
        sizes,
    )
