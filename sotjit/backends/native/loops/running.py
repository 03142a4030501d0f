"""Runs a compiled loop chunk by chunk, and its backward pass in the opposite order.

The turns of a chunk are one `map` of a program over columns of addresses, so no bytecode runs
between them.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import paddle

from sotjit.backends import lazy_compiles
from sotjit.backends.native.loops.programs import LoopPrograms, Program, Reverse
from sotjit.backends.native.runtime import output_pool
from sotjit.graph import sizes
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.ir import Meta
from sotjit.graph.loops import Loop, Tensors
from sotjit.graph.sizes import Number, Sym
from sotjit.host._signals import abort_if_interrupted
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import share_allocation_to
from sotjit.prims.build import Expr

Column: TypeAlias = Iterable[object]  # One argument of a program, for each turn.
_Types: TypeAlias = list[tuple[tuple[int, ...], str]]  # Shapes and dtypes.
_CPU, _LINE = paddle.CPUPlace(), 64


class Chunk(NamedTuple):
    """What one chunk of the forward pass leaves for the backward pass."""

    turns: range
    draws: Tensors
    tensors: list[paddle.Tensor | int]  # With 0 for each that is not needed.
    residuals: _Block


class _Pinned:
    """Contiguous memory with a tensor's data, which stays even if another thread replaces that."""

    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor = tensor if tensor.is_contiguous() else c_ops.assign(tensor.detach())
        self.holder = c_ops.empty([1], paddle.uint8, _CPU)
        share_allocation_to(self.tensor, self.holder)
        self.address = self.tensor.data_ptr()


def _same(tensor: paddle.Tensor | _Pinned | int) -> Column:
    if isinstance(tensor, int):
        return itertools.repeat(0)
    return itertools.repeat((tensor.address if isinstance(tensor, _Pinned) else tensor.data_ptr(),))


def _rows(tensor: paddle.Tensor | int, rows: range) -> Column:
    if isinstance(tensor, int):
        return itertools.repeat(0)
    return _addresses(tensor.data_ptr(), math.prod(tensor.shape[1:]) * tensor.element_size(), rows)


def _addresses(start: int, size: int, rows: range) -> Column:
    return zip(range(start + rows.start * size, start + rows.stop * size, rows.step * size))


def _allocate(shape: Sequence[int], dtype: str) -> paddle.Tensor:
    make, *arguments = output_pool.maker([*shape], dtype)
    return make(*arguments)


class _Block:
    """One allocation that holds several values, each with a row for each of a chunk's turns."""

    def __init__(self, values: _Types, turns: int) -> None:
        self.sizes = [math.prod(shape) * ITEM_SIZES[dtype] for shape, dtype in values]
        spans = (-(-size * turns // _LINE) * _LINE for size in self.sizes)
        *offsets, total = itertools.accumulate(spans, initial=0)
        self.memory = _allocate([total or 1], "uint8")
        self.starts = [self.memory.data_ptr() + offset for offset in offsets]

    def columns(self, rows: range) -> list[Column]:
        return [_addresses(start, size, rows) for start, size in zip(self.starts, self.sizes)]

    @property
    def arguments(self) -> list[tuple[int]]:
        return [*zip(self.starts)]


def _zeros(shape: Sequence[int], dtype: str) -> paddle.Tensor:
    return c_ops.full([*shape], 0.0, getattr(paddle, dtype), _CPU)


class _Carry:
    """A carried tensor, which the turns read from one of two buffers and write to the other."""

    def __init__(self, initial: paddle.Tensor, dtype: str) -> None:
        self.initial = _Pinned(initial)
        self.buffers = [_allocate(initial.shape, dtype) for _ in range(2)]
        places = [(x.data_ptr(),) for x in self.buffers]
        self.sources = itertools.chain([(self.initial.address,)], itertools.cycle(places))
        self.targets = itertools.cycle(places)

    def after(self, count: int) -> paddle.Tensor:
        return self.buffers[(count - 1) % 2]


def _run_turns(
    program: Program,
    carries: Sequence[_Carry],
    columns: Iterable[Column],
    symbols: Sequence[Number],
    turns: range,
) -> None:
    moving = [*(x.sources for x in carries), *(x.targets for x in carries)]
    own = (itertools.islice(column, len(turns)) for column in moving)
    collections.deque(map(program, *own, *columns, *map(itertools.repeat, symbols), turns), 0)


def _shapes_of(values: Iterable[Expr | Meta], symbols: Sequence[Sym]) -> Callable[..., _Types]:
    """A function from the values of the symbols to the shape and dtype of each value."""
    listed = [(x.shape, x.dtype) for x in values]
    return eval(f"lambda {', '.join(map(repr, symbols))}: {listed}", {**sizes.NAMESPACE})


class LoopRunner:
    """Runs a loop's programs on tensors that have no history. `draw` makes its random numbers."""

    def __init__(self, programs: LoopPrograms, draw: Loop | None) -> None:
        self.programs, self.draw, self.forward = programs, draw, programs.forward()
        body, turn, symbols = programs.body, programs.chunk.turn, programs.symbols
        self.most_turns, self.keeps = programs.chunk.turns.hint, programs.keeps()
        self.dtypes = [var.meta.dtype for var in body.carried]
        self.stacked = _shapes_of((var.meta for var in body.stacked), symbols)
        self.carried = _shapes_of((var.meta for var in body.carried), symbols)
        self.residuals = _shapes_of(self.forward.residuals, symbols)
        self.scanned, self.invariants = len(turn.scanned), body.invariants
        self.inputs = body.inputs
        # Where each invariant of the turn is, among the loop's and then the hoisted ones.
        self.picks = [*map([*self.invariants, *programs.hoisted].index, turn.invariants)]
        self.draw_symbols = [*map(symbols.index, draw.body.symbols)] if draw else []
        self.reverse = functools.cache(self._compile_reverse)

    def _given(
        self, invariants: Sequence[_Pinned], tensors: Sequence[paddle.Tensor | int], rows: range
    ) -> list[Column]:
        """The columns for a turn's scanned and invariant inputs."""
        fixed = [*invariants, *tensors[self.scanned :]]
        scanned = (_rows(x, rows) for x in tensors[: self.scanned])
        return [*scanned, *(_same(fixed[k]) for k in self.picks)]

    def run(
        self, operands: Tensors, count: int, symbols: Sequence[Number]
    ) -> tuple[list[paddle.Tensor], list[Chunk]]:
        """Return the loop's results, and its chunks if it is differentiable."""
        carries = [*map(_Carry, operands, self.dtypes)]
        invariants = [*map(_Pinned, operands[len(carries) :])]
        stacked = [_allocate((count, *shape), dtype) for shape, dtype in self.stacked(*symbols)]
        shapes, chunks = self.residuals(*symbols), []
        for first in range(0, count, self.most_turns):
            turns = range(first, min(first + self.most_turns, count))
            own, draws = range(len(turns)), self._draws(turns, symbols)
            given = (x.tensor for x in invariants)
            tensors = self.forward.before(*given, *draws, *symbols, first, len(turns))
            residuals = _Block(shapes, len(turns))
            columns = self._given(invariants, tensors, own)
            columns += [*(_rows(x, turns) for x in stacked), *residuals.columns(own)]
            _run_turns(self.forward.turn, carries, columns, symbols, turns)
            if self.programs.tracked:
                kept = [x if is_kept else 0 for x, is_kept in zip(tensors, self.keeps)]
                chunks.append(Chunk(turns, draws, kept, residuals))
            abort_if_interrupted()
        return [*(x.after(count) for x in carries), *stacked], chunks

    def _draws(self, turns: range, symbols: Sequence[Number]) -> Tensors:
        return (
            self.draw([], len(turns), [symbols[k] for k in self.draw_symbols]) if self.draw else []
        )

    def _compile_reverse(
        self, seeded: tuple[int, ...], wanted: tuple[int, ...]
    ) -> tuple[Reverse, Callable[..., _Types]]:
        with lazy_compiles.timed():
            reverse = self.programs.reverse(seeded, wanted)
        sums = (var.meta for var in reverse.sums)
        return reverse, _shapes_of([*reverse.rows, *sums], self.programs.symbols)

    def gradients(
        self,
        seeds: Mapping[int, paddle.Tensor],
        wanted: tuple[int, ...],
        operands: Tensors,
        chunks: Sequence[Chunk],
        symbols: Sequence[Number],
    ) -> list[paddle.Tensor]:
        """The gradients of the `wanted` inputs of the body. `operands` are its invariants."""
        reverse, shapes_of = self.reverse(tuple(sorted(seeds)), wanted)
        shapes, carried = shapes_of(*symbols), self.carried(*symbols)
        invariants, first = [*map(_Pinned, operands)], len(self.inputs) - len(operands)
        carries = {
            k: _Carry(seeds[k] if k in seeds else _zeros(*carried[k]), self.dtypes[k])
            for k in reverse.carried
        }
        stacked = [_Pinned(seeds[k]) for k in sorted(seeds) if k >= len(carried)]
        totals = {
            self.inputs[k]: _zeros(operands[k - first].shape, self.inputs[k].meta.dtype)
            for k in wanted
            if k >= first
        }
        for turns, draws, tensors, residuals in reversed(chunks):
            own, backwards = range(len(turns))[::-1], turns[::-1]
            rows = _Block(shapes[: len(reverse.rows)], len(turns))
            sums = zip(reverse.sums, shapes[len(reverse.rows) :])
            hoisted = {var: _zeros(*shape) for var, shape in sums if var not in totals}
            columns = [_rows(x.tensor, backwards) for x in stacked]
            columns += self._given(invariants, tensors, own)
            columns += [*residuals.columns(own), *rows.columns(own)]
            columns += (_same((totals | hoisted)[var]) for var in reverse.sums)
            _run_turns(reverse.turn, [*carries.values()], columns, symbols, backwards)
            reverse.after(
                *(x.tensor for x in invariants),
                *(
                    *draws,
                    *tensors,
                    *tensors[: self.scanned],
                    *residuals.arguments,
                    *rows.arguments,
                ),
                *(*hoisted.values(), *totals.values()),
                *(*symbols, turns.start, len(turns)),
            )
        count = chunks[-1].turns.stop
        return [totals[self.inputs[k]] if k >= first else carries[k].after(count) for k in wanted]
