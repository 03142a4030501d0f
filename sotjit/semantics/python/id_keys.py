"""Reads a dict under a key that has an object's `id` in it, with no guard on that number.

Libraries cache by `cache[id(points), start]`. A guard on the id would translate the code again for
each new object, so the fragment builds the key and looks it up itself.
"""

from __future__ import annotations

from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call, Collection, Indirect, Item, SourceOperand
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Mapping, Sequence


def applies(t: Tracer, mapping: Mapping, key: Value) -> bool:
    """Whether the key is an id or a tuple with one, and the real dict is as the trace sees it."""
    if mapping.cls is not dict or mapping.loaded or mapping in t.heap.mutated:
        return False
    parts = _parts(key)
    return any(map(_is_id, parts)) and all(isinstance(part, Constant) for part in parts)


def look_up(t: Tracer, mapping: Mapping, key: Value) -> Value | None:
    assert mapping.source
    t.heap.forbid_summaries()
    t.heap.journal.note_read(mapping)
    parts = _parts(key)
    operands = tuple(part.source if _is_id(part) else part.python() for part in parts)
    reals, is_tuple = tuple(part.real for part in parts), key.cls is tuple
    operand: SourceOperand = Collection(tuple, operands) if is_tuple else operands[0]
    found = mapping.real.get(reals if is_tuple else reals[0], MISSING)
    meaning, is_there = Item(mapping.source, operand), found is not MISSING
    test = Call(dict.__contains__, (mapping.source, operand))
    t.heap.guards.require(Claim(mapping.source, "has an entry for the object", test, is_there))
    mapping.observed.append((is_there, dict.__contains__, mapping, operand))
    if not is_there:
        return None
    source = Indirect(meaning, dict.get, (mapping.source, operand))
    mapping.observed.append((source, dict.get, mapping, operand, MISSING))
    return t.heap.wrap(source, found)


def require_steady(key: Value) -> None:
    """Break at a store whose key has an id that varies, as the store would fix that id."""
    if any(isinstance(part, Constant) and _is_id(part) and part.varies() for part in _parts(key)):
        raise Break(graph_breaks.UNSUPPORTED, "a store under an id that changes between calls")


def _parts(key: Value) -> list[Value]:
    if isinstance(key, Sequence) and key.cls is tuple and not key.source:
        return key.forced()
    return [key]


def _is_id(value: Value) -> bool:
    return type(value.source) is Call and value.source.function is id
