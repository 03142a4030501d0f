"""Convolutions of stride 1 by Winograd's method, with up to four times fewer multiplications.

The output is cut into square tiles. Input tiles and filters are transformed to a basis of *points*,
in which convolution is a pointwise product. In one dimension, for a tile of two outputs:

    before:  y0 = d0 g0 + d1 g1 + d2 g2                  6 multiplications
             y1 = d1 g0 + d2 g1 + d3 g2

    after:   m0 = (d0 - d2) g0                           4 multiplications
             m1 = (d1 + d2) (g0 + g1 + g2) / 2           y0 = m0 + m1 + m2
             m2 = (d2 - d1) (g0 - g1 + g2) / 2           y1 = m1 - m2 - m3
             m3 = (d1 - d3) g2

In two dimensions, a 4x4 tile takes 36 multiplications in place of 144, and a 2x2 tile 16 in place
of 36. Summing over input channels makes one GEMM for each point: (tiles by inputs) @ (inputs by
outputs). Of the image and the weights, the smaller is transformed first, as a whole. The larger is
transformed block by block just before its use, so that its blocks never leave the cache.

A larger window is cut into pieces (`winograd_pieces`). With a dilation, the pixels of a tile
lie that far apart. Frozen weights have faster methods, in `frozen_conv`.

Rounding errors spread over a whole tile. So the direct convolution runs instead if the result is
not finite or, without `fast_math`, if the data fails a test of `winograd_checks`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import (
    at_most,
    equal,
    even_blocks,
    largest,
    less,
    select,
    smallest,
)
from sotjit.backends.native.kernels import winograd_checks, winograd_pieces, winograd_transforms
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.kernels.winograd_pieces import Pieces
from sotjit.backends.native.kernels.winograd_stages import (
    GemmOperand,
    PointMatrices,
    Tiling,
    WinogradStages,
)
from sotjit.backends.native.kernels.winograd_transforms import (
    FACTOR,
    LEFT,
    RIGHT,
    SOURCE,
    TAPS,
)
from sotjit.graph.sizes import Size

_ROWS_AHEAD = 12  # How far the weights are prefetched.
_LEAST_CHANNELS = 16


def _cycles(vectors: Vectors, w: Strided, tiling: Tiling) -> Size:
    """A rough estimate of the cycles for the GEMMs and for the transforms of weights and images."""
    outputs, inputs, tiles = w.shape[0], Pieces.of(vectors, w).depth, tiling.tiles
    fifths = outputs * inputs * (3 * largest(tiles, 4) + 10) + 15 * tiles * (outputs + inputs)
    return tiling.span**2 * fifths // (5 * vectors.lanes)


def best_tile(vectors: Vectors, w: Strided, out: Strided, window: Window, groups: int) -> Size:
    """The side of the fastest Winograd output tile, 2 or 4, or 0 to convolve directly.

    The first axis of `w` is that of the result's channels.
    """
    is_plain = groups == 1 and window.strides == (1, 1) and vectors.dtype == "float32"
    if not is_plain or any(type(n) is not int for n in w.shape) or less(smallest(*w.shape[2:]), 3):
        return 0
    if w.shape[0] % vectors.lanes or less(smallest(*w.shape[:2]), _LEAST_CHANNELS):
        return 0
    tilings = (Tiling(out, side, window.dilations) for side in winograd_transforms.TILES)
    small, large = (_cycles(vectors, w, tiling) for tiling in tilings)
    direct = w.size * (pixels(out).size + 2) // (2 * vectors.lanes)
    tile = select(at_most(small, large), *winograd_transforms.TILES)
    return select(less(100 * smallest(small, large), 85 * direct), tile, 0)


def _by_tile(
    tile: Size, make: Callable[[int], PlannedLaunch], direct: PlannedLaunch
) -> PlannedLaunch:
    """The launch that `make` plans for the side `tile`, which may be symbolic, or `direct` if 0."""
    small, large = winograd_transforms.TILES
    return select_launch(
        equal(tile, small),
        lambda _: make(small),
        lambda _: select_launch(equal(tile, large), lambda _: make(large), lambda _: direct),
    )


def conv(
    new_plan: Callable[[], StagePlan],
    tile: Size,
    direct: PlannedLaunch,
    window: Window,
    epilogue: Epilogue | None = None,
    backward: bool = False,
) -> PlannedLaunch:
    """Plan a Winograd convolution with output tiles of the side `tile`.

    The launch `direct` runs instead if `tile` is 0, a test of the data fails or a result is not
    finite. With `backward`, it computes the gradient for a convolution's input.
    """
    out = new_plan().operands[2].layout

    def for_side(side: int) -> PlannedLaunch:
        tiling = Tiling(out, side, window.dilations)

        def make(many_tiles: bool) -> PlannedLaunch:
            _add_conv(plan := new_plan(), tiling, many_tiles, window.padding, epilogue, backward)
            return plan.finish(fallback=direct)

        has_many = less(out.shape[1], tiling.tiles)
        return select_launch(has_many, lambda _: make(True), lambda _: make(False))

    return _by_tile(tile, for_side, direct)


def weight_grad(
    new_plan: Callable[[], StagePlan], direct: PlannedLaunch, window: Window, groups: int
) -> PlannedLaunch:
    """Plan the gradient of plain 3x3 filters by Winograd's method where that pays, or `direct`."""
    blank = new_plan()
    vectors, (_, dout, dw) = blank.vectors, (x.layout for x in blank.operands)
    is_plain = Pieces.of(vectors, dw).is_whole and dw.flat_stride == max(window.dilations) == 1
    tile = best_tile(vectors, dw, dout, window, groups) if is_plain else 0

    def for_side(side: int) -> PlannedLaunch:
        plan = new_plan()
        _add_weight_grad(plan, side, window.padding)
        return plan.finish(fallback=direct)

    return _by_tile(tile, for_side, direct)


class _Filters(NamedTuple):
    """A convolution's filters as 3x3 ones, of the shape (outputs, depth, 3, 3)."""

    array: ArrayRef
    pieces: Pieces
    live: ArrayRef | None  # The live input channels, or None if all count as live.
    to_flip: bool  # Whether the transform must still flip them,
    to_check: bool  # and test them.

    @classmethod
    def of(cls, plan: StagePlan, backward: bool) -> _Filters:
        """The plan's weights as they are, or else cut into pieces by further stages.

        `backward` flips the filters and swaps their input and output channels.
        """
        w, checks_data = plan.operands[1], not plan.vectors.target.fast_math
        w = w.view(w.layout.permute(1, 0, 2, 3)) if backward else w
        pieces = Pieces.of(plan.vectors, w.layout)
        if pieces.is_whole and w.layout.axes(2).flat_stride == 1:
            return cls(w, pieces, None, backward, checks_data)
        live = plan.temporary(one_axis(pieces.channels)) if checks_data else None
        return cls(winograd_pieces.cut(plan, w, pieces, backward, live), pieces, live, False, False)

    def transform(self, stages: WinogradStages, buffer: PointMatrices) -> Table:
        """The closure that transforms these filters into `buffer`."""
        column_stride, row_stride = self.array.layout.strides[:2]
        return winograd_transforms.weights_to_points(
            stages.plan.vectors,
            stages.tiling.span,
            self.to_flip,
            self.to_check,
            row_stride=row_stride,
            column_stride=column_stride,
            ahead=_ROWS_AHEAD * row_stride,
            **buffer._asdict(),
        )


def _add_conv(
    plan: StagePlan,
    tiling: Tiling,
    many_tiles: bool,
    padding: Sequence[Size],
    epilogue: Epilogue | None,
    backward: bool,
) -> None:
    """Add the stages of a Winograd convolution, whose GEMMs have a row for each tile.

    With `many_tiles` the weights are transformed as a whole, and otherwise the image is.
    """
    vectors, out, filters = plan.vectors, tiling.out, _Filters.of(plan, backward)
    x, result = with_adjacent_channels(plan, plan.operands[0]), plan.operands[2]
    micro, tuning = table.select(vectors.target, vectors.dtype), vectors.tuning
    sizes = tiles, depth, columns = tiling.tiles, filters.pieces.depth, out.shape[1]
    kc, window = even_blocks(depth, tuning.winograd_kc, vectors.lanes), filters.pieces.window
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as target:
        cycles = _cycles(vectors, filters.array.layout, tiling)
        stages = WinogradStages(plan, tiling, (x, filters.array, target), cycles)
        if many_tiles:
            mc, nc = even_blocks(tiles, tuning.winograd_mc, micro.mr), columns
            images, weights = stages.buffer(mc, kc, kc), stages.buffer(depth, columns, micro.nr)
            stages.transform(filters.transform(stages, weights), RIGHT, weights, depth, columns)
            a = GemmOperand(images, 0, 0, stages.image_transform(SOURCE, padding, images, window))
            b = GemmOperand(weights, 0, kc * micro.nr)
        else:
            mc, nc = tiles, micro.nr
            images, weights = stages.buffer(tiles, depth, kc), stages.buffer(kc, nc, micro.nr)
            image_transform = stages.image_transform(SOURCE, padding, images, window)
            stages.transform(image_transform, LEFT, images, tiles, depth)
            a = GemmOperand(images, 0, images.panel)
            b = GemmOperand(weights, 0, 0, filters.transform(stages, weights))
        if not vectors.target.fast_math:
            winograd_checks.require_uniform_pixels(plan, x, filters.live)
        sums = stages.buffer(mc, nc, nc)
        output_transform = winograd_transforms.points_to_image(
            vectors,
            tiling.side,
            tiling.span,
            **tiling.fields(target.layout),
            spare=sums.size,
            epilogue=epilogue_closure(vectors, epilogue),
            **sums._asdict(),
        )
        stages.multiply(a, b, Strided.dense((mc, kc)), sums, output_transform, sizes)


def _add_weight_grad(plan: StagePlan, tile: int, padding: Sequence[Size]) -> None:
    """Add the stages for the weights' gradient: GEMMs of (outputs by tiles) @ (tiles by inputs)."""
    x, dout = (with_adjacent_channels(plan, image) for image in plan.operands[:2])
    vectors, dw, out = plan.vectors, plan.operands[2], dout.layout
    micro, tuning = table.select(vectors.target, vectors.dtype), vectors.tuning
    tiling = Tiling(out, tile, (1, 1))
    sizes = rows, tiles, columns = out.shape[1], tiling.tiles, x.layout.shape[1]
    stages = WinogradStages(plan, tiling, (x, dout, dw), _cycles(vectors, dw.layout, tiling))
    mc, kc = math.lcm(micro.mr, vectors.lanes), even_blocks(tiles, 2 * tuning.winograd_kc, 1)
    panels = select(at_most(tiles, tuning.winograd_kc), 1, 2)
    grads, images = stages.buffer(tiles, rows, mc), stages.buffer(tiles, columns, micro.nr)
    stages.transform(stages.image_transform(FACTOR, None, grads), LEFT, grads, tiles, rows)
    image_transform = stages.image_transform(SOURCE, padding, images)
    stages.transform(image_transform, RIGHT, images, tiles, columns)
    sums = stages.buffer(mc, panels * micro.nr, panels * micro.nr)
    stages.multiply(
        GemmOperand(grads, grads.panel, kc * mc),
        GemmOperand(images, panels * images.panel, kc * micro.nr),
        Strided((mc, kc), (1, mc)),
        sums,
        winograd_transforms.points_to_weights(
            vectors, tile, row_stride=columns * TAPS, **sums._asdict()
        ),
        sizes,
    )
