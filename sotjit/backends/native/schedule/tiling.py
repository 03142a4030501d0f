"""Tiling: runs neighbouring loops a few rows at a time, and shares those rows among threads.

This fuses what one loop cannot, such as the loops of a softmax or a norm:

    before:  m = max(x) for all rows;  e, s = ... for all rows;  y = e / s for all rows
    after:   for each tile of rows:  m = max(x);  e, s = ...;  y = e / s

Each loop finds its tile in the cache, and `e`, which only they need, shrinks to the size of a tile.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from sotjit.backends.native.executable.planning import equal, select
from sotjit.backends.native.kernels.tasks import num_threads_for
from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.sizes import Size
from sotjit.host import locks

_WORTH_TILING = 8  # Tiles. A smaller loop stays in the cache as it is.
_MOST_LOOPS = 32
TILE_ALIGNMENT = 64  # Elements. Tiles of a flat loop end on a whole vector and cache line.


@dataclass(eq=False)
class LoopChain:
    """Consecutive loops that run as one launch, each on a tile of rows before the next tile.

    The outermost extent of each loop is a multiple of `rows`. A single loop may be tiled along its
    second `axis` instead.
    """

    loops: list[Loop]
    rows: Size
    target: Target
    local: frozenset[Buffer] = frozenset()  # These hold one tile for each thread.
    axis: int = 0

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.buffers]

    @property
    def written(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.written]

    @property
    def operands(self) -> list[Access]:
        return [operand for loop in self.loops for operand in loop.operands]

    @locks.cached_property
    def threads(self) -> Size:
        """How many threads share the rows. It is 1 if two rows may write to the same place."""
        for loop in self.loops:
            if any(
                each.shift is not None or loop.operands[each.operand].strides[self.axis] == 0
                for each in loop.stores
            ):
                return 1
        work = (sizes.product(loop.extents) * (2 + len(loop.body)) for loop in self.loops)
        return num_threads_for(sum(work) // 8)

    @locks.cached_property
    def tile(self) -> Size:
        """The number of rows in one tile."""
        is_whole = len(self.loops) == 1 and equal(self.threads, 1)
        return self.rows if is_whole is True else select(is_whole, self.rows, self.cut)

    @locks.cached_property
    def cut(self) -> Size:
        """The number of rows in one tile, in the calls that cut the rows into tiles at all."""
        widest = max(self.loops, key=lambda loop: loop.count)
        row = sizes.product(widest.extents[self.axis + 1 :]) * self.unit(widest)
        least = 16 if any(loop.blocked and len(loop.extents) == 2 for loop in self.loops) else 1
        tile = sizes.apply("max", self.target.tuning.loop_tile // sizes.apply("max", row, 1), least)
        return tile // TILE_ALIGNMENT * TILE_ALIGNMENT if row == 1 else tile

    def unit(self, loop: Loop) -> Size:
        """How many iterations of the loop's tiled axis belong to one row of the chain."""
        extent = loop.extents[self.axis]
        return 1 if extent == self.rows else extent // self.rows


def by_rows(loop: Loop, buffer: Buffer) -> bool:
    """Whether each outermost iteration of the loop touches only its own slice of `buffer`."""
    return all(
        k not in loop.indirect and each.strides[0] * loop.extents[0] == buffer.size
        for k, each in enumerate(loop.operands)
        if each.buffer is buffer
    )


def _divides(part: Size, whole: Size) -> bool:
    return whole % part == 0 or whole == part * (sizes.hint(whole) // sizes.hint(part))


def _joined(chain: LoopChain, loop: Loop) -> LoopChain | None:
    """The chain with `loop` appended, or None if tiling them together is unsafe or no gain."""
    if (
        len(chain.loops) >= _MOST_LOOPS
        or max(each.count for each in chain.loops) < _WORTH_TILING * chain.target.tuning.loop_tile
        or not loop.count
    ):
        return None
    first, rows = loop.extents[0], chain.rows
    rows = rows if _divides(rows, first) else first if _divides(first, rows) else 1
    if sizes.hint(rows) < 2 and rows != chain.rows:  # One tile would be all, and not in the cache.
        return None
    pairs = [
        (other, buffer)
        for other in chain.loops
        for buffer in set(other.buffers) & set(loop.buffers)
        if buffer in other.written or buffer in loop.written
    ]
    if rows == 1 or not pairs or not all(by_rows(a, b) and by_rows(loop, b) for a, b in pairs):
        return None
    return LoopChain([*chain.loops, loop], rows, chain.target)


def chain_loops(
    launches: list[Loop | KernelCall], target: Target
) -> Iterator[LoopChain | KernelCall]:
    """Yield the launches with their loops grouped into chains, and shrink chain-local buffers."""
    merged: list[LoopChain | KernelCall] = []
    for launch in launches:
        last = merged[-1] if merged else None
        if isinstance(launch, KernelCall):
            merged.append(launch)
        elif isinstance(last, LoopChain) and (longer := _joined(last, launch)):
            merged[-1] = longer
        else:
            merged.append(LoopChain([launch], launch.extents[0], target))
    uses = collections.Counter(buffer for launch in merged for buffer in set(launch.buffers))
    for item in merged:
        if isinstance(item, LoopChain):
            setup = [first for loop in item.loops for first in loop.setup]
            yield from (LoopChain([loop], loop.extents[0], target) for loop in setup)
            uses.update(buffer for loop in setup for buffer in loop.buffers)
            if len(item.loops) > 1:
                item.local = frozenset(
                    buffer
                    for buffer in item.buffers
                    if buffer.space == "arena"
                    and uses[buffer] == 1
                    and all(by_rows(loop, buffer) for loop in item.loops)
                )
            for buffer in item.local:
                buffer.size = buffer.size // item.rows * item.tile * item.threads
        yield item
