"""Builds the program for given values: which buffers are its inputs, outputs and saved state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sotjit.backends.native import layout
from sotjit.backends.native import prims as p
from sotjit.backends.native.layout import Access, Buffer
from sotjit.backends.native.prims import Value
from sotjit.backends.native.program import Program
from sotjit.backends.native.schedule import Schedule, allocate
from sotjit.graph.sizes import Sym


class Built(NamedTuple):
    program: Program
    saved: dict[Value, Access]
    kernels: list[list[Value]]  # The roots that each kernel computes.


def under_reshapes(value: Value) -> Value:
    return value.args[0] if value.op in ("split", "merge") else value


def _claim(values: Sequence[Value], taken: Collection[Value]) -> dict[Value, Buffer]:
    """A fresh output for each value. It is computed right there if it can be, or else copied."""
    targets: dict[Value, Buffer] = {}
    for value in map(under_reshapes, values):
        fixed = not value.args or value.op in p.VIEWS or value.op in layout.CHANNELS_LAST
        copied = fixed or value in taken or value in targets
        targets[p.copy(value) if copied else value] = allocate("output", value)
    return targets


def _buffers(places: Iterable[Access]) -> list[Buffer]:
    return [place.buffer for place in places if place.buffer]


def build(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    symbols: Sequence[Sym],
    checks: Sequence[Value] = (),
    updates: Sequence[tuple[Value, Value]] = (),
    save: Sequence[Value] = (),
    saved: Mapping[Value, Access] | None = None,
) -> Built:
    """A forward program can `save` values, and write `updates` as (input, new value).

    A backward program takes the result's gradient first, and can read what was `saved`.
    """
    given = {value: layout.dense(allocate("input", value), value.shape) for value in inputs}
    known = {**given, **(saved or {})}
    # The caller may overwrite an input that eager does not keep, so what is saved is a copy.
    holders = {value: p.copy(value) if value in given else value for value in save}
    targets = _claim(outputs, {*holders, *known})
    shapes = list(zip(targets.values(), (value.shape for value in outputs)))
    targets |= {holder: allocate("saved", holder) for holder in holders.values()}
    urgent = inputs if saved is None else inputs[:1]
    schedule = Schedule(targets, checks, known, urgent, {given[x]: new for x, new in updates})
    places = {value: schedule.storage[holder] for value, holder in holders.items()}
    state = _buffers((saved or places).values())
    program = Program(schedule.steps, _buffers(given.values()), shapes, symbols, state, bool(save))
    return Built(program, places, schedule.loops)
