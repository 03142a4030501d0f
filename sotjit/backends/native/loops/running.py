"""Runs a compiled loop and its backward passes, each as one call of an executable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends import lazy_compiles
from sotjit.backends.native import cache
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.loops import nesting
from sotjit.backends.native.loops.programs import LoopPrograms
from sotjit.backends.native.runtime.loader import load
from sotjit.graph.loops import Loop, Tensors
from sotjit.graph.sizes import Number
from sotjit.host._signals import abort_if_interrupted
from sotjit.paddle_compat.ops import c_ops


class Saved(NamedTuple):
    """What a loop's forward pass leaves for its backward passes."""

    turns: int
    draws: Tensors
    tape: Tensors  # One block, or none.


class LoopRunner:
    """Runs a loop on tensors that have no history. `draw` makes its random numbers.

    `key` names all that decides the generated code.
    """

    def __init__(self, programs: LoopPrograms, draw: Loop | None, key: str) -> None:
        self.programs, self.draw, self.key = programs, draw, key
        self.carried, self.results = len(programs.body.carried), len(programs.body.results)
        self.draw_symbols = [*map(programs.symbols.index, draw.body.symbols)] if draw else []
        self.executable = self._executable(nesting.forward)
        self.forward = load(self.executable)
        self.backward = functools.cache(self._compile_backward)

    def _executable(self, build: Callable[..., Executable], *choices: object) -> Executable:
        if not (executable := cache.load(key := cache.key_of(self.key, choices))):
            cache.save(key, executable := build(self.programs, *choices))
        return executable

    @lazy_compiles.timed()
    def _compile_backward(
        self, seeded: tuple[int, ...], wanted: tuple[int, ...]
    ) -> Callable[..., Any]:
        # Paddle's autograd would turn the exception that aborts a fragment into one of its own.
        return load(self._executable(nesting.backward, seeded, wanted), is_abortable=False)

    def run(
        self, operands: Tensors, count: int, symbols: Sequence[Number], start: int = 0
    ) -> tuple[Tensors, Saved]:
        """Return the results of the `count` turns from the one with the index `start`."""
        draws: Tensors = ()
        if self.draw:
            if count > self.programs.chunk.turns.hint and not self.programs.tracked:
                return self._chunk_by_chunk(operands, count, symbols), Saved(count, (), ())
            draws = self.draw([], count, [symbols[k] for k in self.draw_symbols])
        inputs = *operands[: self.carried], *draws, *operands[self.carried :]
        outputs = self.forward(*inputs, *symbols, start, count)
        return outputs[: self.results], Saved(count, draws, outputs[self.results :])

    def _chunk_by_chunk(self, operands: Tensors, count: int, symbols: Sequence[Number]) -> Tensors:
        """Run a loop so that only one chunk's random numbers exist at a time."""
        most, carried, rows = self.programs.chunk.turns.hint, self.carried, []
        for start in range(0, count, most):
            results, _ = self.run(operands, min(most, count - start), symbols, start)
            operands = [*results[:carried], *operands[carried:]]
            rows.append(results[carried:])
            abort_if_interrupted()
        return [*operands[:carried], *(c_ops.concat([*column], 0) for column in zip(*rows))]

    def gradients(
        self,
        seeds: Mapping[int, paddle.Tensor],
        wanted: tuple[int, ...],
        operands: Tensors,
        saved: Saved,
        symbols: Sequence[Number],
    ) -> Tensors:
        """The gradients of the `wanted` inputs of the body. `operands` are its invariants."""
        seeded = tuple(sorted(seeds))
        inputs = *map(seeds.get, seeded), *saved.draws, *operands, *saved.tape
        return self.backward(seeded, wanted)(*inputs, *symbols, 0, saved.turns)
