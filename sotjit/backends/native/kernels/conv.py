"""Convolution and its gradients, as matrix products whose tables of offsets do the unfolding.

Shapes are (batch, channels, *spatial) and (outputs, inputs / groups, *kernel) in any memory order.
"""

from __future__ import annotations

import itertools

from sotjit.backends.native.executable.planning import all_of, any_of, ceil_div, less, smallest
from sotjit.backends.native.kernels import channelwise, depthwise, winograd
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Batch, Gemm, add_product
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, either
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
)
from sotjit.graph.sizes import Size, bounds, hint

# With fewer, a product for each tap spends its time on adding to the result.
_MANY_CHANNELS = 64


def _is_depthwise(vectors: Vectors, w: Strided, groups: int) -> bool:
    return groups >= vectors.lanes and w.shape[:2] == (groups, 1)


def _roomy(vectors: Vectors, shape: tuple[Size, ...]) -> Strided:
    """A layout for a padded image, in which the pixels of a window do not evict each other."""
    return channels_last(shape, vectors.staggered(shape[1]) if hint(shape[1]) >= 64 else None)


def _pad(
    plan: StagePlan, x: ArrayRef, out: Strided, kernel: tuple[Size, ...], window: Window
) -> ArrayRef:
    image, shape = x.layout, window.padded(x.layout, out, kernel)
    if shape == image.shape:
        return x
    # Keep the order of the axes, as a transposing copy is slow.
    last = has_adjacent_channels(image)
    padded = plan.temporary(_roomy(plan.vectors, shape) if last else Strided.dense(shape))
    for axis, before in enumerate(window.padding, 2):
        after = before + image.shape[axis]
        plan.copy(None, padded.part(axis, 0, before))
        plan.copy(None, padded.part(axis, after, shape[axis] - after))
    plan.copy(x, window.interior(padded, image))
    return padded


def _group(layout: Strided, axis: int, groups: int) -> tuple[Strided, Strided]:
    """An axis of channels as the groups, and the channels of one group."""
    size, stride = layout.shape[axis] // groups, layout.strides[axis]
    return line(groups, size * stride), line(size, stride)


def _add_direct(
    plan: StagePlan, window: Window, groups: int, epilogue: Epilogue | None, frozen: bool
) -> None:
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
            a_steps=inputs.times(window.taps(x.layout, kernel)),
            b_steps=w.layout.axes(1),
            b_columns=outputs,
            c_rows=pixels(target.layout),
        )
        batch = Batch(x_groups, w_groups, line(groups, 0), columns=outputs.size)
        add_product(plan, (x, w, target), product, batch, epilogue, frozen)


def conv(
    vectors: Vectors,
    x: Strided,
    w: Strided,
    out: Strided,
    window: Window,
    groups: int,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> PlannedLaunch:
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
    return winograd.conv(new_plan, tile, plan.step(), window.padding, epilogue, frozen)


def _add_input_grad(plan: StagePlan, window: Window, groups: int) -> None:
    """Each tap adds a product to the pixels that it saw. That suits any stride and dilation."""
    dout, w, dx = plan.operands
    kernel, image = w.layout.shape[2:], dx.layout
    shape = window.padded(image, dout.layout, kernel)
    in_place = shape == image.shape and has_adjacent_channels(image)
    padded = dx if in_place else plan.temporary(channels_last(shape))
    taps = window.taps(padded.layout, kernel)
    covers = taps.size == 1 and shape[2:] == dout.layout.shape[2:]
    if not covers:
        plan.copy(None, padded)
    (dout_groups, slopes), (w_groups, outputs) = (
        _group(dout.layout, 1, groups),
        _group(w.layout, 0, groups),
    )
    product = Gemm(
        a_rows=pixels(dout.layout),
        a_steps=slopes,
        b_steps=outputs,
        b_columns=w.layout.axes(1, 2),
        c_rows=window.positions(padded.layout, dout.layout),
    )
    batch = Batch(
        line(taps.size, 0).times(dout_groups),
        w.layout.axes(2).times(w_groups),
        taps.times(line(groups, 0)),
        columns=w.layout.shape[1],
        rounds=taps.size,
    )
    add_product(plan, (dout, w, padded), product, batch, accumulate=not covers)
    if not in_place:
        plan.copy(window.interior(padded, image), dx)


def _add_gathered_input_grad(plan: StagePlan, window: Window, groups: int) -> None:
    """Each pixel sums over the taps that saw it, and so is written only once.

    Pixels a stride apart, which make a phase, were seen by the same taps. Dilations are 1, and the
    strides are not symbolic.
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
    dout_groups, slopes = _group(dout.layout, 1, groups)
    w_groups, outputs = _group(w.layout, 0, groups)
    batch = Batch(dout_groups, w_groups, line(groups, 0), columns=w.layout.shape[1])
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
                a_steps=slopes.times(Strided(weights.layout.shape[2:], backwards)),
                b_steps=outputs.times(weights.layout.axes(2)),
                b_columns=w.layout.axes(1, 2),
                c_rows=pixels(places.layout),
            )
            if weights.layout.size == 0:
                plan.copy(None, places)
            elif places.layout.size != 0:
                add_product(plan, (sources, weights, places), product, batch)


def conv_input_grad(
    vectors: Vectors, dout: Strided, w: Strided, dx: Strided, window: Window, groups: int
) -> PlannedLaunch:
    """The gradient of `conv` for its input, which is also a transposed convolution."""

    def new_plan() -> StagePlan:
        return StagePlan(vectors, [dout, w, dx])

    plan = new_plan()
    if _is_depthwise(vectors, w, groups):
        channelwise.add_depthwise_input_grad(plan, window)
        return plan.step()
    _add_input_grad(plan, window, groups)
    by_tap = plan.step()

    def gathered(_: bool) -> PlannedLaunch:
        fast = new_plan()
        _add_gathered_input_grad(fast, window, groups)
        return fast.step(fallback=by_tap)

    overlaps = any_of(*map(less, window.strides, w.shape[2:]))
    narrow = less(smallest(w.shape[0] // groups, w.shape[1]), _MANY_CHANNELS)
    regular = all(isinstance(stride, int) for stride in window.strides)
    gathers = all_of(regular, overlaps, narrow, w.step == max(window.dilations) == 1)
    tile = winograd.best_tile(vectors, w, dx, window, groups)
    padding = [2 - before for before in window.padding]
    return either(
        less(0, tile),
        lambda _: winograd.conv(new_plan, tile, by_tap, padding, backward=True),
        lambda _: either(gathers, gathered, lambda _: by_tap),
    )


def _add_weight_grad(plan: StagePlan, window: Window, groups: int) -> None:
    x, dout, dw = plan.operands
    shape = dw.layout.shape
    x = _pad(plan, x, dout.layout, shape[2:], window)
    (x_groups, inputs), (dout_groups, slopes) = (_group(y.layout, 1, groups) for y in (x, dout))
    with plan.writable(dw, dw.layout.axes(1).step == 1, Strided.dense(shape)) as target:
        dw_groups, outputs = _group(target.layout, 0, groups)
        product = Gemm(
            a_rows=slopes,
            a_steps=pixels(dout.layout),
            b_steps=window.positions(x.layout, dout.layout),
            b_columns=inputs.times(window.taps(x.layout, shape[2:])),
            c_rows=outputs,
        )
        add_product(plan, (dout, x, target), product, Batch(dout_groups, x_groups, dw_groups))


def conv_weight_grad(
    vectors: Vectors, x: Strided, dout: Strided, dw: Strided, window: Window, groups: int
) -> PlannedLaunch:
    def new_plan() -> StagePlan:
        return StagePlan(vectors, [x, dout, dw])

    plan = new_plan()
    if _is_depthwise(vectors, dw, groups):
        channelwise.add_depthwise_weight_grad(plan, window)
    else:
        _add_weight_grad(plan, window, groups)
    if not vectors.target.fast_math:  # No cheap test tells which pairs of channels never meet.
        return plan.step()
    tile = winograd.best_tile(vectors, dw, dout, window, groups)
    return winograd.weight_grad(new_plan, tile, plan.step(), window.padding)
