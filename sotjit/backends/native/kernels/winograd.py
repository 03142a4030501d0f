"""Convolutions of stride 1 by Winograd's method, with up to six times fewer multiplications.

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
lie that far apart.

Rounding errors spread over a whole tile. So the direct convolution runs instead if the result is
not finite or, without `fast_math`, if the data fails a test of `winograd_checks`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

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
    add_transform,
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
    outputs, inputs, tiles = w.shape[0], Pieces.of(vectors, w, tiling.taps).depth, tiling.tiles
    fifths = outputs * inputs * (3 * largest(tiles, 4) + 10) + 15 * tiles * (outputs + inputs)
    return tiling.span**2 * fifths // (5 * vectors.lanes)


def best_tile(
    vectors: Vectors, w: Strided, out: Strided, window: Window, groups: int, frozen: bool = False
) -> Size:
    """The side of the fastest Winograd output tile, 2 or 4, or 0 to convolve directly.

    The first axis of `w` is that of the result's channels.
    """
    is_plain = groups == 1 and window.strides == (1, 1) and vectors.dtype == "float32"
    if not is_plain or any(type(n) is not int for n in w.shape) or less(smallest(*w.shape[2:]), 3):
        return 0
    if w.shape[0] % vectors.lanes or less(smallest(*w.shape[:2]), _LEAST_CHANNELS):
        return 0
    tilings = (
        Tiling(out, side, window.dilations, winograd_pieces.side_for(w, frozen))
        for side in winograd_transforms.TILES
    )
    small, large = (_cycles(vectors, w, tiling) for tiling in tilings)
    direct = w.size * (pixels(out).size + 2) // (2 * vectors.lanes)
    tile = select(at_most(small, large), *winograd_transforms.TILES)
    return select(less(100 * smallest(small, large), 85 * direct), tile, 0)


def _by_tile(
    tile: Size, make: Callable[[int, bool], PlannedLaunch], direct: PlannedLaunch
) -> PlannedLaunch:
    """The launch that `make` plans for the side `tile`, which may be symbolic, or `direct` for 0.

    `make` takes the side, and whether it is the one that the traced sizes choose.
    """
    small, large = winograd_transforms.TILES
    return select_launch(
        equal(tile, small),
        lambda is_traced: make(small, is_traced),
        lambda is_traced: select_launch(
            equal(tile, large),
            lambda also_traced: make(large, is_traced and also_traced),
            lambda _: direct,
        ),
    )


def conv(
    new_plan: Callable[[], StagePlan],
    tile: Size,
    direct: PlannedLaunch,
    window: Window,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
    backward: bool = False,
) -> PlannedLaunch:
    """Plan a Winograd convolution with output tiles of the side `tile`.

    The launch `direct` runs instead if `tile` is 0, a test of the data fails or a result is not
    finite. With `backward`, it computes the gradient for a convolution's input.
    """
    _, w, out = (x.layout for x in new_plan().operands)

    def tiling(side: int) -> Tiling:
        return Tiling(out, side, window.dilations, winograd_pieces.side_for(w, frozen))

    def make(side: int, many_tiles: bool, is_traced: bool) -> PlannedLaunch:
        plan = new_plan()
        _add_conv(
            plan, tiling(side), many_tiles, window.padding, epilogue, frozen and is_traced, backward
        )
        return plan.finish(fallback=direct)

    def for_side(side: int, is_traced: bool) -> PlannedLaunch:
        return select_launch(
            less(out.shape[1], tiling(side).tiles),
            lambda also_traced: make(side, True, is_traced and also_traced),
            lambda also_traced: make(side, False, is_traced and also_traced),
        )

    return _by_tile(tile, for_side, direct)


def weight_grad(
    new_plan: Callable[[], StagePlan], direct: PlannedLaunch, window: Window, groups: int
) -> PlannedLaunch:
    """Plan the gradient of plain 3x3 filters by Winograd's method where that pays, or `direct`."""
    blank = new_plan()
    vectors, (_, dout, dw) = blank.vectors, (x.layout for x in blank.operands)
    is_plain = Pieces.of(vectors, dw, 3).is_whole and dw.flat_stride == max(window.dilations) == 1
    tile = best_tile(vectors, dw, dout, window, groups) if is_plain else 0

    def for_side(side: int, _: bool) -> PlannedLaunch:
        plan = new_plan()
        _add_weight_grad(plan, side, window.padding)
        return plan.finish(fallback=direct)

    return _by_tile(tile, for_side, direct)


def _add_conv(
    plan: StagePlan,
    tiling: Tiling,
    many_tiles: bool,
    padding: Sequence[Size],
    epilogue: Epilogue | None,
    frozen: bool,
    backward: bool,
) -> None:
    """Add the stages of a Winograd convolution, whose GEMMs have a row for each tile.

    With `many_tiles` the weights are transformed as a whole, and otherwise the image is. `backward`
    flips the filters and swaps their input and output channels.
    """
    x, w, result = plan.operands
    vectors, out, tile = plan.vectors, result.layout, tiling.side
    w = w.view(w.layout.permute(1, 0, 2, 3)) if backward else w
    pieces = Pieces.of(vectors, w.layout, tiling.taps)
    is_cut = not (pieces.is_whole and w.layout.axes(2).flat_stride == 1)
    micro, tuning = table.select(vectors.target, vectors.dtype), vectors.tuning
    sizes = tiles, depth, columns = tiling.tiles, pieces.depth, out.shape[1]
    kc, checks_data = (
        even_blocks(depth, tuning.winograd_kc, vectors.lanes),
        not vectors.target.fast_math,
    )

    def weight_transform(filters: ArrayRef, buffer: PointMatrices) -> Table:
        column_stride, row_stride = filters.layout.strides[:2]
        strides = {"row_stride": row_stride, "column_stride": column_stride}
        strides["ahead"] = _ROWS_AHEAD * row_stride
        flipped, checks = (False, False) if is_cut or packs else (backward, checks_data)
        return winograd_transforms.weights_to_points(
            vectors, pieces.side, tiling.span, flipped, checks, **strides, **buffer._asdict()
        )

    def live_in(packed: ArrayRef) -> ArrayRef | None:
        return packed.view(one_axis(pieces.channels), weights.size) if checks_data else None

    def pack(once: StagePlan, source: ArrayRef, packed: ArrayRef) -> None:
        filters = winograd_pieces.cut(
            once, source.view(w.layout), pieces, backward, live_in(packed)
        )
        transform = weight_transform(filters, weights)
        add_transform(once, transform, [packed, filters], 0, weights, sizes[1:], 1)

    many_tiles |= frozen and is_cut  # Otherwise each call would cut the filters again.
    packs, filters, live = frozen and many_tiles, w, None
    if is_cut and not packs:
        live = plan.temporary(one_axis(pieces.channels)) if checks_data else None
        filters = winograd_pieces.cut(plan, w, pieces, backward, live)
    x = with_adjacent_channels(plan, x)
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as target:
        stages = WinogradStages(
            plan, tiling, (x, filters, target), _cycles(vectors, w.layout, tiling)
        )
        if many_tiles:
            mc, nc = even_blocks(tiles, tuning.winograd_mc, micro.mr), columns
            images = stages.buffer(mc, kc, kc)
            weights = stages.buffer(depth, columns, micro.nr)
            a = GemmOperand(
                images, 0, 0, stages.image_transform(SOURCE, padding, images, pieces.window)
            )
            b = GemmOperand(weights, 0, kc * micro.nr)
            if packs:
                packed = plan.packed(
                    (tiling.span, pieces.side, w.layout), weights.size + pieces.channels, pack
                )
                stages.arrays[RIGHT], live = packed, live_in(packed)
            else:
                stages.transform(weight_transform(filters, weights), RIGHT, weights, depth, columns)
        else:
            mc, nc = tiles, micro.nr
            images = stages.buffer(tiles, depth, kc)
            weights = stages.buffer(kc, nc, micro.nr)
            a, b = (
                GemmOperand(images, 0, images.panel),
                GemmOperand(weights, 0, 0, weight_transform(filters, weights)),
            )
            image_transform = stages.image_transform(SOURCE, padding, images, pieces.window)
            stages.transform(image_transform, LEFT, images, tiles, depth)
        if checks_data:
            winograd_checks.require_uniform_pixels(plan, x, live)
        sums = stages.buffer(mc, nc, nc)
        output_transform = winograd_transforms.points_to_image(
            vectors,
            tile,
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
    tiling = Tiling(out, tile, (1, 1), 3)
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
