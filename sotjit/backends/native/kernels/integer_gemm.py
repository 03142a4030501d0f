"""The kernels of `integer_matmul` and `integer_conv`: GEMMs of 8-bit numbers, summed in int32.

An element of either operand is a *word* of 32 bits, with the integers of neighbouring channels. One
instruction multiplies two words and adds up their products, so the float GEMM's blocks, tiles and
tables of offsets serve here too. It leaves int32 sums in the result, which `dequantise` turns into
floats while they are in the cache:

    out[m, n] = (sums[m, n] - zero[m] * total[n]) * scale[m]

`total[n]` is the sum of column n of the weights, which cancels the inputs' zero point. A packed
weight holds those totals, and then its panels. `quantisation` makes the inputs' words, or
`whole_numbers` if they need no rounding.

If a centre was taken off the rows, its product is added back as `base[n]`. A centre can be far
larger than what is left, so that one row is also multiplied by the weights' *remainders*: what
rounding took from them, in 8 more bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import ceil_div, largest, round_up
from sotjit.backends.native.kernels import conv, gemm, quantisation, whole_numbers
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import (
    STRIP,
    Epilogue,
    EpilogueWriter,
    ResultBlock,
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
from sotjit.backends.native.llvm.dots import WORD
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Register, Type
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive

Rounding: TypeAlias = Literal["whole", "scaled", "centred"]  # What was done to the inputs.

# What `dequantise` reads before the epilogue's extras: the totals, scales, zero points and bases.
_OWN_EXTRAS = 4
_FINER = 254  # The steps of a weight's remainder in one step of the weight.


class _PackedWords(NamedTuple):
    """A packed weight. Its remainders, if it has any, are laid out alike, `plane` further on."""

    totals: ArrayRef
    panels: ArrayRef
    panel: Size  # From one panel to the next.
    plane: Size


@kernel
def pack_words(f: KernelBuilder, is_remainder: bool) -> None:
    """The task that rounds and packs one panel of a weight, and adds up each of its columns.

    A tap's rounding error is carried to the next tap. Neighbouring pixels are alike, so the errors
    then cancel.
    """
    operands, _, panel = f.stage()
    w, totals, panels = f.operands(operands, 3)
    micro = table.for_words(f.vectors.target)
    integer, nr, kr = Type(f"i{WORD.bits // micro.kr}"), micro.nr, micro.kr
    integers = (panels + panel * f["panel"]).to(integer)
    for column in f.range(panel * nr, (panel * nr + nr).at_most(f["columns"])):
        total = f.variable(WORD)
        for channel in f.range(0, f["channels"]):
            source, error = (
                w + (column * f["column_stride"] + channel * f["channel_stride"]),
                f.variable(f.element),
            )
            for tap in f.range(0, f["tap_count"]):
                x = source[f.table("taps")[tap]] + error
                rounded = x.intrinsic("rint").at_most(127)
                error.set(x - rounded)
                number = ((error * _FINER).intrinsic("rint") if is_remainder else rounded).cast(
                    "fptosi", "i32"
                )
                number = f.emit(WORD, f"freeze {number}")  # Of NaN, which its scale passes on.
                word = (tap * f["words"] + channel // kr) * nr + column % nr
                integers[word * kr + channel % kr] = number.cast("trunc", integer.element)
                total.set(total + number)
        totals[column] = total.cast("sitofp", "float")


def _packed(plan: StagePlan, w: Strided, frozen: bool, planes: int = 1) -> _PackedWords:
    """Pack a weight with the axes (columns, channels, *taps). A second plane has its remainders."""
    vectors, (columns, channels), taps = plan.vectors, w.shape[:2], w.axes(2)
    nr, words = table.for_words(vectors.target).nr, quantisation.row_words(vectors, channels)
    panel, first = vectors.padded_stride(taps.size * words * nr), round_up(columns, nr)
    plane = first + ceil_div(columns, nr) * panel

    def fill(once: StagePlan, source: ArrayRef, target: ArrayRef) -> None:
        once.copy(None, target)
        for number in range(planes):
            body = pack_words(
                vectors,
                number == 1,
                columns=columns,
                column_stride=w.strides[0],
                channels=channels,
                channel_stride=w.strides[1],
                taps=taps.offsets(),
                tap_count=taps.size,
                words=words,
                panel=panel,
            )
            places = (target.view(target.layout, number * plane + at) for at in (0, first))
            once.add(body, [source, *places], ceil_div(columns, nr), once.num_threads(w.size))

    if frozen:
        packed = plan.packed(("words", w, planes), planes * plane, fill)
    else:
        fill(plan, plan.operands[1], packed := plan.temporary(one_axis(planes * plane)))
    return _PackedWords(packed, packed.view(packed.layout, first), panel, plane)


def _corrected(sums: Register, zero: Register, totals: Register) -> Register:
    """A vector of int32 sums as floats, less what the inputs' zero point added."""
    return (-zero).fma(totals, sums.cast("bitcast", "i32").cast("sitofp", "float"))


@kernel
def dequantise(
    f: KernelBuilder, epilogue: Epilogue | None, by_row: bool, rounding: Rounding
) -> None:
    """The kernel that turns a `ResultBlock` of sums into floats, and applies any epilogue.

    Its last parameter is the number of the block's first row. Unless each row has a scale of its
    own, `f["rows"]` in a row share one.
    """
    block, (first,) = ResultBlock(f), f.integers(1)
    totals, scales, zeros, bases = f.operands(block.extras, _OWN_EXTRAS)
    writer = epilogue and EpilogueWriter(f, epilogue, block.extras + _OWN_EXTRAS)
    own_scales, own_zeros = (f.array(f.element, STRIP) for _ in range(2))

    def finish_columns(
        start: Register, end: Register, column: Register, mask: Register | None
    ) -> None:
        total, finish = (totals + column).load(f.lanes, mask), writer and writer.at(column, mask)
        base = (bases + column).load(f.lanes, mask) if rounding == "centred" else None

        def to_floats(k: Register, sums: Register, row: Register) -> Register:
            x = _corrected(sums, own_zeros[k].splat(f.lanes), total)
            if rounding != "whole":
                x = x * own_scales[k] if base is None else x.fma(own_scales[k], base)
            return finish(x, row) if finish else x

        for k in f.range(0, end - start):
            block.update(start + k, column, mask, functools.partial(to_floats, k))

    for start, end in block.strips():
        for i in f.range(start, end):
            at = first + i if by_row else (first + i) // f["rows"]
            own_scales[i - start], own_zeros[i - start] = scales[at], zeros[at]
        for column, mask in block.columns():
            finish_columns(start, end, column, mask)


@kernel
def multiply_centre(f: KernelBuilder) -> None:
    """The kernel that computes `bases`: a quantised centre times both planes of the weights."""
    words, scales, zeros, totals, panels, bases, finer = f.pointers(7)
    start, stop = f.integers(2)
    planes = (bases, f.constant(INT, 0), 1), (finer, f["plane"], 1 / _FINER)
    for sums, plane, _ in planes:  # It needs neither scratch nor extras.
        arrays = words, panels + plane, sums, sums, sums
        f.invoke(f["multiply"], *arrays, 0, 1, start, stop, f["words"], 0, 0, 0)
    for n in f.range(start, stop, f.lanes):
        coarse, fine = (
            _corrected((sums + n).load(f.lanes), zeros[0], (totals + (plane + n)).load(f.lanes))
            * (scales[0] * unit)
            for sums, plane, unit in planes
        )
        (bases + n).store(coarse + fine)


@kernel
def quantise_and_multiply(f: KernelBuilder, extra_count: int) -> None:
    """`gemm.multiply_blocks` for an `a` of floats, which it quantises a block of rows at a time.

    Its extras are the totals, the factors, and then those of the epilogue. A centre is always that
    of a whole band, so results do not depend on how the rows are shared among tasks.
    """
    (a, b, out, scratch), (given,) = f.pointers(4), f.pointers(1, PTR)
    first_row, last_row, *others = f.integers(8)
    (totals, factors), offsets = f.operands(given, 2), f.table("offsets")
    extras = f.array(PTR, _OWN_EXTRAS + extra_count)
    for k in range(extra_count):
        extras[_OWN_EXTRAS + k] = given[2 + k]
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
            f.invoke(f["quantise"], *arrays, offsets + m, end - m)
            # The scratch holds the rows from m on, so each address is where row 0 would be.
            for k, each in enumerate((totals, scales + -m, zeros + -m, bases)):
                extras[k] = each.value
            rows = words + -m * f["words"]
            f.invoke(f["multiply"], rows, b, out, scratch, extras, m, end, *others)
        done.set(stop)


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
    rows, words = x.layout.axes(0, -1), quantisation.row_words(vectors, channels)
    rounding: Rounding = "whole" if not factors else "centred" if bands else "scaled"
    is_centred, block = rounding == "centred", vectors.tuning.quantised_mc
    packed, sizes = _packed(plan, w, frozen, 1 + is_centred), dict(channels=channels, words=words)
    c_rows = out.layout.axes(0, -1)
    product = _product(vectors, one_axis(rows.size, words), one_axis(words), columns, c_rows)
    finish, one_row = dequantise(vectors, epilogue, True, rounding), one_axis(1)
    many = gemm.blocked(_words(vectors), product, finish, packed.panel).closure
    single = product._replace(a_rows=one_row, c_rows=one_row)
    one = gemm.blocked(_words(vectors), single, None, packed.panel).closure
    lengths = block, block, block * words, channels, columns, largest(2 * channels, columns)
    *starts, room = itertools.accumulate((0, *(round_up(n, vectors.lanes) for n in lengths)))
    bases = multiply_centre(vectors, multiply=one, words=words, plane=packed.plane)
    closure = quantise_and_multiply(
        vectors,
        extra_count(epilogue),
        centre=quantisation.find_centre(vectors, **sizes) if is_centred else None,
        bases=bases if is_centred else None,
        quantise=quantisation.quantise_rows(vectors, is_centred, **sizes)
        if factors
        else whole_numbers.convert_rows(vectors, **sizes),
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
    """Add an implicit GEMM on a quantised copy of the images, with a scale for each."""
    vectors, w, result = plan.vectors, plan.operands[1].layout, out.layout
    shape = window.padded(x.layout, result, w.shape[2:])
    if factors := _factors(plan):
        words, scales, zeros = quantisation.add_images(plan, x, factors, shape, window)
    else:
        words, scales, zeros = whole_numbers.add_images(plan, x, shape, window)
    totals, panels, panel, _ = _packed(plan, w, frozen)
    depth = window.taps(words.layout, w.shape[2:]).concat(words.layout.axes(1, 2))
    rows = window.positions(words.layout, result)
    product = _product(vectors, rows, depth, w.shape[0], pixels(result))
    finish = dequantise(
        vectors, epilogue, False, "scaled" if factors else "whole", rows=result.axes(2).size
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
    """Add the stages of an integer convolution. Some may ask for a fallback, if it is not 1x1."""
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
    window = Window(*attrs.window)
    add_conv(plan, window, epilogue, frozen)
    if factors or takes_rows(vectors, x, w, out, window):
        return plan.finish()
    return plan.finish(conv.conv(vectors, x, w, out, attrs=attrs, epilogue=epilogue))
