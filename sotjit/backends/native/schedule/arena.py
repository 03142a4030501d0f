"""Plans the arena: buffers that are never live together share its memory.

From the largest down, each buffer takes the lowest gap that is free for all of its live range.
With `a` live in launches 0 to 1, `b` in 1 to 2, and `c` and `d` in 2 to 3:

    offset   launch 0  launch 1  launch 2  launch 3
     8 MB              [ b, 4 MB          ]
     4 MB    [                  ][ d, 3 MB          ]
     0       [ a, 8 MB          ][ c, 4 MB          ]

A loop's result may also take the place of an operand that dies in that loop, or earlier in its
chain. If that result is an output, the operand lies in the output's memory. A kernel's scratch
memory always starts at offset 0, so the buffers that are live beside it lie above it.

The sizes may be symbolic, so the gaps are found at the traced sizes, and the plan keeps only the
order: which buffers lie below each one. Offsets that follow from that are right for any sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.tiling import LoopChain, by_rows
from sotjit.graph import sizes

_WORTH_BORROWING = 2**18  # Bytes.


class UsesBuffers(Protocol):
    """A launch of any kind."""

    @property
    def buffers(self) -> Sequence[Buffer]: ...


class Region(NamedTuple):
    """A stretch of the arena, which its `buffers` use one after another.

    It starts where the highest of the regions `below` it ends. If its last buffer is an output, it
    is that output's memory instead.
    """

    buffers: Sequence[Buffer]
    below: Sequence[int]  # Their positions in the plan, which are earlier than its own.


@dataclass(eq=False)
class _LiveRange:
    buffers: list[Buffer]  # Each is computed in place of the one before.
    first: int
    last: int


def in_sequence(buffers: Sequence[Buffer]) -> list[Region]:
    """Regions that put the buffers end to end, for buffers that are all live at once."""
    return [Region([buffer], [at - 1] if at else []) for at, buffer in enumerate(buffers)]


def plan(
    launches: Sequence[UsesBuffers],
    scratch: Mapping[int, sizes.Size] | None = None,
) -> list[Region]:
    """Assign the launches' temporary buffers to regions of the arena, from the lowest up.

    `scratch` gives the bytes to leave free at the arena's start, by the position of a launch.
    """
    lowest = [
        _LiveRange([Buffer("arena", n, "uint8")], at, at) for at, n in (scratch or {}).items()
    ]
    found = _live_ranges(launches)
    borrowed = [Region(x.buffers, ()) for x in found if x.buffers[-1].space == "output"]
    ranges = lowest + [x for x in found if x.buffers[-1].space != "output"]
    needs = np.array([max(sizes.hint(x.buffers[0].nbytes), 1) for x in ranges], "int64")
    firsts, lasts = np.array([(x.first, x.last) for x in ranges], "int64").reshape(-1, 2).T
    offsets = _offsets(needs, firsts, lasts, len(lowest))
    order = np.argsort(offsets, kind="stable")
    firsts, lasts = firsts[order], lasts[order]
    own = [Region(ranges[k].buffers, _below(at, firsts, lasts)) for at, k in enumerate(order)]
    return own + borrowed


def _live_ranges(launches: Sequence[UsesBuffers]) -> list[_LiveRange]:
    last = {
        x: at for at, launch in enumerate(launches) for x in launch.buffers if x.space == "arena"
    }
    ranges, seen = dict[Buffer, _LiveRange](), set[Buffer]()
    for at, launch in enumerate(launches):
        for old, new in _successions(launch) if isinstance(launch, LoopChain) else ():
            if new not in seen and old in last and old in ranges and last[old] == at:
                if ranges[old].buffers[-1] is old:
                    ranges[new] = ranges[old]
                    ranges[new].buffers.append(new)
                    ranges[new].last = last.get(new, at)
                    seen.add(new)
        seen.update(launch.buffers)
        for buffer in launch.buffers:
            if buffer in last and buffer not in ranges:
                ranges[buffer] = _LiveRange([buffer], at, last[buffer])
    return list(dict.fromkeys(ranges.values()))


def _successions(chain: LoopChain) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs (old, new) of buffers where a chain of loops may write `new` in the memory of `old`."""
    for old, new in (*_overwritable(chain), *_finished_first(chain)):
        is_large_output = new.space == "output" and sizes.hint(new.nbytes) >= _WORTH_BORROWING
        if (new.space == "arena" or is_large_output) and new not in chain.local:
            yield old, new


def _finished_first(chain: LoopChain) -> Iterator[tuple[Buffer, Buffer]]:
    """The pairs where each tile's loops are done with its rows of `old` before they write `new`."""
    lasts = {x: at for at, loop in enumerate(chain.loops) for x in loop.buffers}
    firsts = {x: at for at, loop in reversed([*enumerate(chain.loops)]) for x in loop.buffers}
    for new, old in itertools.product(chain.written, lasts):
        is_alike = (old.itemsize, old.size) == (new.itemsize, new.size)
        if is_alike and lasts[old] < firsts[new] and old not in chain.local:
            if all(by_rows(loop, x) for loop in chain.loops for x in (old, new)):
                yield old, new


def _overwritable(chain: LoopChain) -> Iterator[tuple[Buffer, Buffer]]:
    """The pairs where a loop reads each element of `old` just as it writes the same of `new`."""
    for at, loop in enumerate(chain.loops):
        if loop.indirect or loop.copies:
            continue
        earlier = {x for other in chain.loops[:at] for x in other.buffers}
        elsewhere = earlier.union(*(other.buffers for other in chain.loops[at + 1 :]))
        written = loop.written
        read = [x for x in dict.fromkeys(loop.buffers) if x not in elsewhere and x not in written]
        for new, store in zip(written, loop.stores):
            if store.combine or new in earlier:
                continue
            for old in read:
                places = {(x.offset, x.strides) for x in loop.operands if x.buffer in (old, new)}
                is_alike = (old.itemsize, old.size) == (new.itemsize, new.size) and len(places) == 1
                if is_alike and sizes.product(loop.extents) == new.size:
                    yield old, new


def _offsets(needs: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, fixed: int) -> np.ndarray:
    """First-fit offsets for blocks of `needs` bytes, each live from one launch to another.

    The first `fixed` blocks are at offset 0.
    """
    offsets = np.full(len(needs), -1, "int64")
    offsets[:fixed] = 0
    for k in fixed + np.argsort(-needs[fixed:], kind="stable"):
        (taken,) = np.nonzero((offsets >= 0) & (firsts <= lasts[k]) & (lasts >= firsts[k]))
        taken = taken[np.argsort(offsets[taken])]
        starts = np.append(0, np.maximum.accumulate(offsets[taken] + needs[taken]))
        fits = np.append(offsets[taken] - starts[:-1] >= needs[k], True)
        offsets[k] = starts[fits.argmax()]
    return offsets


def _below(at: int, firsts: np.ndarray, lasts: np.ndarray) -> list[int]:
    """The live ranges that lie lower in the arena than range `at` and overlap it in time.

    One is left out if it already lies below another that is listed.
    """
    (others,) = np.nonzero((firsts[:at] <= lasts[at]) & (lasts[:at] >= firsts[at]))
    found = []
    while len(others):
        found.append(highest := int(others[-1]))
        others = others[(firsts[others] > lasts[highest]) | (lasts[others] < firsts[highest])]
    return found
