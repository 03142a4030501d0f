"""Convolution and its gradients as implicit GEMMs: tables of offsets stand in for im2col.

In `out = a @ b`, a row of `a` is one output pixel's window, and `b` is the weights. `a` is never
built. Its element (pixel, tap) is read from the padded image at `a_rows[pixel] + a_depth[tap]`. For
a 2x2 window over one channel of a 3x3 image:

    a_rows  = 0 1 3 4      where each of the four windows starts
    a_depth = 0 1 3 4      where each tap lies within a window

Depthwise and Winograd convolutions have modules of their own, and are chosen here. Shapes are
(batch, channels, *spatial) and (outputs, inputs / groups, *kernel), in any memory order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sotjit.backends.native.executable.planning import all_of, any_of, ceil_div, less, smallest
from sotjit.backends.native.kernels import channelwise, depthwise, winograd
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Gemm
from sotjit.backends.native.kernels.gemm_stages import Batch, add_gemm
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    stride_label,
)
from sotjit.graph.sizes import Size, bounds, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive

# With fewer, a product for each tap spends its time on adding to the result.
_MANY_CHANNELS = 64


def _is_depthwise(vectors: Vectors, w: Strided, groups: int) -> bool:
    return groups >= vectors.lanes and w.shape[:2] == (groups, 1)


def _padded_layout(vectors: Vectors, shape: tuple[Size, ...]) -> Strided:
    """A channels-last layout, padded so that neighbouring pixels use different cache sets."""
    return channels_last(shape, vectors.padded_stride(shape[1]) if hint(shape[1]) >= 64 else None)


def _pad(
    plan: StagePlan, x: ArrayRef, out: Strided, kernel: tuple[Size, ...], window: Window
) -> ArrayRef:
    """A temporary copy of the image `x` padded with zeros, or `x` itself if it needs no padding."""
    image, shape = x.layout, window.padded(x.layout, out, kernel)
    if shape == image.shape:
        return x
    # Keep the order of the axes, as a transposing copy is slow.
    last = has_adjacent_channels(image)
    padded = plan.temporary(_padded_layout(plan.vectors, shape) if last else Strided.dense(shape))
    for axis, before in enumerate(window.padding, 2):
        after = before + image.shape[axis]
        plan.copy(None, padded.part(axis, 0, before))
        plan.copy(None, padded.part(axis, after, shape[axis] - after))
    plan.copy(x, window.interior(padded, image))
    return padded


def _group(layout: Strided, axis: int, groups: int) -> tuple[Strided, Strided]:
    """Split an axis of channels into two layouts: of the groups, and of one group's channels."""
    size, stride = layout.shape[axis] // groups, layout.strides[axis]
    return one_axis(groups, size * stride), one_axis(size, stride)


def _add_direct(
    plan: StagePlan, window: Window, groups: int, epilogue: Epilogue | None, frozen: bool
) -> None:
    """Add the stages of a convolution as one implicit GEMM for each group."""
    x, w, out = plan.operands
    shape, kernel = out.layout.shape, w.layout.shape[2:]
    x = _pad(plan, x, out.layout, kernel, window)
    (x_groups, inputs), (w_groups, outputs) = (
        _group(x.layout, 1, groups),
        _group(w.layout, 0, groups),
    )
    with plan.writable(out, has_adjacent_channels(out.layout), channels_last(shape)) as target:
        product = Gemm(
            a_rows=window.positions(x.layout, out.layout),
            a_depth=inputs.concat(window.taps(x.layout, kernel)),
            b_depth=w.layout.axes(1),
            b_columns=outputs,
            c_rows=pixels(target.layout),
        )
        batch = Batch(x_groups, w_groups, one_axis(groups, 0), columns=outputs.size)
        add_gemm(plan, (x, w, target), product, batch, epilogue, frozen)


def _label(prim: Primitive, attrs: Conv, args: Shapes, result: Sequence[Size]) -> str:
    name = "conv" if prim is prims.CONV else "transposed conv"
    groups = f" in {attrs.groups} groups" if attrs.groups > 1 else ""
    channels = f"{args[0][1]} to {result[1]} channels{groups}"
    return f"{name} {dims(args[1][2:])}, {channels}{stride_label(attrs.window)}"


@implements(prims.CONV, _label)
def conv(
    vectors: Vectors,
    x: Strided,
    w: Strided,
    out: Strided,
    *,
    attrs: Conv,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> PlannedLaunch:
    """Plan a convolution: depthwise, by Winograd's method or as an implicit GEMM."""
    window, groups = Window(*attrs.window), attrs.groups
    # A window that lies wholly in the padding must give zero.
    ends = zip(window.padding, x.shape[2:], out.shape[2:])
    touches = all(
        bounds(before)[1] <= 2 and bounds(m - n - before)[1] <= 0 for before, n, m in ends
    )
    tile = winograd.best_tile(vectors, w, out, window, groups) if touches else 0

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [x, w, out], extra_count(epilogue))

    plan = new_plan()
    if _is_depthwise(vectors, w, groups):
        depthwise.add_depthwise(plan, window, epilogue, frozen)
    else:  # A fallback is too rare to keep packed weights for.
        _add_direct(plan, window, groups, epilogue, frozen and not hint(tile))
    return winograd.conv(new_plan, tile, plan.finish(), window.padding, epilogue, frozen)


def _add_input_grad(plan: StagePlan, window: Window, groups: int) -> None:
    """Add the stages for the input's gradient in scatter form, for any stride and dilation.

    For each tap of the window, one GEMM adds `dout @ w[tap]` to the input pixels under that tap.
    """
    dout, w, dx = plan.operands
    kernel, image = w.layout.shape[2:], dx.layout
    shape = window.padded(image, dout.layout, kernel)
    in_place = shape == image.shape and has_adjacent_channels(image)
    padded = dx if in_place else plan.temporary(channels_last(shape))
    taps = window.taps(padded.layout, kernel)
    covers = taps.size == 1 and shape[2:] == dout.layout.shape[2:]
    if not covers:
        plan.copy(None, padded)
    (dout_groups, dout_channels), (w_groups, outputs) = (
        _group(dout.layout, 1, groups),
        _group(w.layout, 0, groups),
    )
    product = Gemm(
        a_rows=pixels(dout.layout),
        a_depth=dout_channels,
        b_depth=outputs,
        b_columns=w.layout.axes(1, 2),
        c_rows=window.positions(padded.layout, dout.layout),
    )
    batch = Batch(
        one_axis(taps.size, 0).concat(dout_groups),
        w.layout.axes(2).concat(w_groups),
        taps.concat(one_axis(groups, 0)),
        columns=w.layout.shape[1],
        rounds=taps.size,
    )
    add_gemm(plan, (dout, w, padded), product, batch, accumulate=not covers)
    if not in_place:
        plan.copy(window.interior(padded, image), dx)


def _add_gathered_input_grad(plan: StagePlan, window: Window, groups: int) -> None:
    """Add the stages for the input's gradient in gather form, which writes each pixel once.

    Input pixels that lie a stride apart make a *phase*. They lay under the same taps, so each phase
    is one convolution of `dout` with those taps. Dilations must be 1, and strides not symbolic.
    """
    dout, w, dx = plan.operands
    kernel, image, ones = w.layout.shape[2:], dx.layout, (1,) * len(window.strides)
    strides = [hint(stride) for stride in window.strides]
    # Zeros around `dout` would turn an infinite weight into NaNs that Paddle does not have.
    plan.require_finite(w)
    margins = tuple((size - 1) // stride for size, stride in zip(kernel, window.strides))
    reach = (ceil_div(n + p, s) for n, s, p in zip(image.shape[2:], *window[:2]))
    around = Window(ones, margins, ones)
    dout = _pad(plan, dout, Strided.dense((1, 1, *reach)), tuple(m + 1 for m in margins), around)
    dout_groups, dout_channels = _group(dout.layout, 1, groups)
    w_groups, outputs = _group(w.layout, 0, groups)
    batch = Batch(dout_groups, w_groups, one_axis(groups, 0), columns=w.layout.shape[1])
    with plan.writable(dx, has_adjacent_channels(image), channels_last(image.shape)) as target:
        for phase in itertools.product(*map(range, strides)):
            sources, weights, places = dout, w, target
            for axis, (tap, stride, before, margin) in enumerate(
                zip(phase, strides, window.padding, margins), 2
            ):
                first = (tap - before) % stride
                weights, places = (
                    weights.every(axis, tap, stride),
                    places.every(axis, first, stride),
                )
                start = margin + (first + before) // stride
                sources = sources.part(axis, start, places.layout.shape[axis])
            backwards = tuple(-stride for stride in dout.layout.strides[2:])
            product = Gemm(
                a_rows=pixels(sources.layout),
                a_depth=dout_channels.concat(Strided(weights.layout.shape[2:], backwards)),
                b_depth=outputs.concat(weights.layout.axes(2)),
                b_columns=w.layout.axes(1, 2),
                c_rows=pixels(places.layout),
            )
            if weights.layout.size == 0:
                plan.copy(None, places)
            elif places.layout.size != 0:
                add_gemm(plan, (sources, weights, places), product, batch)


@implements(prims.CONV_INPUT_GRAD, _label)
def conv_input_grad(
    vectors: Vectors, dout: Strided, w: Strided, dx: Strided, *, attrs: Conv
) -> PlannedLaunch:
    """Plan the gradient of a convolution for its input, which is also a transposed convolution."""
    window, groups = Window(*attrs.window), attrs.groups

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [dout, w, dx])

    plan = new_plan()
    if _is_depthwise(vectors, w, groups):
        channelwise.add_depthwise_input_grad(plan, window)
        return plan.finish()
    _add_input_grad(plan, window, groups)
    scattered = plan.finish()

    def gathered(_: bool) -> PlannedLaunch:
        fast = new_plan()
        _add_gathered_input_grad(fast, window, groups)
        return fast.finish(fallback=scattered)

    overlaps = any_of(*map(less, window.strides, w.shape[2:]))
    narrow = less(smallest(w.shape[0] // groups, w.shape[1]), _MANY_CHANNELS)
    regular = all(isinstance(stride, int) for stride in window.strides)
    gathers = all_of(regular, overlaps, narrow, w.flat_stride == max(window.dilations) == 1)
    tile = winograd.best_tile(vectors, w, dx, window, groups)
    padding = [2 - before for before in window.padding]
    return select_launch(
        less(0, tile),
        lambda _: winograd.conv(new_plan, tile, scattered, padding, backward=True),
        lambda _: select_launch(gathers, gathered, lambda _: scattered),
    )


def _add_weight_grad(plan: StagePlan, window: Window, groups: int) -> None:
    x, dout, dw = plan.operands
    shape = dw.layout.shape
    x = _pad(plan, x, dout.layout, shape[2:], window)
    (x_groups, inputs), (dout_groups, dout_channels) = (
        _group(y.layout, 1, groups) for y in (x, dout)
    )
    with plan.writable(dw, dw.layout.axes(1).flat_stride == 1, Strided.dense(shape)) as target:
        dw_groups, outputs = _group(target.layout, 0, groups)
        product = Gemm(
            a_rows=dout_channels,
            a_depth=pixels(dout.layout),
            b_depth=window.positions(x.layout, dout.layout),
            b_columns=inputs.concat(window.taps(x.layout, shape[2:])),
            c_rows=outputs,
        )
        add_gemm(plan, (dout, x, target), product, Batch(dout_groups, x_groups, dw_groups))


@implements(prims.CONV_WEIGHT_GRAD)
def conv_weight_grad(
    vectors: Vectors, x: Strided, dout: Strided, dw: Strided, *, attrs: Conv
) -> PlannedLaunch:
    """Plan the gradient of a convolution for its weights."""
    window, groups = Window(*attrs.window), attrs.groups

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [x, dout, dw])

    plan = new_plan()
    if _is_depthwise(vectors, dw, groups):
        channelwise.add_depthwise_weight_grad(plan, window)
    else:
        _add_weight_grad(plan, window, groups)
    if not vectors.target.fast_math:  # No cheap test tells which pairs of channels never meet.
        return plan.finish()
    tile = winograd.best_tile(vectors, dw, dout, window, groups)
    return winograd.weight_grad(new_plan, tile, plan.finish(), window.padding)
