"""Lets matrix products and lookups read their weights in a smaller or faster form.

`fuse_weight_casts` handles weights that a model itself stores in a narrow dtype. The product then
widens them as it loads them, and no float32 copy is made:

    before:  y = matmul(x, cast(w_int8) * column_scales)
    after:   y = matmul(x, w_int8) * column_scales

`pack_weights` gives frozen matrices the layout and the `WeightFormat` that kernels read. Freezing
then hoists the `pack`, so that it runs once:

    before:  y = matmul(x, w)
    after:   y = packed_matmul(x, pack(w))
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.graph.dtypes import NARROW, NARROW_INTEGERS
from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Cell, Packed, PackedCell
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.passes.freezing import constants_of
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable
from sotjit.prims.weight_formats import FORMATS, WeightFormat

_TINY = 2.0**-40
# More floats than this come from memory in each call, about as quickly with no packed copy.
MOST_COPIED_BYTES = 128 << 20
MOST_CACHED_BYTES = 64 << 20  # More packed weights than this would only flush the CPU's caches.


def fuse_weight_casts(computation: Computation) -> Computation:
    """Let each matrix product read a narrow-dtype operand directly, instead of a float32 copy."""
    values = reachable(computation.results)
    if not any(value.dtype in NARROW for value in values):
        return computation

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value.prim is not prims.MATMUL or value.dtype != "float32":
            return None
        a, b = args
        if product := _narrow_product(a, b):
            return product
        flipped = a.rank == b.rank and _narrow_product(p.transposed(b), p.transposed(a))
        return p.transposed(flipped) if flipped else None

    return computation.rewritten(rule)


def _narrow_product(a: Expr, b: Expr) -> Expr | None:
    if narrow := _before_cast(b):
        return p.matmul(a, narrow)
    if (scaled := p.viewed(b)).prim is not prims.MUL:
        return None
    factors = [_viewed_like(b, factor) for factor in scaled.args]
    for matrix, scale in (factors, factors[::-1]):
        narrow = _before_cast(matrix)
        if narrow and narrow.dtype in NARROW_INTEGERS and _is_by_column(scale):
            return p.matmul(a, narrow) * p.narrow(scale, -2, 0, 1)
    return None


def _before_cast(x: Expr) -> Expr | None:
    cast = p.viewed(x)
    is_widened = cast.prim is prims.CAST and cast.args[0].dtype in NARROW
    return _viewed_like(x, cast.args[0]) if is_widened else None


def _viewed_like(view: Expr, base: Expr) -> Expr:
    """Apply the chain of views that ends in `view` to `base` instead."""
    if view.kind is not Kind.VIEW:
        return base
    return Expr(view.prim, [_viewed_like(view.args[0], base)], view.shape, base.dtype, view.attrs)


def _is_by_column(scale: Expr) -> bool:
    """Whether a matrix of scales is one row broadcast, so that it has one scale per column."""
    if scale.prim is prims.PERMUTE:
        scale = p.transposed(scale)
        return scale.prim is prims.CONST or _is_broadcast(scale, -1)
    return scale.prim is prims.CONST or _is_broadcast(scale, -2)


def _is_broadcast(x: Expr, axis: int) -> bool:
    return x.prim is prims.EXPAND and x.args[0].shape[axis] == 1


def pack_weights(computation: Computation) -> Computation:
    """Make products, lookups and recurrences read frozen matrices in a packed form.

    Tied weights share one packed copy.
    """
    if not computation.frozen:
        return computation
    constants, wanted = constants_of(computation), FORMATS[computation.weight_format]
    if wanted.dtype == computation.half_dtype == "bfloat16":
        wanted = wanted._replace(rounds_inputs=True)
    packs: dict[tuple[Expr, bool, WeightFormat], Expr] = {}

    def pack(matrix: Expr, format: WeightFormat) -> Expr:
        is_flipped = matrix.prim is prims.PERMUTE
        key = matrix.args[0] if is_flipped else matrix, is_flipped, format
        if key not in packs:
            packs[key] = _packed(p.cast(matrix, "float32"), format)
        return packs[key]

    def format_for(old: Expr, matrix: Expr) -> WeightFormat | None:
        if not constants.get(old) or matrix.rank != 2 or matrix.dtype == "float64":
            return None
        if 4 * wanted.words(*map(hint, matrix.shape)) < matrix.nbytes and wanted.bits < 32:
            return wanted
        is_copied = matrix.dtype == "float32" and computation.weight_bytes <= MOST_COPIED_BYTES
        return FORMATS["fp32"] if is_copied else None

    def reader(prim: prims.Primitive, operand: Expr, packed: Expr, shape: p.ExprShape) -> Expr:
        attrs = packed.attrs_as(Packed)
        is_streamed = computation.weight_bytes * attrs.format.bits // 32 > MOST_CACHED_BYTES
        attrs = attrs._replace(format=attrs.format._replace(is_streamed=is_streamed))
        return Expr(prim, [operand, packed], shape, "float32", attrs)

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value.dtype != "float32" or value in constants:
            return None
        if value.prim is prims.GATHER and (index := _row_index(value, args[1])):
            table = p.transposed(args[0])
            if (format := format_for(value.args[0], table)) and format.bits < 32:
                return reader(prims.LOOKUP, index, pack(table, format), value.shape)
        if value.prim is prims.RECUR and (format := format_for(value.args[1], args[1])):
            return _packed_recurrence(value, args, pack(args[1], format))
        if value.prim is not prims.MATMUL:
            return None
        a, b = args
        if format := format_for(value.args[1], b):
            return reader(prims.PACKED_MATMUL, a, pack(b, format), value.shape).marked_like(value)
        a = _one_matrix(a)
        if (format := format_for(value.args[0], p.transposed(a))) and format.bits < 32:
            shape = (*value.shape[:-2], value.shape[-1], value.shape[-2])
            rows, packed = p.cast(p.transposed(b), "float32"), pack(p.transposed(a), format)
            return p.transposed(reader(prims.PACKED_MATMUL, rows, packed, shape))
        return None

    return computation.rewritten(rule)


def _packed(matrix: Expr, format: WeightFormat) -> Expr:
    """The `pack` primitive for a matrix, with a scale for each row if the format is quantized.

    Small rows are scaled up, or a block's integers would lose them. Large rows are not scaled down,
    as models rely on those being nearly exact.
    """
    size = p.mean(p.absolute(matrix), [1])
    share = size / p.mean(size, [0])
    scales = [] if format.dtype else [p.where((share > _TINY) & (share < 1), share, 1)]
    depth, columns = map(hint, matrix.shape)  # A frozen matrix has no symbolic size.
    shape, attrs = (format.words(depth, columns),), Packed(format, depth, columns)
    return Expr(prims.PACK, [matrix, *scales], shape, "int32", attrs)


def _packed_recurrence(old: Expr, args: Sequence[Expr], packed: Expr) -> Expr:
    attrs = PackedCell(old.attrs_as(Cell), packed.attrs_as(Packed))
    new = Expr(prims.PACKED_RECUR, [args[0], packed, *args[2:]], old.shape, old.dtype, attrs)
    return new.marked_like(old)


def _one_matrix(x: Expr) -> Expr:
    """If `x` is one matrix broadcast to a batch, return that matrix, and otherwise `x`."""
    base = x.args[0] if x.prim is prims.EXPAND else x
    is_one = base.shape[-2:] == x.shape[-2:] and all(n == 1 for n in base.shape[:-2])
    return p.reshape(base, x.shape[-2:]) if is_one else x


def _row_index(gather: Expr, index: Expr) -> Expr | None:
    """If a gather picks whole rows of a matrix, their numbers as a column. Otherwise None."""
    picks_rows = gather.rank == 2 and gather.attrs == Axis(0) and _is_broadcast(index, 1)
    return p.narrow(index, 1, 0, 1) if picks_rows else None
