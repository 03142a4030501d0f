"""Rules for `functools.lru_cache`: a call is inlined if it can be, and otherwise looked up.

A lookup reads a hit under a guard, and leaves a miss to CPython. That would break the graph at each
new size. So a call that misses, or has an int that varies, is first inlined:

    @functools.cache                        graph:    reshape(x, [s0 // 2, 2])
    def in_pairs(n):                        guard:    the cache has nothing for s0, or [s0 // 2, 2]
        return [n // 2, 2]                  journal:  in_pairs(s0)

    x.reshape(in_pairs(len(x)))

The call in the journal gives the cache eager's entries and counts. Inlining needs a function with
no ops and no effects, whose result is plain data. The traced containers only stand in for the
cached ones, so the code may read them but not change, keep or identify them. Otherwise the
trace starts again, and that function is looked up from then on.
"""

from __future__ import annotations

import types
from collections.abc import Hashable

import numpy as np

from sotjit.cpython._objects import MISSING
from sotjit.cpython.lru_caches import CachedFunction, cached_result, wrapped_function
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim
from sotjit.guards.dynamic_shapes import Retrace
from sotjit.guards.sources import Attribute, Call, Indirect
from sotjit.semantics.python import attributes
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import Constant, Object, Raised, Value, new_serial
from sotjit.values.containers import Mapping, Sequence
from sotjit.values.inlined_calls import InlinedCalls, operands_and_reals

rule(CachedFunction.__get__)(attributes.function_get)

_INTS = int, np.int64
_MOST_PARTS = 256  # Of an inlined call's result.


def _require_plain_keys(t: Tracer, values: list[Value]) -> None:
    """Break the graph unless these arguments have a built-in hash and equality."""
    for value in values:
        if isinstance(value, Sequence) and value.cls is tuple:
            _require_plain_keys(t, value.forced())
        elif isinstance(value, Object) and value.source:
            t.heap.identity_key(value)
        elif not _is_plain_constant(value):
            raise Break(graph_breaks.CALL, f"a cached function of a new {value.cls.__name__}")


def _is_plain_constant(value: Value) -> bool:
    return isinstance(value, Constant) and type(value.real) is value.cls


def _is_found(result: object) -> bool:
    return result is not MISSING


@rule(CachedFunction.__call__)
def call_cached(t: Tracer, function: Object, /, *args: Value, **kwargs: Value) -> Value:
    assert function.source
    heap, values, keywords = t.heap, [*args, *kwargs.values()], tuple(kwargs)
    if t.inlining_cached:
        raise t.inlining_cached  # The inner call is an effect.
    _require_plain_keys(t, values)
    operands, reals = operands_and_reals(values)
    found = cached_result(function.real, keywords, *reals)
    varying = _varying_ints(values)
    # An inlined call may evict an entry, so no lookup can follow one.
    is_wanted = found is MISSING or varying or function in heap.inlined_calls
    if is_wanted and (retrace := _without_inlining(t, function)):
        result = _inline(t, function, args, kwargs, retrace, varying)
    else:
        call = Call(function.source, operands)
        call.trusted = False  # Even if its first argument is.
        source = Indirect(call, cached_result, (function.source, keywords, *operands))
        heap.guards.require(
            Claim(source, "is cached", Call(_is_found, (source,)), _is_found(found))
        )
        if found is MISSING:
            raise Break(graph_breaks.CACHE_MISS)
        result = heap.wrap(source, found)
    # The real call counts the hit or the miss, and makes the entry the most recent.
    parts = function, Sequence(heap, tuple, args), heap.mapping(kwargs)
    heap.journal.append(("{}(*{}, **{})", parts))
    return result


def _varying_ints(values: list[Value]) -> list[Constant]:
    found: list[Constant] = []
    for value in values:
        if isinstance(value, Sequence) and value.cls is tuple:
            found += _varying_ints(value.forced())
        elif isinstance(value, Constant) and value.cls in _INTS and value.varies():
            found.append(value)
    return found


def _without_inlining(t: Tracer, function: Object) -> Retrace | None:
    """What to raise if inlining this function fails, or None if it is not to be tried."""
    wrapped = wrapped_function(function.real)
    if type(wrapped) is not types.FunctionType:
        return None
    key = "looked up", wrapped.__code__.co_filename, wrapped.__code__.co_firstlineno
    return None if key in t.heap.shapes.profile else Retrace(key)


def _inline(
    t: Tracer,
    function: Object,
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    retrace: Retrace,
    varying: list[Constant],
) -> Value:
    heap, start, first = t.heap, t.instruction_count, new_serial()
    heap.forbid_summaries()
    assert function.source
    source = Indirect(
        Attribute(function.source, "__wrapped__"), wrapped_function, (function.source,)
    )
    before, changes = _effects(t), len(heap.changed)
    t.inlining_cached = retrace
    try:
        traced = t.call(heap.wrap(source, wrapped_function(function.real)), *args, **kwargs)
        result = _StandIns(t, first, retrace).of(traced)
    except (Break, Raised):
        raise retrace from None
    t.inlining_cached = None
    if _effects(t) != before or min(heap.changed[changes:], default=first) < first:
        raise retrace
    calls = heap.inlined_calls.setdefault(function, InlinedCalls(function, retrace))
    number = calls.add(tuple(kwargs), [*args, *kwargs.values()], result)
    # A lookup serves all arguments with one translation, which is better than one for each.
    path = t.instruction_count - start, *(x.real for x in varying if not x.varies())
    if heap.shapes.keeps_changing((retrace.key, number), path):
        raise retrace
    return result


def _effects(t: Tracer) -> Hashable:
    """What a call must leave alone if it is to give the same result after the graph."""
    heap = t.heap
    return len(heap.builder.nodes), len(heap.inputs), len(heap.journal), t.grad_mode_uses


class _StandIns:
    """Copies the result of an inlined call, whose own objects have serials from `first` on."""

    def __init__(self, t: Tracer, first: int, retrace: Retrace) -> None:
        self.heap, self.first, self.retrace, self.parts = t.heap, first, retrace, 0

    def of(self, value: Value) -> Value:
        value, self.parts = value.force(), self.parts + 1
        if self.parts > _MOST_PARTS:
            raise self.retrace
        if _is_plain_constant(value):
            return value
        if isinstance(value, Object) and value.source and value.cls is not tuple:
            return value
        is_own = isinstance(value, Object) and value.serial >= self.first
        copy: Object
        if isinstance(value, Sequence) and (value.cls is tuple or (is_own and value.cls is list)):
            copy = Sequence(self.heap, value.cls, map(self.of, value.items))
        elif isinstance(value, Mapping) and is_own and value.cls is dict and not value.owner:
            copy = Mapping(self.heap)
            copy.entries = {k: (self.of(a), self.of(b)) for k, (a, b) in value.entries.items()}
        else:
            raise self.retrace
        copy.stands_in = self.retrace
        return copy
