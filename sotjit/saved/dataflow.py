"""Backward dataflow analyses of a saved program: liveness, and which values may decide a size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from sotjit.graph.dtypes import INTEGERS
from sotjit.graph.ir import leaves
from sotjit.graph.ops import no_schema, registry
from sotjit.saved.program import (
    Block,
    If,
    Move,
    OpCall,
    Ops,
    Plain,
    Program,
    Slot,
    While,
    statements,
)


def prune(program: Program) -> set[Slot]:
    """Remove dead code, and note each slot's last use. Returns the slots that are live at entry."""
    return _live_before(program.body, {slot for _, slot in program.outputs}, prunes=True)


def needed_at_start(program: Program) -> set[Slot]:
    return _live_before(program.body, {slot for _, slot in program.outputs}, prunes=False)


def _live_before(block: Block, live: Set[Slot], prunes: bool) -> set[Slot]:
    live = set(live)
    for statement in reversed(block):
        match statement:
            case Ops(calls):
                kept = [call for call in reversed(calls) if _is_needed(call, live, prunes)]
                calls[:] = kept[::-1] if prunes else calls
            case Plain(call):
                live = live.difference(call.results).union(call.reads)
            case Move(targets, sources):
                pairs = [pair for pair in zip(targets, sources) if pair[0] in live]
                dead = [source for _, source in pairs if source not in live]
                live = live.difference(targets).union(source for _, source in pairs)
                if prunes:
                    statement.dead = dead
                    statement.targets, statement.sources = ([p[k] for p in pairs] for k in (0, 1))
            case If(condition, then, otherwise):
                live = {condition}.union(
                    *(_live_before(b, live, prunes) for b in (then, otherwise))
                )
            case While(condition, body):
                live.add(condition)
                after = frozenset(live)
                while not (more := _live_before(body, live, prunes=False)) <= live:
                    live |= more
                if prunes:
                    statement.live, statement.live_after = frozenset(live), after
                    _live_before(body, live, prunes)
    return live


def _is_needed(call: OpCall, live: set[Slot], prunes: bool) -> bool:
    """Whether any of a call's results is live. If so, `live` is updated to before the call."""
    if live.isdisjoint(call.results):
        return False
    if prunes:
        call.results = tuple(slot if slot in live else None for slot in call.results)
        call.dead = tuple(slot for slot in dict.fromkeys(call.reads) if slot not in live)
    live.difference_update(call.results)
    live.update(call.reads)
    return True


def find_sizing(program: Program) -> set[Slot]:
    """The integer slots that ops take as sizes, axes or bounds, and their sources.

    A `Decomposition` goes by the schema of the op that its function is named after.
    """
    sources: dict[Slot | None, list[Slot]] = {}
    pending: list[Slot] = []
    for statement in statements(program.body):
        if isinstance(statement, Move):
            for target, source in zip(statement.targets, statement.sources):
                sources.setdefault(target, []).append(source)
        for call in statement.calls if isinstance(statement, Ops) else ():
            pending += _taken_as_numbers(call)
            schema = registry.schema_of(call.name)
            if schema.formula and not schema.reads_shape_only:
                sources.setdefault(call.results[0], []).extend(call.reads)
    seen = set()
    while pending:
        if (slot := pending.pop()) not in seen:
            seen.add(slot)
            pending += sources.get(slot, ())
    specs: Sequence = program.specs
    return {slot for slot in seen if (spec := specs[slot.number]) and spec.dtype in INTEGERS}


def _taken_as_numbers(call: OpCall) -> Iterator[Slot]:
    for position, argument in enumerate(call.args):
        parameter = registry.parameter_at(call.name, position)
        if parameter:
            is_number = parameter.needs_data or not parameter.takes_tensors
        else:
            is_number = not no_schema.takes_tensors(call.name, position)
        if is_number:
            yield from (leaf for leaf in leaves(argument) if isinstance(leaf, Slot))
