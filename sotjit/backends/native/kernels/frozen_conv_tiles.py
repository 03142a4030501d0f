"""The kernels of `frozen_conv`, which take tiles and filters to a scheme's points, and back.

A tile is known by a table of its pixels' addresses. A pixel in the padding points to zeros.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from sotjit.backends.native.kernels import winograd_checks
from sotjit.backends.native.kernels.conv_schemes import Columns, Scheme, Transform
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.winograd_transforms import first_pixel
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Pointer, Register, Type

_EXTRAS = 6  # Where the epilogue's operands start, after those that `_Tiles` names.
_FLAG = Type("i1")
_UNROLLED_POINTS = 36  # With so few, a tile stays mostly in registers between a transform's passes.


def _steps(f: KernelBuilder, transform: Transform, count: int) -> Iterable[Register | int]:
    """A loop of a transform, which is unrolled if the transform is small."""
    points = sum(columns.times * columns.points for columns in transform.columns)
    return range(count) if points <= _UNROLLED_POINTS else f.range(0, count)


def _between_passes(f: KernelBuilder, transform: Transform) -> tuple[Pointer, int]:
    """An array for a tile between the passes of a transform, column by column, and its width."""
    width = sum(columns.times * columns.width for columns in transform.columns)
    return f.array(f.element, width * transform.shape[0] * f.lanes), width


def _column_pass(
    f: KernelBuilder, transform: Transform, between: Pointer, cell: Pointer, stride: Register
) -> Iterator[tuple[Columns, list[Pointer], list[Pointer]]]:
    """Write the loops over a tile's columns. It yields the places of their values and points."""
    for columns in transform.columns:
        size = columns.width * transform.shape[0]
        for n in _steps(f, transform, columns.times):
            values, points = between + n * (size * f.lanes), cell + n * columns.points * stride
            places = [points]
            while len(places) < columns.points:
                places.append(places[-1] + stride)
            yield columns, [values + i * f.lanes for i in range(size)], places
        between += columns.times * size * f.lanes
        cell += columns.times * columns.points * stride


def _to_points(
    f: KernelBuilder,
    transform: Transform,
    load: Callable[[Register | int], Register],
    cell: Pointer,
    stride: Register,
) -> None:
    """Write a transform of the vectors that `load` gives by position, to points `stride` apart."""
    (height, width), (between, _) = transform.shape, _between_passes(f, transform)
    for i in _steps(f, transform, height):
        for j, value in enumerate(transform.row([load(i * width + j) for j in range(width)])):
            (between + i * f.lanes + j * height * f.lanes).store(value)
    for columns, values, points in _column_pass(f, transform, between, cell, stride):
        for place, point in zip(points, columns.apply([x.load(f.lanes) for x in values])):
            place.store(point)
            (place + 2 * f.lanes).prefetch()  # The hardware cannot follow so many streams.


def _from_points(
    f: KernelBuilder, transform: Transform, cell: Pointer, stride: Register
) -> Iterator[tuple[Register | int, Register]]:
    """Write a transform of points that lie `stride` apart. It yields each result by position."""
    (height, width), (between, count) = transform.shape, _between_passes(f, transform)
    for columns, values, points in _column_pass(f, transform, between, cell, stride):
        for place, value in zip(values, columns.apply([x.load(f.lanes) for x in points])):
            place.store(value)
    for i in _steps(f, transform, height):
        row = [(between + i * f.lanes + j * height * f.lanes).load(f.lanes) for j in range(count)]
        for j, value in enumerate(transform.row(row)):
            yield i * width + j, value


def _load_tap(
    f: KernelBuilder, taps: Pointer, stride: int, ahead: int, tap: Register | int
) -> Register:
    (taps + (tap + ahead) * stride).prefetch()
    return (taps + tap * stride).load(f.lanes)


@kernel
def filters_to_points(f: KernelBuilder, scheme: Scheme, nr: int, packed_nr: int) -> None:
    """The task that transforms some input channels' filters, from the panels of a direct GEMM."""
    operands, _, task = f.stage()
    packed, points = f.operands(operands, 2)
    first, taps = task * f["block"], math.prod(scheme.window)
    for panel in f.range(0, f["columns"], nr):
        for channel in f.range(first, (first + f["block"]).at_most(f["channels"])):
            block, k = channel // f["kc"], channel % f["kc"]
            depth = (f["channels"] - block * f["kc"]).at_most(f["kc"])
            row = points + (block * scheme.points * f["b_point"] + panel * depth + k * nr)
            for offset in f.range(0, nr, f.lanes):
                column = (panel + offset).at_most((f["outputs"] - 1) & -f.lanes)
                source = packed + (column // packed_nr * f["panel"] + column % packed_nr)

                load = functools.partial(
                    _load_tap, f, source + channel * taps * packed_nr, packed_nr, 2 * taps
                )
                _to_points(f, scheme.of_taps(), load, row + offset, f["b_point"])


def _load_pixel(
    f: KernelBuilder, pixels: Pointer, channel: Register, mask: Register | None, i: Register | int
) -> Register:
    return (Pointer(pixels[i], f.element) + channel).load(f.lanes, mask)


@kernel
def tile_to_points(f: KernelBuilder, scheme: Scheme, is_ragged: bool) -> None:
    """The kernel that transforms some channels of a tile, whole vectors unless `is_ragged`."""
    (pixels,), (row,), (start, stop) = f.pointers(1, PTR), f.pointers(1), f.integers(2)
    for channel in f.range(start, stop, f.lanes):
        mask = f.first_lanes(stop - channel, f.lanes) if is_ragged else None
        load = functools.partial(_load_pixel, f, pixels, channel, mask)
        _to_points(f, scheme.of_pixels(), load, row + (channel - start), f["a_point"])


@kernel
def points_to_tile(f: KernelBuilder, scheme: Scheme) -> None:
    """The kernel that transforms a tile's sums to results, and sets `failed` if not finite."""
    (row,), (pixels,), (failed,) = f.pointers(1), f.pointers(1, PTR), f.pointers(1, INT)
    checksum = f.variable(f.vector_type)
    for output in f.covering_range(f["outputs"]):
        total = f.variable(f.vector_type)
        for i, value in _from_points(f, scheme.of_products(), row + output, f["c_point"]):
            (Pointer(pixels[i], f.element) + output).store(value)
            total.set(total + value)
        checksum.set(total.fma(0, checksum))
    failed[0] = checksum.differs(0).any().cast("zext", "i64")


class _Tiles:
    """Writes the steps of the task `convolve_tiles` that concern one tile."""

    def __init__(self, f: KernelBuilder, scheme: Scheme, operands: Pointer, own: Pointer) -> None:
        self.f, self.scheme, self.operands, self.own = f, scheme, operands, own
        arrays = f.operands(operands, _EXTRAS)
        self.image, self.points, self.result, self.packed, self.findings, self.zeros = arrays
        self.inputs, self.outputs = math.prod(scheme.span), math.prod(scheme.tile)

    def _pixels(self, tile: Register, name: str) -> Iterator[tuple[Register, Register, Register]]:
        """Write a loop over a tile's pixels in the image "x" or "out".

        It yields each pixel's position in the tile, whether it lies in the image, and its offset.
        """
        f, scheme = self.f, self.scheme
        (height, width), strip = scheme.span if name == "x" else scheme.tile, tile // f["across"]
        top = first_pixel(f, strip % f["down"], scheme.tile[0], f["y_dilation"])
        left = first_pixel(f, tile % f["across"], scheme.tile[1], f["x_dilation"])
        if name == "x":
            top, left = top * f["y_step"] - f["top"], left * f["x_step"] - f["left"]
        start = strip // f["down"] * f[f"{name}_image"]
        for i in f.range(0, height):
            y = top + i * f["y_dilation"]
            row, has_row = start + y * f[f"{name}_row"], (y >= 0) & (y < f[f"{name}_height"])
            for j in range(width):
                x = left + j * f["x_dilation"]
                is_inside = has_row & (x >= 0) & (x < f[f"{name}_width"])
                yield i * width + j, is_inside, row + x * f[f"{name}_pixel"]

    def locate(self, tile: Register, pixels: Pointer) -> None:
        """Fill `pixels` with the addresses of a tile's inputs."""
        for i, is_inside, offset in self._pixels(tile, "x"):
            pixels[i] = is_inside.select((self.image + offset).value, self.zeros.value)

    def must_be_direct(self, pixels: Pointer) -> Register:
        """Write the test whether a transform would not suit a tile."""
        f = self.f
        result = f.variable(_FLAG, f["transforms"].equals(0))
        if not f.vectors.target.fast_math:
            result.set(result | (self.findings[winograd_checks.IRREGULAR] > 0))
            with f.when(result ^ 1):
                tile = pixels, self.inputs, self.zeros
                result.set(winograd_checks.is_uneven_tile(f, *tile, self.findings))
        return result.get()

    def finish(self, tile: Register, pixels: Pointer, sums: Pointer, is_direct: Register) -> None:
        """Write a tile of the result, from its `sums` or else directly, and apply the epilogue."""
        f, spare = self.f, self.own + self.f["spare"]
        targets, offsets = f.array(PTR, self.outputs), f.array(INT, self.outputs)
        for i, is_inside, offset in self._pixels(tile, "out"):
            targets[i] = is_inside.select((self.result + offset).value, spare.value)
            offsets[i] = is_inside.select(offset, -1)
        failed = f.array(INT, 1)
        failed[0] = 1
        with f.when(is_direct ^ 1):
            f.invoke(f["points_to_tile"], sums, targets, failed)
        with f.when(failed[0].differs(0)):
            self._convolve_directly(pixels, targets, spare)
        with f.when(f["epilogue"].differs(0)):
            rows = offsets, self.outputs, 0
            f.invoke(f["epilogue"], self.result, self.operands + _EXTRAS, *rows, 0, f["outputs"])

    def _convolve_directly(self, pixels: Pointer, targets: Pointer, results: Pointer) -> None:
        """Copy a tile's pixels into a small image, and convolve that by an implicit GEMM."""
        f, patch = self.f, self.own + self.f["patch"]
        for i in f.range(0, self.inputs):
            for channel in f.covering_range(f["channels"]):
                value = (Pointer(pixels[i], f.element) + channel).load(f.lanes)
                (patch + i * f["patch_pixel"] + channel).store(value)
        arrays = patch, self.packed, results, results, self.operands
        depth = f["channels"] * math.prod(self.scheme.window)
        f.invoke(f["direct"], *arrays, 0, self.outputs, 0, f["outputs"], depth, 0, 0, 0)
        for i in f.range(0, self.outputs):
            with f.when(targets[i].differs(results.value)):
                for output in f.covering_range(f["outputs"]):
                    value = (results + i * f["outputs"] + output).load(f.lanes)
                    (Pointer(targets[i], f.element) + output).store(value)


@kernel
def convolve_tiles(f: KernelBuilder, scheme: Scheme, mc: int) -> None:
    """The task that convolves a block of up to `mc` tiles.

    Each tile that passes its test gets a row in the points' GEMMs.
    """
    operands, own, task = f.stage()
    tiles = _Tiles(f, scheme, operands, own)
    first = task * f["block"]
    count = (f["tiles"] - first).at_most(f["block"])
    tables, sums = (own + f["tables"]).to(PTR), own + f["sums"]
    is_direct, rows = f.array(_FLAG, mc), f.variable(INT)
    for t in f.range(0, count):
        tiles.locate(first + t, pixels := tables + t * tiles.inputs)
        is_direct[t] = tiles.must_be_direct(pixels)
        rows.set(is_direct[t].select(rows, rows + 1))
    for start in f.range(0, rows.equals(0).select(0, f["channels"]), f["kc"]):
        stop, row = (start + f["kc"]).at_most(f["channels"]), f.variable(INT)
        for t in f.range(0, count):
            with f.when(is_direct[t] ^ 1):
                pixels = tables + t * tiles.inputs
                f.invoke(f["tile_to_points"], pixels, own + row * f["kc"], start, stop)
                row.set(row + 1)
        weights = tiles.points + start // f["kc"] * f["b_block"]
        f.invoke(f["multiply"], own, weights, sums, rows, stop - start, start)
    row = f.variable(INT)
    for t in f.range(0, count):
        tiles.finish(first + t, tables + t * tiles.inputs, sums + row * f["columns"], is_direct[t])
        row.set(is_direct[t].select(row, row + 1))
