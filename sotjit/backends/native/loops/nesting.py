"""Nests a loop's programs in two counted loops, so that all its turns are one native call.

    forward                              backward
    copy the carried tensors in          copy their seeds in, and zero the totals
    for each chunk:                      for each chunk, last first:
        before                               for each of its turns, last first: reverse turn
        for each of its turns: turn          after

Both run the `count` turns from the one with the index `start`. A carried tensor alternates between
its output and a spare buffer, and starts in the one that makes the last turn write the output.

What the backward pass reads of the chunks' tensors and of the residuals is one block, the *tape*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sotjit.backends.native.codegen.assemble import BufferInterface, Routine
from sotjit.backends.native.codegen.calls import Caller, Counter, Operand, Swap
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.loops.programs import LoopPrograms
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.graph import sizes
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims.build import Expr

_START, _COUNT = sizes.symbol("start", 0, low=0), sizes.symbol("count", 1, low=1)


class _Carried(NamedTuple):
    spare: Buffer
    last: Buffer  # The last turn writes this one.


def forward(programs: LoopPrograms) -> Executable:
    """Takes the body's inputs, its symbols, `start` and `count`. Gives its results and any tape."""
    body, (before, turn), nest = programs.body, programs.forward(), _Nest(programs, 1)
    carried = [var.meta for var in body.carried]
    initials, lasts = ([_buffer(space, x) for x in carried] for space in ("input", "output"))
    states = [*map(nest.carry, initials, lasts)]
    stacked = [nest.rows("output", var.meta) for var in body.stacked]
    tensors = [x or _buffer("arena", value) for x, value in zip(nest.kept, programs.chunk_values)]
    if before:
        nest.chunk.call(before, _whole([*nest.invariants, *nest.draws, *tensors]))
    if turn:
        rows = map(nest.row, [*stacked, *nest.residuals])
        nest.run_turns(turn, states, [*nest.given(tensors), *rows])
    nest.run_chunks()
    outputs = [(x, meta.shape) for x, meta in zip(lasts, carried)]
    outputs += ((x, (_COUNT, *var.meta.shape)) for x, var in zip(stacked, body.stacked))
    inputs = [*initials, *nest.draws, *nest.invariants]
    return nest.finish(BufferInterface(inputs, outputs, nest.symbols, output_blocks=nest.tape))


def backward(
    programs: LoopPrograms, seeded: tuple[int, ...], wanted: tuple[int, ...]
) -> Executable:
    """Gives the gradients of the body's `wanted` inputs, from those of its `seeded` results.

    It takes those seeds, the body's inputs but for the carried ones, any tape, and the symbols.
    """
    body, reverse, nest = programs.body, programs.reverse(seeded, wanted), _Nest(programs, -1)
    inputs, carried = body.inputs, len(body.carried)
    seeds = {k: _buffer("input", inputs[k].meta) for k in seeded if k < carried}
    stacked = [nest.rows("input", body.results[k].meta) for k in seeded if k >= carried]
    gradients = {k: _buffer("output", inputs[k].meta) for k in wanted}
    states = [
        nest.carry(seeds.get(k), gradients.get(k) or _buffer("arena", inputs[k].meta))
        for k in reverse.carried
    ]
    totals = {inputs[k]: gradients[k] for k in wanted if k >= carried}
    hoisted = {var: _buffer("arena", var.meta) for var in reverse.sums if var not in totals}
    for caller, sums in ((nest.whole, totals), (nest.chunk, hoisted)):
        for each in sums.values():
            caller.copy(None, Operand(each), each.size)
    nest.shared += totals.values()
    rows = [Buffer("arena", nest.turns * _size(x), x.dtype) for x in reverse.rows]
    if reverse.turn:
        operands = [*map(nest.row, stacked), *nest.given(nest.kept), *map(nest.row, nest.residuals)]
        operands += (nest.row(x, _size(value)) for x, value in zip(rows, reverse.rows))
        operands += _whole((totals | hoisted)[var] for var in reverse.sums)
        nest.run_turns(reverse.turn, states, operands)
    if reverse.after:
        scanned = nest.kept[: len(programs.chunk.turn.scanned)]
        read = [*nest.invariants, *nest.draws, *nest.kept, *scanned, *nest.residuals, *rows]
        nest.chunk.call(reverse.after, _whole([*read, *hoisted.values(), *totals.values()]))
    nest.run_chunks()
    given = [*seeds.values(), *stacked, *nest.draws, *nest.invariants]
    outputs = [(gradients[k], inputs[k].meta.shape) for k in wanted]
    return nest.finish(BufferInterface(given, outputs, nest.symbols, input_blocks=nest.tape))


def _size(like: Meta | Expr) -> Size:
    return sizes.product(like.shape)


def _buffer(space: str, like: Meta | Expr) -> Buffer:
    return Buffer(space, _size(like), like.dtype)


def _whole(buffers: Iterable[Buffer | None]) -> list[Operand]:
    return [Operand(x) for x in buffers]


class _Nest:
    """The programs of the `whole` loop and of one `chunk`, which run in the direction `step`.

    The chunk's program takes the `shared` buffers, and sees only its own part of those that have a
    part for each chunk.
    """

    def __init__(self, programs: LoopPrograms, step: int) -> None:
        body, first = programs.body, programs.chunk.first
        self.programs, self.step, self.turns = programs, step, programs.chunk.turns
        self.whole, self.chunk = Caller(), Caller()
        self.symbols = [*programs.symbols, _START, _COUNT]
        # All chunks are full but the last, which has at least one turn.
        self._most = self.turns.hint
        self._full = (_COUNT - 1) // self._most
        self._rest = _COUNT - self._full * self._most
        self._first_row: Size = 0 if step > 0 else self.turns - 1
        self.index = Counter(body.index, first + self._first_row, step, _START, _START + _COUNT)

        self.invariants = [_buffer("input", var.meta) for var in body.invariants]
        self.shared = [*self.invariants]
        self._part_sizes: dict[Buffer, Size] = {}  # Those of the full chunks.
        self._row_sizes: dict[Buffer, Size] = {}
        self.draws = [self.rows("input", var.meta) for var in body.scanned]
        self.residuals = [self.rows("saved", x) for x in programs.residuals]
        self.kept = [
            self._in_parts("saved", _size(x), x.dtype) if is_kept else None
            for x, is_kept in zip(programs.chunk_values, programs.keeps())
        ]
        saved = [*self.residuals, *filter(None, self.kept)]
        self.tape = [saved] if saved else []

    def _in_parts(self, space: str, size: Size, dtype: str) -> Buffer:
        full, rest = (sizes.substitute(size, {self.turns: n}) for n in (self._most, self._rest))
        self.shared.append(buffer := Buffer(space, self._full * full + rest, dtype))
        self._part_sizes[buffer] = full
        return buffer

    def rows(self, space: str, like: Meta | Expr) -> Buffer:
        """A buffer with a row for each turn of the loop."""
        size = _size(like)
        buffer = self._in_parts(space, self.turns * size, like.dtype)
        self._row_sizes[buffer] = size
        return buffer

    def row(self, buffer: Buffer | None, size: Size | None = None) -> Operand:
        """The turn's row of a buffer. Its `size` is needed unless the buffer is from `rows`."""
        if buffer is None:
            return Operand()
        size = self._row_sizes[buffer] if size is None else size
        return Operand(buffer, self._first_row * size, self.step * size)

    def given(self, tensors: Sequence[Buffer | None]) -> list[Operand]:
        """A turn's scanned and invariant inputs. `tensors` are the chunk's."""
        body, turn = self.programs.body, self.programs.chunk.turn
        fixed = dict(zip(body.invariants, self.invariants, strict=True))
        hoisted = dict(zip(self.programs.hoisted, tensors[len(turn.scanned) :]))
        rows = (self.row(x, _size(var.meta)) for x, var in zip(tensors, turn.scanned))
        return [*rows, *_whole(fixed.get(var) or hoisted[var] for var in turn.invariants)]

    def carry(self, initial: Buffer | None, last: Buffer) -> _Carried:
        """The buffers of a carried tensor, which starts as `initial` or else as zeros."""
        state, is_odd = _Carried(Buffer("arena", last.size, last.dtype), last), _COUNT % 2
        self.shared += state
        source = Operand(initial) if initial else None
        for buffer, is_read_first in zip(state, (is_odd, 1 - is_odd)):
            self.whole.copy(source, Operand(buffer), is_read_first * last.size)
        return state

    def run_turns(self, turn: Routine, states: Sequence[_Carried], rest: Sequence[Operand]) -> None:
        """Call `turn` for each of the chunk's turns, with the carried tensors and the `rest`."""
        last_index = _START + _COUNT - 1 if self.step > 0 else _START
        swap = Swap(len(states), (last_index - self.index.start) % 2)
        carried = _whole([*(x.spare for x in states), *(x.last for x in states)])
        self.chunk.call(turn, [*carried, *rest], self.turns, counter=self.index, swap=swap)

    def run_chunks(self) -> None:
        """Finish the chunk's program, and call it for the full chunks and for the last one."""
        routine = self.chunk.finish(BufferInterface(self.shared), self.programs.target)
        parts = [self._part_sizes.get(x, 0) for x in self.shared]
        full = 0 if self.step > 0 else self._full - 1, self._full, self._most
        for number, count, turns in [full, (self._full, 1, self._rest)][:: self.step]:
            operands = [Operand(x, number * n, self.step * n) for x, n in zip(self.shared, parts)]
            first = self.index._replace(
                symbol=self.programs.chunk.first,
                start=_START + number * self._most,
                step=self.step * self._most,
            )
            self.whole.call(routine, operands, count, {self.turns: turns}, first)

    def finish(self, interface: BufferInterface) -> Executable:
        return self.whole.finish(interface, self.programs.target).executable
