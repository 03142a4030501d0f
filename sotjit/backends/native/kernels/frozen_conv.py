"""Convolutions with frozen weights by fast transforms, tile by tile.

The method is that of `winograd`, but inference allows more than training does:

- It takes the fastest of `conv_schemes`, though some round a few times as much as F(4x4, 3x3).
- The filters are packed and tested only once.
- Each tile is tested by itself, and only one that fails is convolved directly.

The packed filters are those of a direct GEMM, and so serve both ways. Each call transforms them
into scratch memory. That takes about as long as reading a transformed copy would, which is up to
fifteen times as large.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table, Word
from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    ceil_div,
    even_blocks,
    less,
    round_up,
    select,
)
from sotjit.backends.native.kernels import frozen_conv_tiles, gemm, gemm_stages, winograd_checks
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.conv_schemes import FOURIER_SPAN, Fourier, Scheme, Winograd
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.point_products import RegisterTile, multiply_at_points
from sotjit.backends.native.kernels.tasks import chunk_size
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    with_adjacent_channels,
)
from sotjit.graph.sizes import Size, hint

_ADDRESS_BYTES = 8
_LEAST_CHANNELS = 16
_LEAST_TAPS = 4  # Among trained filters of three taps, some are small enough to fail the tests.
_MOST_TAPS = 16  # Along an axis.
_MOST_POINT_BYTES = 2**26  # Of the transformed filters.
_OUTPUTS_PER_TILE = 6  # With more, storing the transformed filters costs too much.
_TRANSFORM_CYCLES = 10  # For one vector at one point.
_CACHED_BLOCKS = 32  # Transformed filters of more than so many GEMM blocks may not stay in L3.


class _Tiled(NamedTuple):
    """A convolution, cut into the tiles of a scheme and into blocks for the points' GEMMs."""

    vectors: Vectors
    scheme: Scheme
    w: Strided
    out: Strided
    window: Window

    @property
    def outputs(self) -> int:
        return hint(self.w.shape[0])

    @property
    def channels(self) -> int:
        return hint(self.w.shape[1])

    @property
    def grid(self) -> list[Size]:
        axes = zip(self.out.shape[2:], self.window.dilations, self.scheme.tile)
        return [dilation * ceil_div(size, dilation * tile) for size, dilation, tile in axes]

    @property
    def tiles(self) -> Size:
        return self.out.shape[0] * math.prod(self.grid)

    @property
    def registers(self) -> RegisterTile:
        return RegisterTile.for_columns(self.vectors, self.outputs)

    @property
    def columns(self) -> int:
        """The output channels, rounded up to whole panels."""
        return hint(round_up(self.outputs, self.registers.nr))

    @property
    def kc(self) -> int:
        return hint(even_blocks(self.channels, self.vectors.tuning.winograd_kc, self.vectors.lanes))

    @property
    def mc(self) -> int:
        """The tiles of a task. Filters that come from memory must serve more, to hide the wait."""
        tuning = self.vectors.tuning
        is_cached = self.point_bytes <= _CACHED_BLOCKS * tuning.b_block_bytes
        return hint(round_up(tuning.winograd_mc * (1 if is_cached else 2), self.registers.mr // 2))

    @property
    def a_point(self) -> Size:
        """The distance between two points' matrices of tiles. Those of `b` and `c` follow."""
        return self.vectors.padded_stride(self.mc * self.kc)

    @property
    def b_point(self) -> Size:
        return self.vectors.padded_stride(self.kc * self.columns)

    @property
    def c_point(self) -> Size:
        return self.vectors.padded_stride(self.mc * self.columns)

    @property
    def points_size(self) -> int:
        """The elements of the transformed filters."""
        return hint(ceil_div(self.channels, self.kc) * self.scheme.points * self.b_point)

    @property
    def point_bytes(self) -> int:
        return self.points_size * self.vectors.itemsize

    @property
    def cycles(self) -> Size:
        """A rough estimate, for one vector multiplication a cycle."""
        products = self.channels * self.columns
        tile = products + _TRANSFORM_CYCLES * (self.channels + self.outputs)
        total = self.scheme.points * (self.tiles * tile + _TRANSFORM_CYCLES * products)
        return total * self.scheme.cost_percent // (100 * self.vectors.lanes)

    @property
    def beats_direct(self) -> Condition:
        direct = pixels(self.out).size * (self.w.size // self.vectors.lanes)
        return less(10 * self.cycles, 9 * direct)

    def geometry(self, x: Strided, out: Strided) -> dict[str, Word]:
        """The descriptor fields that locate the pixels of each tile in both images."""
        names = "down", "across", "y_step", "x_step", "top", "left", "y_dilation", "x_dilation"
        fields: dict[str, Word] = dict(zip(names, (*self.grid, *sum(self.window, ()))))
        for name, image in ("x", x), ("out", out):
            parts = "height", "width", "image", "row", "pixel"
            values = *image.shape[2:], *pixels(image).strides
            fields |= {f"{name}_{each}": value for each, value in zip(parts, values)}
        return fields

    def closures(self) -> dict[str, Table]:
        """The kernels that transform a tile, multiply the points, and transform the sums."""
        vectors, scheme, is_ragged = (
            self.vectors,
            self.scheme,
            self.channels % self.vectors.lanes > 0,
        )
        return {
            "tile_to_points": frozen_conv_tiles.tile_to_points(
                vectors, scheme, is_ragged, a_point=self.a_point
            ),
            "multiply": multiply_at_points(
                vectors,
                self.registers,
                self.kc,
                points=scheme.points,
                columns=self.columns,
                a_point=self.a_point,
                b_point=self.b_point,
                c_point=self.c_point,
            ),
            "points_to_tile": frozen_conv_tiles.points_to_tile(
                vectors, scheme, outputs=self.outputs, c_point=self.c_point
            ),
        }


def best_scheme(vectors: Vectors, w: Strided, out: Strided, window: Window) -> Scheme | None:
    """The fastest scheme for the traced sizes, or None if the convolution is best run otherwise."""
    is_static = all(type(n) is int for n in (*w.shape, *window.strides))
    if vectors.dtype != "float32" or len(w.shape) != 4 or not is_static:
        return None
    outputs, channels, height, width, down, across = map(hint, (*w.shape, *window.strides))
    size, strides = (height, width), (down, across)
    if min(outputs, channels) < _LEAST_CHANNELS or max(size) > _MOST_TAPS:
        return None
    if height * width < _LEAST_TAPS or (max(strides) > 1 and max(window.dilations) > 1):
        return None
    schemes = Winograd.choices(size, strides)
    large, *_ = options = [_Tiled(vectors, scheme, w, out, window) for scheme in schemes]
    is_plain = size == (3, 3) and strides == (1, 1) and outputs % vectors.lanes == 0
    has_few_tiles = hint(large.tiles) * _OUTPUTS_PER_TILE < outputs
    if is_plain and (has_few_tiles or large.point_bytes > _MOST_POINT_BYTES):
        return None  # `winograd` transforms such filters block by block, as they lie.
    if strides == (1, 1) and max(size) < FOURIER_SPAN:
        options.append(large._replace(scheme=Fourier(size)))
    affordable = (option for option in options if option.point_bytes <= _MOST_POINT_BYTES)
    best = min(affordable, key=lambda option: hint(option.cycles), default=None)
    return best.scheme if best and hint(best.beats_direct) else None


def _direct_gemm(conv: _Tiled) -> tuple[gemm.Gemm, Strided]:
    """The implicit GEMM of one tile, and the layout of the copy of its pixels that it reads."""
    scheme, w, channels = conv.scheme, conv.w, conv.channels
    patch = channels_last((1, channels, *scheme.span), conv.vectors.padded_stride(channels))
    tile, window = (
        channels_last((1, conv.outputs, *scheme.tile)),
        conv.window._replace(dilations=(1, 1)),
    )
    depth = patch.axes(1, 2).concat(window.taps(patch, scheme.window))
    return gemm.Gemm(
        window.positions(patch, tile), depth, w.axes(1), w.axes(0, 1), pixels(tile)
    ), patch


def _packed(plan: StagePlan, conv: _Tiled, product: gemm.Gemm) -> tuple[ArrayRef, Size, ArrayRef]:
    """The filters as the GEMM's panels, the distance between those, and the tests' findings."""
    panel, size = gemm_stages.panels_of_b(plan.vectors, product)
    findings = one_axis(winograd_checks.FINDINGS + conv.channels)

    def fill(once: StagePlan, source: ArrayRef, target: ArrayRef) -> None:
        once.copy(None, target)  # The columns after the last are multiplied too.
        gemm_stages.add_packing(once, source, target, product)
        winograd_checks.inspect_filters(once, source.view(conv.w), target.view(findings, size))

    packed = plan.packed(("by tile", conv.w), size + findings.size, fill)
    return packed, panel, packed.view(findings, size)


def _add_filter_transform(
    plan: StagePlan, conv: _Tiled, packed: ArrayRef, panel: Size, nr: int, transforms: Condition
) -> ArrayRef:
    points = plan.temporary(one_axis(conv.points_size))
    num_threads = plan.num_threads(_TRANSFORM_CYCLES * conv.points_size // plan.vectors.lanes)
    block = ceil_div(conv.channels, num_threads)
    body = frozen_conv_tiles.filters_to_points(
        plan.vectors,
        conv.scheme,
        conv.registers.nr,
        nr,
        block=block,
        panel=panel,
        channels=conv.channels,
        outputs=conv.outputs,
        columns=conv.columns,
        kc=conv.kc,
        b_point=conv.b_point,
    )
    plan.add(
        body, [packed, points], select(transforms, ceil_div(conv.channels, block), 0), num_threads
    )
    return points


def _scratch(conv: _Tiled, patch: Strided) -> tuple[dict[str, Size], Size]:
    """Where the parts of a thread's scratch start, after the transformed tiles, and its size."""
    scheme, inputs = conv.scheme, math.prod(conv.scheme.span)
    sizes = {
        "sums": scheme.points * conv.c_point,
        "tables": conv.mc * inputs * (_ADDRESS_BYTES // conv.vectors.itemsize),
        "patch": inputs * patch.strides[-1],
        "spare": math.prod(scheme.tile) * conv.outputs,
    }
    starts, end = {}, scheme.points * conv.a_point
    for name, size in sizes.items():
        starts[name], end = end, end + conv.vectors.padded_stride(size)
    return starts, end


def add_conv(
    plan: StagePlan,
    scheme: Scheme,
    window: Window,
    is_allowed: Condition,
    epilogue: Epilogue | None,
) -> None:
    """Add the stages of a convolution by `scheme`. All tiles are direct unless it `is_allowed`."""
    (x, w, result), vectors = plan.operands, plan.vectors
    x, out = with_adjacent_channels(plan, x), result.layout
    conv = _Tiled(vectors, scheme, w.layout, out, window)
    transforms, (product, patch) = all_of(is_allowed, conv.beats_direct), _direct_gemm(conv)
    packed, panel, findings = _packed(plan, conv, product)
    nr = product.microkernel_for(vectors).nr
    points = _add_filter_transform(plan, conv, packed, panel, nr, transforms)
    plan.copy(None, zeros := plan.temporary(one_axis(conv.channels)))
    num_threads, (starts, scratch) = plan.num_threads(conv.cycles // 2), _scratch(conv, patch)
    tasks = round_up(ceil_div(conv.tiles, conv.mc), num_threads)
    block = chunk_size(conv.tiles, tasks, conv.registers.mr // 2)
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as target:
        body = frozen_conv_tiles.convolve_tiles(
            vectors,
            scheme,
            conv.mc,
            **conv.geometry(x.layout, target.layout),
            **conv.closures(),
            **starts,
            tiles=conv.tiles,
            block=block,
            transforms=transforms,
            channels=conv.channels,
            outputs=conv.outputs,
            columns=conv.columns,
            kc=conv.kc,
            b_block=scheme.points * conv.b_point,
            patch_pixel=patch.strides[-1],
            direct=gemm.blocked(vectors, product, None, panel).closure,
            epilogue=epilogue_closure(vectors, epilogue),
        )
        arrays = [x, points, target, packed, findings, zeros, *plan.extras]
        plan.add(body, arrays, ceil_div(conv.tiles, block), num_threads, scratch)
