"""Convolution and its gradients as implicit GEMMs: tables of offsets stand in for im2col.

In `out = a @ b`, a row of `a` is one output pixel's window, and `b` is the weights. `a` is never
built. Its element (pixel, tap) is read from the padded image at `a_rows[pixel] + a_depth[tap]`. For
a 2x2 window over one channel of a 3x3 image:

    a_rows  = 0 1 3 4      where each of the four windows starts
    a_depth = 0 1 3 4      where each tap lies within a window

Depthwise, narrow, frozen and Winograd convolutions have modules of their own, and are chosen here.
Shapes are (batch, channels, *spatial) and (outputs, inputs / groups, *kernel), in any memory order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    any_of,
    at_most,
    ceil_div,
    equal,
    excess,
    less,
    select,
    smallest,
)
from sotjit.backends.native.kernels import (
    channelwise,
    depthwise,
    frozen_conv,
    narrow_conv,
    winograd,
)
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Gemm
from sotjit.backends.native.kernels.gemm_stages import Batch, add_gemm
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.narrow_conv import NarrowConv, Windows
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    stride_label,
    with_adjacent_channels,
)
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive

# With fewer, a product for each tap spends its time on adding to the result.
_MANY_CHANNELS = 64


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


def _by_channel(plan: StagePlan, image: ArrayRef, w: ArrayRef, groups: int) -> ArrayRef:
    """The image, with its channels adjacent if the convolution is depthwise."""
    return with_adjacent_channels(plan, image) if w.layout.shape[:2] == (groups, 1) else image


def _group(layout: Strided, axis: int, groups: int) -> tuple[Strided, Strided]:
    """Split an axis of channels into two layouts: of the groups, and of one group's channels."""
    size, stride = layout.shape[axis] // groups, layout.strides[axis]
    return one_axis(groups, size * stride), one_axis(size, stride)


def _grouped(w: Strided, groups: int) -> Strided:
    """The layout of weights by group, output channel, input channel and tap."""
    of_groups, outputs = _group(w, 0, groups)
    return of_groups.concat(outputs).concat(w.axes(1))


def _windows(image: Strided, out: Strided, w: Strided, window: Window, groups: int) -> Windows:
    of_groups, channels = _group(image, 1, groups)
    return Windows(
        window.positions(image, out), window.taps(image, w.shape[2:]), channels, of_groups
    )


def _add_windows(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    windows: Windows,
    weights: Strided,
    narrow: bool,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> None:
    """Add the stages that multiply windows with `_grouped` weights: `narrow`, or as GEMMs."""
    if narrow and (conv := NarrowConv.of(plan.vectors, windows, weights)):
        narrow_conv.add_conv(plan, conv, arrays, epilogue, frozen)
        return
    product = Gemm(
        a_rows=windows.positions,
        a_depth=windows.channels.concat(windows.taps),
        b_depth=weights.axes(2),
        b_columns=weights.axes(1, 2),
        c_rows=pixels(arrays[2].layout),
    )
    groups, outputs = weights.shape[:2]
    batch = Batch(windows.groups, weights.axes(0, 1), one_axis(groups, 0), columns=outputs)
    add_gemm(plan, arrays, product, batch, epilogue, frozen)


def _narrow_if(condition: Condition, plan: Callable[[bool, bool], PlannedLaunch]) -> PlannedLaunch:
    """Select a launch from `plan(narrow, is_traced)`, by whether the narrow kernels suit."""
    return select_launch(condition, functools.partial(plan, True), functools.partial(plan, False))


def _add_direct(
    plan: StagePlan,
    window: Window,
    groups: int,
    narrow: bool,
    epilogue: Epilogue | None,
    frozen: bool,
) -> None:
    """Add the stages of a convolution that does every multiplication of its definition."""
    x, w, out = plan.operands
    x, shape = _by_channel(plan, x, w, groups), out.layout.shape
    x = _pad(plan, x, out.layout, w.layout.shape[2:], window)
    windows, weights = (
        _windows(x.layout, out.layout, w.layout, window, groups),
        _grouped(w.layout, groups),
    )
    with plan.writable(out, has_adjacent_channels(out.layout), channels_last(shape)) as target:
        _add_windows(plan, (x, w, target), windows, weights, narrow, epilogue, frozen)


def _label(prim: Primitive, attrs: Conv, args: Shapes, result: Sequence[Size]) -> str:
    name = "conv" if prim is prims.CONV else "transposed conv"
    groups = f" in {attrs.groups} groups" if attrs.groups > 1 else ""
    channels = f"{args[0][1]} to {result[1]} channels{groups}"
    return f"{name} {dims(args[1][2:])}, {channels}{stride_label(attrs.window)}"


def _spans(w: Strided, window: Window) -> list[Size]:
    """How far a window's last tap lies from its first."""
    return [(taps - 1) * dilation for taps, dilation in zip(w.shape[2:], window.dilations)]


def _always_meets_image(x: Strided, w: Strided, out: Strided, window: Window) -> Condition:
    """Whether no window lies wholly in the padding. A transform would blur such a one's zero."""
    ends = zip(window.padding, window.strides, _spans(w, window), x.shape[2:], out.shape[2:])
    return all_of(
        *(
            all_of(at_most(before, span), equal(excess((m - 1) * stride + 1, n + before), 0))
            for before, stride, span, n, m in ends
        ),
        *(at_most(d, n) for d, n in zip(window.dilations, x.shape[2:]) if d > 1),
    )


def _winograd_tile(
    vectors: Vectors, x: Strided, w: Strided, out: Strided, window: Window, groups: int
) -> Size:
    tile = winograd.best_tile(vectors, w, out, window, groups)
    return select(_always_meets_image(x, w, out, window), tile, 0)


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
    """Plan a convolution: depthwise, narrow, by a fast transform or as an implicit GEMM."""
    window, groups = Window(*attrs.window), attrs.groups
    tile = _winograd_tile(vectors, x, w, out, window, groups)

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [x, w, out], extra_count(epilogue))

    if depthwise.suits(vectors, w, groups):
        depthwise.add_depthwise(plan := new_plan(), window, epilogue, frozen)
        return plan.finish()
    meets_image = _always_meets_image(x, w, out, window)
    by_tiles = frozen and groups == 1 and hint(meets_image)
    if by_tiles and (scheme := frozen_conv.best_scheme(vectors, w, out, window)):
        frozen_conv.add_conv(plan := new_plan(), scheme, window, meets_image, epilogue)
        return plan.finish()

    def direct(narrow: bool, is_traced: bool) -> PlannedLaunch:
        packs = frozen and is_traced and not hint(tile)  # A fallback is too rare to pack for.
        _add_direct(plan := new_plan(), window, groups, narrow, epilogue, packs)
        return plan.finish()

    is_narrow = narrow_conv.suits(vectors, out.shape[-1], w.shape[0] // groups, w.shape[-1])
    return winograd.conv(new_plan, tile, _narrow_if(is_narrow, direct), window, epilogue)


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


def _add_gathered_input_grad(plan: StagePlan, window: Window, groups: int, narrow: bool) -> None:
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
    dout = _by_channel(plan, dout, w, groups)
    dout = _pad(plan, dout, Strided.dense((1, 1, *reach)), tuple(m + 1 for m in margins), around)
    dout_groups, dout_channels = _group(dout.layout, 1, groups)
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
            taps = Strided(weights.layout.shape[2:], backwards)
            windows = Windows(pixels(sources.layout), taps, dout_channels, dout_groups)
            swapped = _grouped(weights.layout, groups).permute(0, 2, 1, *range(3, len(kernel) + 3))
            if weights.layout.size == 0:
                plan.copy(None, places)
            elif places.layout.size != 0:
                _add_windows(plan, (sources, weights, places), windows, swapped, narrow)


@implements(prims.CONV_INPUT_GRAD, _label)
def conv_input_grad(
    vectors: Vectors, dout: Strided, w: Strided, dx: Strided, *, attrs: Conv
) -> PlannedLaunch:
    """Plan the gradient of a convolution for its input, which is also a transposed convolution."""
    window, groups = Window(*attrs.window), attrs.groups

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [dout, w, dx])

    plan = new_plan()
    if is_depthwise := depthwise.suits(vectors, w, groups):
        channelwise.add_depthwise_input_grad(plan, window)
    else:
        _add_input_grad(plan, window, groups)
    scattered = plan.finish()

    def gathered(narrow: bool, _: bool) -> PlannedLaunch:
        _add_gathered_input_grad(fast := new_plan(), window, groups, narrow)
        return fast.finish(fallback=scattered)

    overlaps = any_of(*map(less, window.strides, w.shape[2:]))
    is_thin = less(smallest(w.shape[0] // groups, w.shape[1]), _MANY_CHANNELS)
    regular = all(isinstance(stride, int) for stride in window.strides)
    gathers = all_of(regular, overlaps, is_thin, w.flat_stride == max(window.dilations) == 1)
    width, taps = dx.shape[-1] // window.strides[-1], ceil_div(w.shape[-1], window.strides[-1])
    is_narrow = narrow_conv.suits(vectors, width, w.shape[1], taps)
    if is_depthwise:
        by_runs = all_of(gathers, is_narrow, window.strides[-1] == 1)
        return select_launch(by_runs, functools.partial(gathered, True), lambda _: scattered)
    padding = tuple(span - before for span, before in zip(_spans(w, window), window.padding))
    reverse = window._replace(padding=padding)
    tile = _winograd_tile(
        vectors, dout, w.permute(1, 0, *range(2, len(w.shape))), dx, reverse, groups
    )
    return select_launch(
        less(0, tile),
        lambda _: winograd.conv(new_plan, tile, scattered, reverse, backward=True),
        lambda _: select_launch(
            gathers, lambda _: _narrow_if(is_narrow, gathered), lambda _: scattered
        ),
    )


def _add_weight_grad(plan: StagePlan, window: Window, groups: int, narrow: bool) -> None:
    x, dout, dw = plan.operands
    shape = dw.layout.shape
    x = _pad(plan, _by_channel(plan, x, dw, groups), dout.layout, shape[2:], window)
    windows = _windows(x.layout, dout.layout, dw.layout, window, groups)
    if narrow and (conv := NarrowConv.of(plan.vectors, windows, _grouped(dw.layout, groups))):
        narrow_conv.add_weight_grad(plan, conv, (x, with_adjacent_channels(plan, dout), dw))
        return
    dout_groups, dout_channels = _group(dout.layout, 1, groups)
    with plan.writable(dw, dw.layout.axes(1).flat_stride == 1, Strided.dense(shape)) as target:
        dw_groups, outputs = _group(target.layout, 0, groups)
        product = Gemm(
            a_rows=dout_channels,
            a_depth=pixels(dout.layout),
            b_depth=windows.positions,
            b_columns=windows.channels.concat(windows.taps),
            c_rows=outputs,
        )
        add_gemm(plan, (dout, x, target), product, Batch(dout_groups, windows.groups, dw_groups))


@implements(prims.CONV_WEIGHT_GRAD)
def conv_weight_grad(
    vectors: Vectors, x: Strided, dout: Strided, dw: Strided, *, attrs: Conv
) -> PlannedLaunch:
    """Plan the gradient of a convolution for its weights."""
    window, groups = Window(*attrs.window), attrs.groups

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [x, dout, dw])

    is_depthwise = depthwise.suits(vectors, dw, groups)

    def plan_with(narrow: bool, _: bool) -> PlannedLaunch:
        if is_depthwise and not narrow:
            channelwise.add_depthwise_weight_grad(plan := new_plan(), window)
        else:
            _add_weight_grad(plan := new_plan(), window, groups, narrow)
        return plan.finish()

    outputs, taps = dw.shape[0] // groups, dw.shape[-1]
    is_narrow = narrow_conv.suits_weight_grad(vectors, dout.shape[-1], outputs, taps)
    # With a stride, a depthwise gradient does too little work to repay padding the image.
    pays = not is_depthwise or window.strides[-1] == 1
    direct = _narrow_if(all_of(is_narrow, pays), plan_with)
    if not vectors.target.fast_math:  # No cheap test tells which pairs of channels never meet.
        return direct
    return winograd.weight_grad(new_plan, direct, window, groups)
