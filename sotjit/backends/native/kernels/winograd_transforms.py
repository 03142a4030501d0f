"""The kernels that take 3x3 filters and square tiles to Winograd's points, and back.

Each converts a range of rows and columns between a tensor and a buffer that holds one matrix for
each point. `toom_cook` has the arithmetic along one axis.

A transform smears a NaN or an infinity over its tile, so those that write a result check it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from sotjit.backends.native.kernels import packing, winograd_checks
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import fail_unless_finite
from sotjit.backends.native.kernels.toom_cook import (
    filter_transform,
    input_transform,
    inverse_transform,
)
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Pointer, Register

TILES = 2, 4  # The sides of output tiles.

TAPS = 9  # Of a filter, or of a piece of one.

# The operands of every stage.
SOURCE, FACTOR, RESULT, FAILED, ZEROS, LEFT, RIGHT, EXTRAS = range(8)


def _both_axes(
    transform: Callable[[Sequence[Register]], list[Register]], side: int, square: Iterable[Register]
) -> Iterator[tuple[int, Register]]:
    """Apply a one-dimensional transform to a square's rows and then to its columns.

    It yields each result with its row-major position. It reads and yields lazily, which keeps few
    vectors live at once.
    """
    elements = iter(square)
    rows = [transform([next(elements) for _ in range(side)]) for _ in range(side)]
    for j, column in enumerate(zip(*rows)):
        for i, value in enumerate(transform(column)):
            yield i * len(rows[0]) + j, value


def _parameters(f: KernelBuilder) -> tuple[Pointer, Pointer, list[Register]]:
    """Declare a transform's parameters: the stage's operands, the buffer, and four bounds.

    The bounds are a range of rows and a range of columns. The buffer starts at the first of each.
    """
    return f.pointers(1, PTR)[0], f.pointers(1)[0], f.integers(4)


def _operand(f: KernelBuilder, operands: Pointer, index: Register | int) -> Pointer:
    return Pointer(operands[index], f.element)


def _cell(f: KernelBuilder, buffer: Pointer, row: Register, column: Register) -> Pointer:
    """The address of a row and column of the first point's matrix, in a buffer of panels."""
    return buffer + row * f["width"] + column // f["width"] * f["panel"] + column % f["width"]


def _store_points(f: KernelBuilder, cell: Pointer, points: Iterable[tuple[int, Register]]) -> None:
    for point, value in points:
        (cell + point * f["point"]).store(value)


def _inverse_of_points(
    f: KernelBuilder, cell: Pointer, span: int, side: int
) -> Iterator[tuple[int, Register]]:
    points = ((cell + point * f["point"]).load(f.lanes) for point in range(span**2))
    return _both_axes(functools.partial(inverse_transform, span, side), span, points)


def first_pixel(f: KernelBuilder, number: Register, tile: int, dilation: Register) -> Register:
    """Where a tile starts along one axis. Without a dilation, it spares the slow division."""
    first = f.variable(INT, number * tile)
    with f.when(dilation > 1):
        first.set(number * tile - number % dilation * (tile - 1))
    return first.get()


def _locate(
    f: KernelBuilder,
    image: Pointer,
    outside: Pointer,
    t: Register,
    tile: int,
    side: int,
    shift: tuple[Register | int, Register | int] = (0, 0),
) -> tuple[Pointer, Pointer]:
    """Write code that fills two arrays for tile number `t`: its pixels' addresses and offsets.

    A pixel outside the image gets the address `outside` and the offset -1. With a dilation, a
    tile's pixels lie that far apart, and neighbouring tiles fill the gaps. `shift` moves the tile
    by so many of its pixels.
    """
    addresses, offsets = f.array(PTR, side * side), f.array(INT, side * side)
    strip, down, across = t // f["tiles_across"], f["y_dilation"], f["x_dilation"]
    tile_y, tile_x = strip % f["tiles_down"], t % f["tiles_across"]
    top = first_pixel(f, tile_y, tile, down) + shift[0] * down - f["top"]
    left = first_pixel(f, tile_x, tile, across) + shift[1] * across - f["left"]
    start = strip // f["tiles_down"] * f["image_stride"]
    for i in f.range(0, side):
        y = top + i * down
        row, has_row = start + y * f["y_stride"], (y >= 0) & (y < f["image_height"])
        for j in range(side):
            x = left + j * across
            inside, offset = has_row & (x >= 0) & (x < f["image_width"]), row + x * f["x_stride"]
            offsets[i * side + j] = inside.select(offset, -1)
            addresses[i * side + j] = inside.select((image + offset).value, outside.value)
    return addresses, offsets


@kernel
def image_to_points(f: KernelBuilder, tile: int, span: int, side: int) -> None:
    """The kernel that transforms an image's tiles to rows, with the pieces' channels as columns.

    `side` is `span` for a convolution's input, and `tile` for the gradient of its output.
    """
    operands, buffer, (first, last, start, stop) = _parameters(f)
    image, zeros = _operand(f, operands, f["operand"]), _operand(f, operands, ZEROS)
    transform = functools.partial(filter_transform if side == tile else input_transform, span)
    width, across, taps = f["piece_width"], f["pieces_across"], span - tile + 1
    for piece in f.range(start // width, (stop + width - 1) // width):
        base, shift = piece * width, (piece // across * taps, piece % across * taps)
        for t in f.range(first, last):
            pixels, _ = _locate(f, image, zeros, t, tile, side, shift)
            for column in f.range(start.at_least(base), stop.at_most(base + width), f.lanes):
                c = (column - base).at_most(f["channels"] - f.lanes)
                square = ((_operand(f, pixels, i) + c).load(f.lanes) for i in range(side * side))
                cell = _cell(f, buffer, t - first, column - start)
                _store_points(f, cell, _both_axes(transform, side, square))


@kernel
def points_to_image(f: KernelBuilder, tile: int, span: int) -> None:
    """The kernel that transforms sums to output tiles, checks them, and applies the epilogue."""
    operands, buffer, (first, last, start, stop) = _parameters(f)
    image, checksum, count = _operand(f, operands, RESULT), f.variable(f.vector_type), tile * tile
    for t in f.range(first, last):
        pixels, rows = _locate(f, image, buffer + f["spare"], t, tile, tile)
        for c in f.range(start, stop, f.lanes):
            cell, total = (
                buffer + (t - first) * f["width"] + (c - start),
                f.constant(f.vector_type, 0),
            )
            for i, value in _inverse_of_points(f, cell, span, tile):
                (_operand(f, pixels, i) + c).store(value)
                total += value
            checksum.set(total.fma(0, checksum))
        with f.when(f["epilogue"].differs(0)):
            f.invoke(f["epilogue"], image, operands + EXTRAS, rows, count, 0, start, stop)
    fail_unless_finite(f, operands[FAILED], checksum)


@kernel
def weights_to_points(f: KernelBuilder, span: int, flipped: bool, checks_data: bool) -> None:
    """The kernel that transforms filters, with input channels as rows and outputs as columns.

    With `checks_data`, filters that fail `FilterChecks` get a NaN, which triggers the fallback.
    """
    operands, buffer, (first, last, start, stop) = _parameters(f)
    w, run = _operand(f, operands, FACTOR), packing.run_length(f)
    for n in f.range(start, stop, f.lanes):
        columns = [w + (n + lane) * f["column_stride"] for lane in range(f.lanes)]
        top = _cell(f, buffer, f.constant(INT, 0), n - start)
        checks = winograd_checks.FilterChecks(f, f.vector_type, TAPS)
        for k in f.range(first, last):
            row = k * f["row_stride"]
            for column in columns:
                (column + (row + f["ahead"])).prefetch()
            runs = (packing.load_transposed(f, columns, row + i) for i in range(0, TAPS - 1, run))
            taps = [*itertools.chain(*runs), f.vector([c[row + (TAPS - 1)] for c in columns])]
            if checks_data:
                sizes = list(map(abs, taps))
                checks.add(sum(sizes[1:], sizes[0]), functools.reduce(Register.at_most, sizes))
            points = _both_axes(
                functools.partial(filter_transform, span), 3, taps[:: -1 if flipped else 1]
            )
            _store_points(f, top + (k - first) * f["width"], points)
        if checks_data:
            top.store(checks.are_irregular().select(math.nan, top.load(f.lanes)))


@kernel
def points_to_weights(f: KernelBuilder, tile: int) -> None:
    """The kernel that transforms sums to the gradients of 3x3 filters, and checks them.

    The buffer's rows are output channels, and its columns are input channels.
    """
    operands, buffer, (first, last, start, stop) = _parameters(f)
    dw, checksum, run = (
        _operand(f, operands, RESULT),
        f.variable(f.vector_type),
        packing.run_length(f),
    )
    for m in f.range(first, last):
        for n in f.range(start, stop, f.lanes):
            cell = buffer + (m - first) * f["width"] + (n - start)
            taps = [value for _, value in sorted(_inverse_of_points(f, cell, tile + 2, 3))]
            filters = [dw + m * f["row_stride"] + (n + lane) * TAPS for lane in range(f.lanes)]
            for place in filters:  # The next task writes there.
                (place + f["width"] * TAPS).prefetch()
            for i in range(0, TAPS - 1, run):
                packing.store_transposed(f, filters, i, taps[i : i + run])
            for lane, place in enumerate(filters):
                place[TAPS - 1] = taps[-1][lane]
            checksum.set(sum(taps[1:], taps[0]).fma(0, checksum))
    fail_unless_finite(f, operands[FAILED], checksum)
