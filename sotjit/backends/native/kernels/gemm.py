"""Blocks a GEMM, `c = a @ b`, for the caches of one core.

A plain triple loop reads all of `b` from memory for each row of `a`. Here a block of `b` is packed
into panels of `nr` columns, and stays in L2 while all rows of `a` go past it. `Tuning` gives `mc`,
`kc` and `nc`, and the microkernel's record gives `mr` and `nr`.

    before:  for m: for n: for k: c[m, n] += a[m, k] * b[k, n]

    after:   for each nc columns:
                 for each kc of the depth:
                     pack this kc by nc block of b
                     for each mc rows:
                         microkernel: one mr by nr tile of c after another, in registers
                         after the last kc, apply the epilogue while c is in the cache

With AVX-512, a float32 product of 100x1024 by 1024x256 has `kc` = 512 and `nc` = 128. That is four
blocks of `b`, each packed once, and each used for five blocks of at most 24 rows.

Packing does not always pay, as for a small `b` or an `a` of one row. So there is a list of
strategies, each with a condition on the sizes. If sizes are symbolic, all that may apply are
planned, and each call chooses. `gemm_stages` shares the work among threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Address, Table, Word, select_address
from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    any_of,
    at_most,
    equal,
    even_blocks,
    less,
    round_up,
    select,
    smallest,
)
from sotjit.backends.native.kernels import packing
from sotjit.backends.native.kernels.arrays import Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import floats, table
from sotjit.backends.native.kernels.microkernels.interface import Microkernel
from sotjit.backends.native.llvm.irbuilder import PTR, Pointer, Register
from sotjit.graph.sizes import Size, Sym

# By the rows of `a`: up to so many, packing `b` does not pay. A `b` that is larger than a block is
# streamed once for up to STREAMED_ROWS, and read in place for up to _UNPACKED_ROWS.
_FEW_ROWS, STREAMED_ROWS, _UNPACKED_ROWS = 16, 8, 96
_GEMV_KC = 4096  # Summing block by block keeps long sums accurate.


class Gemm(NamedTuple):
    """The memory layouts of the GEMM `c = a @ b`, by index: rows, depth and columns.

    An index may run over several axes, as the depth of a convolution runs over channels and taps.
    """

    a_rows: Strided
    a_depth: Strided
    b_depth: Strided
    b_columns: Strided
    c_rows: Strided  # The columns of `c` are adjacent.
    microkernel: Microkernel | None = None  # Only if `b` is not in the dtype of `a` and `c`.

    def microkernel_for(self, vectors: Vectors) -> Microkernel:
        return self.microkernel or table.select(vectors.target, vectors.dtype)

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """The rows, depth and columns, often called m, k and n."""
        return self.a_rows.size, self.a_depth.size, self.b_columns.size

    @property
    def ldb(self) -> Size | None:
        """The distance between the rows of `b` if it is a plain row-major matrix, or else None."""
        return self.b_depth.flat_stride if self.b_columns.flat_stride == 1 else None

    def cycles(self, vectors: Vectors) -> Size:
        """A rough estimate of the cycles that one core takes, to decide how many threads pay."""
        rows, depth, columns = self.sizes
        return (rows + 3) * (depth + 4) * columns // (2 * vectors.lanes)


class BlockedGemm(NamedTuple):
    """A GEMM planned for one thread: its closure, and the elements of scratch that it needs."""

    closure: Address
    scratch: Size


def _index(name: str, layout: Strided, block: Size) -> dict[str, Word]:
    """The descriptor fields from which `_seek` finds the offsets along one index of a GEMM.

    If the index is evenly spaced, the table of offsets covers just one block, and serves all
    blocks.
    """
    stride = layout.flat_stride
    table = (layout if stride is None else one_axis(smallest(block, layout.size), stride)).offsets()
    return {name: table, f"{name}_shift": stride or 0, f"{name}_advance": stride is None}


def _seek(f: KernelBuilder, name: str, start: Register) -> tuple[Register, Pointer]:
    """The offset of the block at `start` of a GEMM's index, and the table of offsets in it."""
    return start * f[f"{name}_shift"], f.table(name) + start * f[f"{name}_advance"]


@kernel
def multiply_blocks(f: KernelBuilder, b_dtype: str | None) -> None:
    """The kernel with a GEMM's loops over cache blocks, for one range of rows and columns.

    The result starts at `out[origin + shift]`. `b_dtype` is the dtype of `b`, if loads widen it.
    """
    (a, b, out, scratch), (extras,) = f.pointers(4), f.pointers(1, PTR)
    first_row, last_row, first_column, last_column, total_depth = f.integers(5)
    accumulate, origin, shift = f.integers(3)
    b, packed_a = f.widening(b, b_dtype), scratch + f["packed_a"]
    for n in f.range(first_column, last_column, f["nc"]):
        columns = (last_column - n).at_most(f["nc"])
        for k in f.range(0, total_depth, f["kc"]):
            depth = (total_depth - k).at_most(f["kc"])
            with f.when(packs_b := f["pack_b"].differs(0)):
                down, b_rows = _seek(f, "b_depth", k)
                across, offsets = _seek(f, "b_columns", n)
                block = b + down + across, scratch, b_rows, offsets, depth, columns
                f.invoke(f["pack_b"], *block, f["panel_stride"])
            in_place = b + k * f["ldb"] + n // f["nr"] * f["panel_stride"]
            panels = packs_b.select(scratch.value, in_place.value)
            for m in f.range(first_row, last_row, f["mc"]):
                rows = (last_row - m).at_most(f["mc"])
                (down, a_rows), (across, a_depth) = _seek(f, "a_rows", m), _seek(f, "a_depth", k)
                top, c_rows = _seek(f, "c_rows", m)
                for packs_a in f.either(f["pack_a"].differs(0)):
                    source, tables = a + down + across, (a_rows, a_depth)
                    if packs_a:
                        block = source, packed_a, a_depth, a_rows, depth, rows
                        f.invoke(f["pack_a"], *block, f["a_panel"])
                        source, tables = packed_a, (f.table("strip_rows"), f.table("strip_depth"))
                    f.invoke(
                        f["multiply"],
                        *(source, panels, out + origin + top + shift + n, *tables, c_rows),
                        *(rows, depth, columns, f["ldb"], f["panel_stride"], accumulate | k),
                    )
                with f.when(f["epilogue"].differs(0) & (k + depth).equals(total_depth)):
                    span = shift + n, shift + n + columns
                    first = () if f.element.is_float else (m,)  # Integers have scales by row.
                    f.invoke(f["epilogue"], out, extras, c_rows, rows, origin + top, *span, *first)


class _Strategy(NamedTuple):
    """One way to run a GEMM: the inner loop, the size of its blocks, and what is packed."""

    multiply: Table
    kc: Size
    nc: Size
    ldb: Size  # From one row of a panel of `b` to the next.
    panel_stride: Size  # From one panel of `b` to the next.
    nr: int
    packs_a: bool = False
    packs_b: bool = False


_Strategies: TypeAlias = Iterator[tuple[Condition, _Strategy]]  # The first that holds is used.


def _tiled(
    vectors: Vectors, product: Gemm, panel: Size | None, condition: Condition, packs_a: bool
) -> _Strategies:
    """The strategies with full `mr` by `nr` tiles: `b` is prepacked, small, or packed by blocks."""
    (_, depth, columns), micro, tuning = (
        product.sizes,
        product.microkernel_for(vectors),
        vectors.tuning,
    )
    kc, nr = even_blocks(depth, tuning.packed_a_kc if packs_a else tuning.kc, 4), micro.nr
    nc = even_blocks(columns, tuning.b_block_bytes // (kc * vectors.itemsize), nr)
    tiles = micro.gemm(vectors, micro, columns)
    if panel is not None:
        yield condition, _Strategy(tiles, kc, nc, nr, panel, nr, packs_a)
        return
    if (ldb := product.ldb) is not None:
        is_small = at_most(depth * ldb * vectors.itemsize, tuning.l1_bytes)
        yield all_of(condition, is_small), _Strategy(tiles, kc, nc, ldb, nr, nr, packs_a)
    widened = table.select(vectors.target, vectors.dtype)  # Packing widens a narrow `b`.
    tiles, stride = widened.gemm(vectors, widened, columns), vectors.padded_stride(kc * nr)
    yield condition, _Strategy(tiles, kc, nc, nr, stride, nr, packs_a, packs_b=True)


def _unpacked(vectors: Vectors, product: Gemm) -> _Strategies:
    """The strategies for an `a` of so few rows that `b` is best read where it lies."""
    (rows, depth, columns), micro, tuning = (
        product.sizes,
        product.microkernel_for(vectors),
        vectors.tuning,
    )
    gemv_block, column_stride = (_GEMV_KC, tuning.gemv_nc), product.b_columns.flat_stride
    if (
        product.a_depth.flat_stride == product.b_depth.flat_stride == 1
        and column_stride is not None
    ):
        is_thin = all_of(at_most(smallest(rows, columns), 4), at_most(64, depth))
        dots = _Strategy(floats.multiply_dots(vectors, micro), *gemv_block, 1, column_stride, 1)
        yield any_of(at_most(rows, 2), is_thin), dots
    if product.ldb is not None:
        in_place = product.ldb, micro.nr, micro.nr
        is_large = less(tuning.b_block_bytes, depth * columns * vectors.itemsize)
        streams = all_of(is_large, at_most(rows, STREAMED_ROWS))
        for condition, height in (equal(rows, 1), 1), (streams, micro.nr_vectors):
            streaming = floats.multiply_streaming(vectors, micro, height)
            yield condition, _Strategy(streaming, *gemv_block, *in_place)
        block = even_blocks(depth, tuning.unpacked_b_kc, 1), tuning.unpacked_b_nc
        most_rows = select(is_large, _UNPACKED_ROWS, _FEW_ROWS)
        tiles = micro.gemm(vectors, micro, columns)
        yield at_most(rows, most_rows), _Strategy(tiles, *block, *in_place)


def _strategies(vectors: Vectors, product: Gemm, panel: Size | None) -> _Strategies:
    (rows, depth, columns), micro, tuning = (
        product.sizes,
        product.microkernel_for(vectors),
        vectors.tuning,
    )
    nr = micro.nr
    if panel is not None:
        kc = depth if micro.has_block_scales else _GEMV_KC  # Those cannot accumulate.
        yield (
            equal(rows, 1),
            _Strategy(micro.gemv(vectors, micro), kc, tuning.gemv_nc, nr, panel, nr),
        )
        if micro.has_block_scales:
            nc = even_blocks(columns, tuning.b_block_bytes // (panel * vectors.itemsize // nr), nr)
            yield True, _Strategy(micro.gemm(vectors, micro, columns), kc, nc, nr, panel, nr)
            return
    # The long strides of a transposed `a` would evict its own lines from the cache.
    if product.a_rows.flat_stride == 1 and product.a_depth.flat_stride != 1:
        is_large = all_of(less(_FEW_ROWS, rows), less(tuning.unpacked_b_kc, depth))
        yield from _tiled(vectors, product, panel, is_large, packs_a=True)
    if panel is None:
        yield from _unpacked(vectors, product)
    yield from _tiled(vectors, product, panel, True, packs_a=False)


def _closure(
    vectors: Vectors, product: Gemm, strategy: _Strategy, epilogue: Table | None
) -> BlockedGemm:
    _, kc, nc, ldb, panel_stride, nr, packs_a, packs_b = strategy
    micro, tuning = product.microkernel_for(vectors), vectors.tuning
    mr, b_axes = micro.mr, (product.b_depth, product.b_columns)
    mc = round_up(tuning.packed_a_mc if packs_a else tuning.mc, mr)
    packed_b_size = nc // nr * panel_stride if packs_b else 0  # The block of `a` follows it.
    closure = multiply_blocks(
        vectors,
        micro.narrow_dtype,
        multiply=strategy.multiply,
        epilogue=epilogue,
        **_index("a_rows", product.a_rows, mc),
        **_index("a_depth", product.a_depth, kc),
        **_index("b_depth", product.b_depth, kc if packs_b else 0),
        **_index("b_columns", product.b_columns, nc if packs_b else 0),
        **_index("c_rows", product.c_rows, mc),
        mc=mc,
        kc=kc,
        nc=nc,
        nr=nr,
        ldb=ldb,
        panel_stride=panel_stride,
        pack_b=packing.packer(vectors, *b_axes, nr, micro.narrow_dtype) if packs_b else None,
        pack_a=packing.pack_rows(vectors, mr, None) if packs_a else None,
        packed_a=packed_b_size,
        a_panel=mr * kc,
        strip_rows=Strided((mc // mr, mr), (mr * kc, 1)).offsets() if packs_a else None,
        strip_depth=one_axis(kc, mr).offsets() if packs_a else None,
    )
    return BlockedGemm(closure, packed_b_size + (mc * kc if packs_a else 0))


def blocked(
    vectors: Vectors, product: Gemm, epilogue: Table | None = None, panel: Size | None = None
) -> BlockedGemm:
    """Plan a GEMM for one thread: choose its inner loop, its block sizes and what to pack.

    If `b` is packed already, `panel` is the distance between its panels.
    """
    return _first_that_holds(vectors, product, _strategies(vectors, product, panel), epilogue)


def _first_that_holds(
    vectors: Vectors, product: Gemm, strategies: _Strategies, epilogue: Table | None
) -> BlockedGemm:
    """Plan the first strategy whose condition holds. Each call decides a symbolic condition."""
    condition, strategy = next(each for each in strategies if each[0] is not False)
    chosen = _closure(vectors, product, strategy, epilogue)
    if not isinstance(condition, Sym):
        return chosen
    other = _first_that_holds(vectors, product, strategies, epilogue)
    closure = select_address(condition, chosen.closure, other.closure)
    return BlockedGemm(closure, select(condition, chosen.scratch, other.scratch))
