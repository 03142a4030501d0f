"""Abstract interpretation of a program, which finds the sites and sizes that need fragments.

The JIT compiles what a call meets. An export has no calls to learn from, so this runs the program
on *abstract* tensors, which have a dtype and a shape but no data:

    x: float32[2, 8]                  a probe
    y = f(x)                          traced once; its shape follows from the trace's formulas
    if y.sum() > 0: ... else: ...     both sides are taken, whatever the data
    while more: ...                   turns are taken until the state repeats or a limit is reached

A state has the abstract value of each slot, and each statement maps a list of states to another.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from sotjit.exporting import plain_calls
from sotjit.exporting.probes import Abstract, Probe
from sotjit.exporting.sites import Sites, State
from sotjit.saved.fragments import MOST_NUMBERS
from sotjit.saved.program import Block, If, Move, Ops, Plain, Slot, Statement, While

States: TypeAlias = list[State]

FEW_TURNS, MANY_TURNS = 3, 1025
_MOST_STATES = 64
_GUESSES = 2, 1, 0  # For a size or an integer that depends on data. The first is the usual case.


class Explorer:
    """Runs probes through a program, and has `sites` compile whatever they meet."""

    def __init__(self, sites: Sites) -> None:
        self.sites, self.program = sites, sites.source.program

    def reaches_end(self, probe: Probe, turns: int) -> bool:
        """Whether some path gets through. Outermost loops take at most so many `turns`."""
        start = self._with_guesses(self.sites.weights, probe)
        return bool(self._block(self.program.body, [*start], turns))

    def _block(self, block: Block, states: States, turns: int) -> States:
        for statement in block:
            states = _distinct(x for each in states for x in self._step(statement, each, turns))
        return states

    def _step(self, statement: Statement, state: State, turns: int) -> Iterator[State]:
        match statement:
            case Ops():
                yield from self._ops(statement, 0, state)
            case Move(targets, sources, dead):
                kept = {slot: x for slot, x in state.items() if slot not in dead}
                yield kept | {to: state[of] for to, of in zip(targets, sources) if of in state}
            case Plain(call):
                slot = call.results[0]
                for result in plain_calls.results_of(call, state):
                    yield from self._with_guesses(state, {slot: result} if slot else {})
            case If(_, then, otherwise):
                yield from self._block(then, [state], turns)
                yield from self._block(otherwise, [state], turns)
            case While():
                yield from self._loop(statement, state, turns)

    def _loop(self, loop: While, state: State, turns: int) -> States:
        """The states after some numbers of turns: the fewest, the most, and ever fewer between."""
        states, seen, ends, last = [state], set[Any](), list[State](), list[State]()
        for turn in range(turns + 1):
            states = [{slot: x for slot, x in each.items() if slot in loop.live} for each in states]
            states = [x for x in states if _key(x) not in seen]
            seen.update(map(_key, states))
            is_cut = turn == turns or not states
            last = [x for x in states if is_cut or x[loop.condition].contents != (True,)] or last
            if turn <= FEW_TURNS or turn.bit_count() == 1:
                ends += last
            if is_cut:
                break
            going = [x for x in states if turn == 0 or x[loop.condition].contents != (False,)]
            known = len(self.sites.met)
            states = self._block(loop.body, going, FEW_TURNS)
            if turn >= FEW_TURNS:  # It has probably run past the bound of the real loop.
                del self.sites.met[known:]
        # The longest come first, as code is tuned for the first state that it meets.
        return [*last, *reversed(ends)] or [state]

    def _ops(self, ops: Ops, at: int, state: State) -> Iterator[State]:
        if at == len(ops.calls):
            self.sites.passed.add(ops)
            yield state
        elif step := self.sites.advance(ops, at, state):
            for each in self._with_guesses(step.kept, step.results):
                yield from self._ops(ops, at + step.length, each)

    def _with_guesses(self, state: State, results: Mapping[Slot, Any]) -> States:
        """The state with the results, once for each guess of what they leave unknown."""
        states = (
            {slot: self._guessed(slot, x, n) for slot, x in results.items()} for n in _GUESSES
        )
        return [state | each for each in _distinct(states)]

    def _guessed(self, slot: Slot, x: Any, guess: int) -> Any:
        if not isinstance(x, Abstract):
            return x
        x = x._replace(shape=tuple(guess if n is None else n for n in x.shape))
        is_read = slot in self.program.sizing and math.prod(x.shape) <= MOST_NUMBERS
        if is_read and x.contents is None:
            return x._replace(contents=(guess,) * math.prod(x.shape))
        return x


def _key(state: State) -> frozenset[Any]:
    return frozenset(state.items())


def _distinct(states: Iterable[State]) -> States:
    return [*{_key(each): each for each in states}.values()][:_MOST_STATES]
