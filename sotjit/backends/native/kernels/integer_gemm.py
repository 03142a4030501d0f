"""The kernels of `integer_matmul` and `integer_conv`: GEMMs of 8-bit numbers, summed in int32.

Both operands are `words`, so the float GEMM's blocks, tiles and tables of offsets serve here too.
`quantization` makes the inputs' words, or `prequantized` if they need no rounding. The GEMM leaves
int32 sums in the result, and `dequantization` turns those into floats while they are in the cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import largest, round_up
from sotjit.backends.native.kernels import gemm, prequantized, quantization
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.dequantization import (
    OWN_EXTRAS,
    Rounding,
    dequantize,
    multiply_centre,
)
from sotjit.backends.native.kernels.epilogue import (
    Epilogue,
    extra_count,
)
from sotjit.backends.native.kernels.gemm import BlockedGemm, Gemm
from sotjit.backends.native.kernels.gemm_stages import add_gemm_stage
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.matmul import writable_rows
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.kernels.tasks import Bands, band_around
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    has_adjacent_channels,
    pixels,
    stride_label,
    with_adjacent_channels,
)
from sotjit.backends.native.kernels.words import add_packing, row_words
from sotjit.backends.native.llvm.irbuilder import INT, PTR
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive


@kernel
def quantize_and_multiply(f: KernelBuilder, extra_count: int) -> None:
    """`gemm.multiply_blocks` for an `a` of floats, which it quantizes a block of rows at a time.

    Its extras are the totals, the factors, and then those of the epilogue. A centre is always that
    of a whole band, so results do not depend on how the rows are shared among tasks.
    """
    (a, b, out, scratch), (given,) = f.pointers(4), f.pointers(1, PTR)
    first_row, last_row, *others = f.integers(8)
    (totals, factors), offsets = f.operands(given, 2), f.table("offsets")
    extras = f.array(PTR, OWN_EXTRAS + extra_count)
    for k in range(extra_count):
        extras[OWN_EXTRAS + k] = given[2 + k]
    scales, zeros, words, shifts, bases, spare = (scratch + f.table("scratch")[k] for k in range(6))
    arrays, done = (a, factors, shifts, words, scales, zeros), f.variable(INT, first_row)
    with f.repeat(lambda: done < last_row):
        start, stop = band_around(f, done.get())
        with f.when(f["centre"].differs(0)):
            f.invoke(f["centre"], *arrays, offsets + start, stop - start, spare)
            f.invoke(f["bases"], words, scales, zeros, totals, b, bases, spare, *others[:2])
        stop = stop.at_most(last_row)
        for m in f.range(done.get(), stop, f["block"]):
            end = (m + f["block"]).at_most(stop)
            f.invoke(f["quantize"], *arrays, offsets + m, end - m)
            # The scratch holds the rows from m on, so each address is where row 0 would be.
            for k, each in enumerate((totals, scales + -m, zeros + -m, bases)):
                extras[k] = each.value
            rows = words + -m * f["words"]
            f.invoke(f["multiply"], rows, b, out, scratch, extras, m, end, *others)
        done.set(stop)


def largest_window(target: Target) -> int:
    """The side of the largest window of stride 1 at which integers beat `frozen_conv`'s floats.

    Those are about three times as fast as direct ones from 3x3 on, and five times from 7x7 on.
    """
    return 6 if table.for_words(target).kr > 3 else 2


def _product(
    vectors: Vectors, rows: Strided, depth: Strided, columns: Size, c_rows: Strided
) -> Gemm:
    b_axes = one_axis(depth.size), one_axis(columns)
    return Gemm(rows, depth, *b_axes, c_rows, table.for_words(vectors.target))


def _words(vectors: Vectors) -> Vectors:
    return vectors._replace(dtype="int32")


def _factors(plan: StagePlan) -> ArrayRef | None:
    """The launch's optional operand, if it has one, with its elements adjacent."""
    return next((plan.readable(x, *x.as_dense) for x in plan.operands[3:]), None)


def _add_by_rows(
    plan: StagePlan,
    x: ArrayRef,
    w: Strided,
    out: ArrayRef,
    bands: Bands | None,
    epilogue: Epilogue | None,
    frozen: bool,
) -> None:
    """Add a product with a scale for each row. The last axes of `x` and `out` are contiguous.

    If the rows are pixels, they have `bands`, each with its centre.
    """
    vectors, (columns, channels), factors = plan.vectors, w.shape[:2], _factors(plan)
    rows, words = x.layout.axes(0, -1), row_words(vectors, channels)
    rounding: Rounding = "whole" if not factors else "centred" if bands else "scaled"
    is_centred, block = rounding == "centred", vectors.tuning.quantized_mc
    packed, sizes = (
        add_packing(plan, w, frozen, 1 + is_centred),
        dict(channels=channels, words=words),
    )
    c_rows = out.layout.axes(0, -1)
    product = _product(vectors, one_axis(rows.size, words), one_axis(words), columns, c_rows)
    finish, one_row = dequantize(vectors, epilogue, True, rounding), one_axis(1)
    many = gemm.blocked(_words(vectors), product, finish, packed.panel).closure
    single = product._replace(a_rows=one_row, c_rows=one_row)
    one = gemm.blocked(_words(vectors), single, None, packed.panel).closure
    lengths = block, block, block * words, channels, columns, largest(2 * channels, columns)
    *starts, room = itertools.accumulate((0, *(round_up(n, vectors.lanes) for n in lengths)))
    bases = multiply_centre(vectors, multiply=one, words=words, plane=packed.plane)
    closure = quantize_and_multiply(
        vectors,
        extra_count(epilogue),
        centre=quantization.find_centre(vectors, **sizes) if is_centred else None,
        bases=bases if is_centred else None,
        quantize=quantization.quantize_rows(vectors, is_centred, **sizes)
        if factors
        else prequantized.convert_rows(vectors, **sizes),
        multiply=many,
        offsets=rows.offsets(),
        scratch=Table(starts),
        block=block,
        words=words,
        **(bands or Bands(1, rows.size, rows.size)).fields(),
    )
    arrays = x, packed.panels, out, packed.totals, factors or packed.totals
    add_gemm_stage(
        plan, arrays, product, BlockedGemm(closure, room), product.cycles(vectors), False
    )


def _add_by_images(
    plan: StagePlan,
    x: ArrayRef,
    out: ArrayRef,
    window: Window,
    epilogue: Epilogue | None,
    frozen: bool,
) -> None:
    """Add an implicit GEMM on a quantized copy of the images."""
    vectors, w, result = plan.vectors, plan.operands[1].layout, out.layout
    if factors := _factors(plan):
        shape = window.padded(x.layout, result, w.shape[2:])
        words, scales, zeros = quantization.add_images(plan, x, factors, shape, window)
    else:
        words, scales, zeros = prequantized.add_images(plan, x, result, w.shape[2:], window)
    totals, panels, panel, _ = add_packing(plan, w, frozen)
    depth = window.taps(words.layout, w.shape[2:]).concat(words.layout.axes(1, 2))
    rows = window.positions(words.layout, result)
    product = _product(vectors, rows, depth, w.shape[0], pixels(result))
    finish = dequantize(
        vectors, epilogue, not factors, "scaled" if factors else "whole", rows=result.axes(2).size
    )
    blocked = gemm.blocked(_words(vectors), product, finish, panel)
    arrays = words, panels, out, totals, scales, zeros, totals  # It has no bases.
    add_gemm_stage(plan, arrays, product, blocked, product.cycles(vectors), packs_b=False)


@implements(
    prims.INTEGER_MATMUL, lambda _, __, x, ___: f"int8 matmul of {dims(x[0])}, {dims(x[1])}"
)
def integer_matmul(
    vectors: Vectors,
    a: Strided,
    b: Strided,
    out: Strided,
    *factors: Strided,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> PlannedLaunch:
    """Plan `out = a @ b` in integers. The rows of `a` have at least a vector of elements."""
    plan = StagePlan(vectors, [a, b, out, *factors], extra_count(epilogue))
    x = plan.readable(plan.operands[0], a.strides[-1] == 1, Strided.dense(a.shape))
    with writable_rows(plan, plan.operands[2]) as target:
        _add_by_rows(plan, x, b.permute(1, 0), target, None, epilogue, frozen)
    return plan.finish()


def takes_rows(vectors: Vectors, x: Strided, w: Strided, out: Strided, window: Window) -> bool:
    """Whether a convolution converts its input pixel by pixel, and needs no copy of the image."""
    return window.is_pointwise(x, w, out) and hint(x.shape[1]) >= vectors.lanes


def add_conv(plan: StagePlan, window: Window, epilogue: Epilogue | None, frozen: bool) -> None:
    """Add the stages of an integer convolution. It has just one if it `takes_rows`."""
    image, weight, result = plan.operands[:3]
    w, out = weight.layout, result.layout
    with plan.writable(result, has_adjacent_channels(out), channels_last(out.shape)) as y:
        if takes_rows(plan.vectors, image.layout, w, out, window):
            x = with_adjacent_channels(plan, image)
            rows = x.view(window.positions(x.layout, out).concat(x.layout.axes(1, 2)))
            results = y.view(pixels(y.layout).concat(y.layout.axes(1, 2)))
            _add_by_rows(plan, rows, w, results, Bands.of(out.shape), epilogue, frozen)
        else:
            _add_by_images(plan, image, y, window, epilogue, frozen)


def _label(prim: Primitive, attrs: Conv, args: Shapes, result: Sequence[Size]) -> str:
    channels = f"{args[0][1]} to {result[1]} channels"
    return f"int8 conv {dims(args[1][2:])}, {channels}{stride_label(attrs.window)}"


@implements(prims.INTEGER_CONV, _label)
def integer_conv(
    vectors: Vectors,
    x: Strided,
    w: Strided,
    out: Strided,
    *factors: Strided,
    attrs: Conv,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> PlannedLaunch:
    """Plan a convolution in integers. With `factors`, it has at least a vector of channels."""
    plan = StagePlan(vectors, [x, w, out, *factors], extra_count(epilogue))
    add_conv(plan, Window(*attrs.window), epilogue, frozen)
    return plan.finish()
