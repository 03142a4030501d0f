"""Runs neighbouring loops a few rows at a time, and shares rows among threads.

This fuses what one loop cannot: the passes of a softmax or a norm meet each tile of rows in the
cache, and what only they need never takes more memory than a tile.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from sotjit.backends.native.codegen import loop_kernels
from sotjit.backends.native.executable.descriptors import Code, Word
from sotjit.backends.native.kernels.tasks import num_threads_for
from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.sizes import Size
from sotjit.host import locks

_TILE_ELEMENTS = 2**12  # Several arrays of this length fit in the first-level cache.
_WORTH_TILING = 2**15  # Elements.
_ALIGNMENT = 64  # Elements. Tiles of a flat loop end on a whole vector and cache line.


@dataclass(eq=False)
class Chain:
    """Loops whose outermost extents are multiples of `rows`. It is the runner's `Chain`."""

    loops: list[Loop]
    rows: Size
    target: Target
    local: frozenset[Buffer] = frozenset()  # These hold one tile for each thread.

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
        for loop in self.loops:
            if any(
                each.shift is not None or loop.operands[each.operand].strides[0] == 0
                for each in loop.stores
            ):
                return 1
        work = (sizes.product(loop.extents) * (2 + len(loop.body)) for loop in self.loops)
        return num_threads_for(sum(work) // 8, self.target)

    @locks.cached_property
    def tile(self) -> Size:
        if len(self.loops) == 1 and self.threads == 1:
            return self.rows
        widest = max(self.loops, key=lambda loop: loop.count)
        row = sizes.product(widest.extents[1:]) * self._unit(widest)
        least = 16 if any(loop.blocked and len(loop.extents) == 2 for loop in self.loops) else 1
        tile = sizes.apply("max", _TILE_ELEMENTS // sizes.apply("max", row, 1), least)
        return tile // _ALIGNMENT * _ALIGNMENT if row == 1 else tile

    def _unit(self, loop: Loop) -> Size:
        """The loop's outermost steps for each of the chain's rows."""
        return 1 if loop.extents[0] == self.rows else loop.extents[0] // self.rows

    def describe(self) -> list[Word]:
        words: list[Word] = [self.threads, self.rows, self.tile, len(self.loops)]
        for loop in self.loops:
            unit, padding = self._unit(loop), [1] * (len(loop.extents) == 1)
            cut_anywhere = padding and self.tile != self.rows and self.tile % _ALIGNMENT != 0
            granule = unit if cut_anywhere else loop.extents[-1]
            kernel = Code(
                loop_kernels.NAME,
                loop_kernels.write,
                (loop_kernels.kernel_for(loop, granule, self.target),),
            )
            extents = padding + loop.extents
            words += [kernel, len(extents), len(loop.operands), len(padding), unit, loop.blocked]
            loads = {each.attr for each in loop.body if each.op == "load"} - loop.indirect
            words += [loop.copies, next((k for k in loop.transposed if k in loads), -1), *extents]
            items = [each.buffer.itemsize if each.buffer else 1 for each in loop.operands]
            strides = [[s * item for s in each.strides] for each, item in zip(loop.operands, items)]
            words += [0] * len(padding * len(items))
            words += [stride for axis in zip(*strides) for stride in axis]
            words += [each.buffer in self.local for each in loop.operands]
        return words


def _by_rows(loop: Loop, buffer: Buffer) -> bool:
    """Whether each outermost step of the loop keeps to its own share of the buffer."""
    return all(
        k not in loop.indirect and each.strides[0] * loop.extents[0] == buffer.size
        for k, each in enumerate(loop.operands)
        if each.buffer is buffer
    )


def _joined(chain: Chain, loop: Loop) -> Chain | None:
    if (
        len(chain.loops) >= 32
        or max(each.count for each in chain.loops) < _WORTH_TILING
        or not loop.count
    ):
        return None
    first, rows = loop.extents[0], chain.rows
    rows = rows if first % rows == 0 else first if rows % first == 0 else 1
    pairs = [
        (other, buffer)
        for other in chain.loops
        for buffer in set(other.buffers) & set(loop.buffers)
        if buffer in other.written or buffer in loop.written
    ]
    if rows == 1 or not pairs or not all(_by_rows(a, b) and _by_rows(loop, b) for a, b in pairs):
        return None
    return Chain([*chain.loops, loop], rows, chain.target)


def chain_loops(steps: list[Loop | KernelCall], target: Target) -> Iterator[Chain | KernelCall]:
    merged: list[Chain | KernelCall] = []
    for step in steps:
        last = merged[-1] if merged else None
        if isinstance(step, KernelCall):
            merged.append(step)
        elif isinstance(last, Chain) and (longer := _joined(last, step)):
            merged[-1] = longer
        else:
            merged.append(Chain([step], step.extents[0], target))
    uses = collections.Counter(buffer for step in merged for buffer in set(step.buffers))
    for item in merged:
        if isinstance(item, Chain):
            setup = [first for loop in item.loops for first in loop.setup]
            yield from (Chain([loop], loop.extents[0], target) for loop in setup)
            uses.update(buffer for loop in setup for buffer in loop.buffers)
            most_threads = 1 if item.threads == 1 else target.threads
            if len(item.loops) > 1:
                item.local = frozenset(
                    buffer
                    for buffer in item.buffers
                    if buffer.space == "arena"
                    and uses[buffer] == 1
                    and all(_by_rows(loop, buffer) for loop in item.loops)
                )
            for buffer in item.local:
                buffer.size = buffer.size // item.rows * item.tile * most_threads
        yield item
