"""Rules for `functools.lru_cache`. A hit is read under a guard, and a miss is left to CPython.

So a cache's entries never change within a fragment.
"""

from __future__ import annotations

from typing import Any

from sotjit.cpython._objects import MISSING
from sotjit.cpython.lru_caches import CachedFunction, cached_result
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call, Collection, Indirect, SourceOperand
from sotjit.semantics.python import attributes
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import Constant, Object, Value
from sotjit.values.containers import Sequence

rule(CachedFunction.__get__)(attributes.function_get)


def _operand_and_real(t: Tracer, value: Value) -> tuple[SourceOperand, Any]:
    """An argument of a cached function, as an operand of a source and as a real object.

    Its value gets no guard. It breaks the graph unless its hash and equality are built in.
    """
    if isinstance(value, Constant) and type(value.real) is value.cls:
        return value.source or (value.real if value.sym is None else value.part()), value.real
    if isinstance(value, Sequence) and value.cls is tuple:
        operands, reals = _operands_and_reals(t, value.forced())
        return Collection(tuple, operands), reals
    if not (isinstance(value, Object) and value.source):
        raise Break(graph_breaks.CALL, f"a cached function of a new {value.cls.__name__}")
    t.heap.identity_key(value)
    return value.source, value.real


def _operands_and_reals(
    t: Tracer, values: list[Value]
) -> tuple[tuple[SourceOperand, ...], tuple[Any, ...]]:
    pairs = [_operand_and_real(t, value) for value in values]
    return tuple(operand for operand, _ in pairs), tuple(real for _, real in pairs)


def _is_found(result: object) -> bool:
    return result is not MISSING


@rule(CachedFunction.__call__)
def call_cached(t: Tracer, function: Object, /, *args: Value, **kwargs: Value) -> Value:
    assert function.source
    operands, reals = _operands_and_reals(t, [*args, *kwargs.values()])
    call = Call(function.source, operands)
    call.trusted = False  # Even if its first argument is.
    source = Indirect(call, cached_result, (function.source, tuple(kwargs), *operands))
    result = cached_result(function.real, tuple(kwargs), *reals)
    t.heap.guards.require(Claim(source, "is cached", Call(_is_found, (source,)), _is_found(result)))
    if result is MISSING:
        raise Break(graph_breaks.CACHE_MISS)
    # The real call counts the hit, and makes the entry the most recent.
    parts = function, Sequence(t.heap, tuple, args), t.heap.mapping(kwargs)
    t.heap.journal.append(("{}(*{}, **{})", parts))
    return t.heap.wrap(source, result)
