"""Attention for one query a head, as in decoding, where the time goes into reading the cache.

Keys and values are each read once, for all the heads that share them. Threads share the work by
*chunks* of keys. Chunks have a fixed length, so the number of threads never changes the result:

    scores[chunk] = q @ k[chunk].T
    scores = softmax(scores)                        row by row
    partial[chunk] = scores[chunk] @ v[chunk]
    out = sum(partial)

`cached_attention` also writes each key and value to the longer cache as it passes. A large cache is
written with non-temporal stores, which spare reading the memory that they overwrite.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import (
    all_of,
    at_most,
    ceil_div,
    even_blocks,
    round_up,
    smallest,
)
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.attention_scores import softmax, softmax_fields, spread_mask
from sotjit.backends.native.kernels.batched_matrices import Matrix, matrices_of, places_of
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.matmul import readable_rows
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, reduce_each
from sotjit.backends.native.tuning import CACHE_LINE_BYTES
from sotjit.graph.sizes import Size, hint
from sotjit.prims.attributes import Attention

_CHUNK, _INTERLEAVED_CHUNK = 128, 16  # Keys. The second is for heads that lie side by side.
_MOST_ROWS = 4  # The queries that are taken at a time.
_PREFETCH_BYTES = 3072
_NON_TEMPORAL_BYTES = 32 << 10  # A smaller cache may still be in the CPU's at the next token.
_BYTES_PER_CYCLE = 4


class KeyValueCache(NamedTuple):
    """The keys or the values: `old` and then any `new` ones. Both are copied to `grown`."""

    old: ArrayRef
    new: ArrayRef | None = None
    grown: ArrayRef | None = None

    @property
    def arrays(self) -> list[ArrayRef]:
        return [x for x in self if x]

    @property
    def length(self) -> Size:
        return (self.grown or self.old).layout.shape[-2]

    @property
    def width(self) -> int:
        return hint(self.old.layout.shape[-1])


def _share(f: KernelBuilder, task: Register) -> Iterator[Register]:
    """Write a loop over one task's share of the stage's units of work."""
    return f.range(task * f["units"] // f["tasks"], (task + 1) * f["units"] // f["tasks"])


def _pieces(f: KernelBuilder, width: int) -> list[tuple[int, Register | None]]:
    """The offset of each vector in a row of `width` elements, with a mask for a partial one."""
    rest = f.first_lanes(f.constant(INT, width % f.lanes), f.lanes)
    return [(at, None if at + f.lanes <= width else rest) for at in range(0, width, f.lanes)]


class _Chunk(NamedTuple):
    """One unit of work: the keys from `first` up to `stop`, which meet the rows of `a`."""

    number: Register
    first: Register
    stop: Register
    a: Matrix
    c: Matrix
    cache: Sequence[Matrix]

    def row(self, f: KernelBuilder, key: Register) -> Pointer:
        old, *others = self.cache
        if not others:
            return old.row(key)
        places = old.row(key).value, others[0].row(key - f["old_keys"]).value
        return Pointer((key < f["old_keys"]).select(*places), f.element)

    def pass_on(self, f: KernelBuilder, key: Register, width: int) -> None:
        """Write code that prefetches a later key's row, and copies this one's to a grown cache."""
        itemsize, pieces = f.vectors.itemsize, _pieces(f, width)
        upcoming = self.cache[0].row(key + f["keys_ahead"])
        for at in range(0, width, CACHE_LINE_BYTES // itemsize):
            (upcoming + at).prefetch()
        if len(self.cache) == 1:
            return
        source, target = self.row(f, key), self.cache[-1].row(key)
        row = [(source + at).load(f.lanes, mask) for at, mask in pieces]
        is_aligned = (target.value.cast("ptrtoint", "i64") % CACHE_LINE_BYTES).equals(0)
        for is_non_temporal in f.either(f["non_temporal"].differs(0) & is_aligned):
            for (at, mask), vector in zip(pieces, row):
                if is_non_temporal and mask is None:
                    (target + at).store_non_temporal(vector)
                else:
                    (target + at).store(vector, mask)


def _chunks(f: KernelBuilder, grows: bool) -> Iterator[_Chunk]:
    """Declare a task's parameters, and write the loop over its chunks."""
    operands, _, task = f.stage()
    for unit in _share(f, task):
        group, head = unit // f["interleaved"], unit % f["interleaved"]
        item, number = group // f["chunks"] * f["interleaved"] + head, group % f["chunks"]
        a, c, *cache = matrices_of(f, operands, 5 if grows else 3, item)
        first = number * f["chunk"]
        yield _Chunk(number, first, (first + f["chunk"]).at_most(f["keys"]), a, c, cache)
    if grows:
        f.do("fence seq_cst")  # Other threads must see the non-temporal stores.


def _row_groups(f: KernelBuilder, height: int) -> Iterator[tuple[Register, list[Register]]]:
    """Write a loop over the queries, `height` at a time. It yields whether it is the first turn."""
    for top in f.range(0, f["rows"], height):
        yield top.equals(0), [(top + i).at_most(f["rows"] - 1) for i in range(height)]


@kernel
def score_keys(f: KernelBuilder, grows: bool, height: int, width: int) -> None:
    """The task that multiplies the queries by some chunks of keys."""
    count = 4 if 4 * height < f.vectors.target.vector_registers - 4 else 2  # Keys at a time.
    for chunk in _chunks(f, grows):
        for is_first, rows in _row_groups(f, height):
            for start in f.range(chunk.first, chunk.stop, count):
                keys = [(start + i).at_most(chunk.stop - 1) for i in range(count)]
                with f.when(is_first):
                    for key in keys:
                        chunk.pass_on(f, key, width)
                sources = [chunk.row(f, key) for key in keys]
                sums = [[f.variable(f.vector_type) for _ in keys] for _ in rows]
                for at, mask in _pieces(f, width):
                    factors = [(source + at).load(f.lanes, mask) for source in sources]
                    for row, totals in zip(rows, sums):
                        query = (chunk.a.row(row) + at).load(f.lanes, mask)
                        for total, factor in zip(totals, factors):
                            total.add_product(query, factor)
                for row, totals in zip(rows, sums):
                    (chunk.c.row(row) + start).store(reduce_each(totals, operator.add))


@kernel
def weigh_keys(f: KernelBuilder, masked: bool) -> None:
    """The task that takes the softmax of some rows of scores."""
    operands, _, task = f.stage()
    for unit in _share(f, task):
        matrices = matrices_of(f, operands, 1 + masked, unit // f["rows"])
        scores, *masks = (each.row(unit % f["rows"]) for each in matrices)
        softmax(f, scores, f.constant(INT, 1), f["keys"], masks)


@kernel
def mix_values(f: KernelBuilder, grows: bool, height: int, width: int) -> None:
    """The task that sums the weighted values of some chunks, each into rows of its own."""
    pieces = _pieces(f, width)
    count = (f.vectors.target.vector_registers * 3 // 4) // height  # Vectors at a time.
    for chunk in _chunks(f, grows):
        for is_first, rows in _row_groups(f, height):
            for start in range(0, len(pieces), count):
                tile = pieces[start : start + count]
                sums = [[f.variable(f.vector_type) for _ in rows] for _ in tile]
                for key in f.range(chunk.first, chunk.stop):
                    if start == 0:
                        with f.when(is_first):
                            chunk.pass_on(f, key, width)
                    source = chunk.row(f, key)
                    weights = [chunk.a.row(row)[key].splat(f.lanes) for row in rows]
                    for (at, mask), totals in zip(tile, sums):
                        value = (source + at).load(f.lanes, mask)
                        for total, weight in zip(totals, weights):
                            total.add_product(weight, value)
                for (at, mask), totals in zip(tile, sums):
                    for row, total in zip(rows, totals):
                        (chunk.c.row(row) + chunk.number * width + at).store(total, mask)


@kernel
def sum_chunks(f: KernelBuilder) -> None:
    """The task that adds up the chunks' partial results, for some rows."""
    operands, _, task = f.stage()
    for unit in _share(f, task):
        matrices = matrices_of(f, operands, 2, unit // f["rows"])
        partials, out = (each.row(unit % f["rows"]) for each in matrices)
        for at, mask in f.vector_range(0, f["width"]):
            total = f.variable(f.vector_type)
            for chunk in f.range(0, f["chunks"]):
                total.set(total + (partials + chunk * f["width"] + at).load(f.lanes, mask))
            (out + at).store(total, mask)


def _heads_as_rows(array: ArrayRef) -> ArrayRef:
    return array.view(array.layout.permute(*range(len(array.layout.shape) - 3), -2, -3, -1))


def _first_row(array: ArrayRef) -> ArrayRef:
    return array.part(len(array.layout.shape) - 2, 0, 1)


def _one_head(array: ArrayRef) -> ArrayRef:
    return array.part(len(array.layout.shape) - 3, 0, 1)


def _interleaved_heads(keys: Strided) -> Size:
    """How many heads lie side by side in each row of a cache, and so are best read together."""
    axes = zip(keys.shape[-3::-1], keys.strides[-3::-1])
    is_inside = lambda axis: axis[0] == 1 or hint(axis[1]) < hint(keys.strides[-2])
    return math.prod(size for size, _ in itertools.takewhile(is_inside, axes))


def add_decoding(
    plan: StagePlan,
    q: ArrayRef,
    caches: Sequence[KeyValueCache],
    out: ArrayRef,
    attrs: Attention,
    mask: ArrayRef | None,
) -> None:
    """Add the stages of attention for one query. `caches` are the keys and the values."""
    q, out, mask = _first_row(q), _first_row(out), mask and _first_row(mask)
    vectors, q = plan.vectors, readable_rows(plan, q)
    parts = [x.layout for cache in caches for x in cache.arrays]
    if len(q.layout.shape) > 2 and all(x.strides[-3] == 0 for x in parts):
        # Heads that share their keys become the queries of one head, which reads them once.
        q, out, mask = _heads_as_rows(q), _heads_as_rows(out), mask and _heads_as_rows(mask)
        caches = [KeyValueCache(*map(_one_head, cache.arrays)) for cache in caches]
    (k, v), (*batch, rows, _) = caches, out.layout.shape
    keys, items = k.length, math.prod(batch)
    interleaved = _interleaved_heads(k.old.layout)
    chunk = _CHUNK if interleaved == 1 else _INTERLEAVED_CHUNK
    chunks, stride = ceil_div(keys, chunk), round_up(keys, _CHUNK)
    scores = plan.temporary(Strided.dense((*batch, rows, stride)))
    partials = plan.temporary(Strided.dense((*batch, rows, chunks * v.width)))
    masks = [spread_mask(plan, mask, (*batch, rows, keys))] if mask else []
    height = hint(even_blocks(rows, _MOST_ROWS, 1)) if isinstance(rows, int) else _MOST_ROWS

    def add(
        body: Callable[..., Table], arrays: Sequence[ArrayRef], units: Size, cycles: Size
    ) -> None:
        num_threads = plan.num_threads(cycles)
        tasks = smallest(num_tasks_for(num_threads), units)
        places = places_of(arrays, out.layout)
        closure = body(places=places, units=units, tasks=tasks, rows=rows, keys=keys, chunks=chunks)
        plan.add(closure, arrays, tasks, num_threads)

    def read(write: Callable[..., Table], a: ArrayRef, c: ArrayRef, cache: KeyValueCache) -> None:
        size = items * keys * (row_bytes := cache.width * vectors.itemsize)
        has_whole_lines = row_bytes % CACHE_LINE_BYTES == 0
        body = functools.partial(
            write,
            *(vectors, cache.grown is not None, height, cache.width),
            chunk=chunk,
            interleaved=interleaved,
            keys_ahead=ceil_div(_PREFETCH_BYTES, row_bytes) if interleaved == 1 else chunk,
            old_keys=cache.old.layout.shape[-2],
            non_temporal=all_of(has_whole_lines, at_most(_NON_TEMPORAL_BYTES, size)),
        )
        add(body, [a, c, *cache.arrays], items * chunks, size // _BYTES_PER_CYCLE)

    fields = softmax_fields(vectors, attrs, keys, stride, masks[0] if masks else None)
    read(score_keys, q, scores, k)
    weigh = functools.partial(weigh_keys, vectors, bool(masks), **fields)
    add(weigh, [scores, *masks], items * rows, 2 * items * rows * keys)
    read(mix_values, scores, partials, v)
    total = functools.partial(sum_chunks, vectors, width=v.width)
    add(total, [partials, out], items * rows, partials.layout.size // vectors.lanes)
