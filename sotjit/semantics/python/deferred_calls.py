"""Puts off arithmetic and formatting on deferred values until the graph has run.

Nothing can be rolled back by then, so only a call that cannot raise is put off. Whether a call of
one of the functions below can raise is found by making it on the extreme values of each class:
`"%.3f" % x` takes them all, and `"%d" % x` fails for NaN.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Listed
from typing import Any

from sotjit.guards.checks import Claim, Truth
from sotjit.guards.sources import Call
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Sequence
from sotjit.values.deferred import Deferred, DeferredCall, deferred_in, first_break

_OPERATORS = "add sub mul truediv mod neg pos abs eq ne lt le gt ge"
_FUNCTIONS = {
    *(id(getattr(operator, name)) for name in _OPERATORS.split()),
    *map(id, (float, int, round, min, max, sum, str, repr, format, str.format, str.join)),
}
_LARGEST = 2**64
_LARGEST_RESULT = 2**512  # A product of ints must stay small enough to become a float or a str.
_EXTREMES: dict[type, tuple[Any, ...]] = {
    float: (math.nan, math.inf, -math.inf, 0.0, sys.float_info.max),
    int: (-_LARGEST, _LARGEST, -1, 0, 1),
    bool: (True, True, False, False, True),
    str: ("", "{%", "", "{%", ""),
}
_TRIALS = range(len(_EXTREMES[float]))


def defer(
    t: Tracer, function: Callable[..., Any], args: Listed[Value], kwargs: Mapping[str, Value]
) -> Deferred:
    """The result of a pure function on deferred arguments. It breaks the graph if it may raise."""
    needed = first_break(deferred_in([*args, *kwargs.values()]))
    repeats = function is operator.mul and any(x.cls not in (bool, int, float) for x in args)
    if id(function) not in _FUNCTIONS or repeats:
        raise needed
    t.heap.forbid_summaries()
    # The constants whose values matter to whether the call raises. The others get no guard.
    decisive = args[1:] if function in (round, format, operator.truediv) else ()
    if function is str.format or (function is operator.mod and args[0].cls is str):
        decisive = args[:1]
    elif function is operator.mod:
        decisive = args[1:]
    free: dict[Constant, None] = {}

    def sample(value: Value, trial: int) -> Any:
        if isinstance(value, Sequence) and value.cls is tuple:
            return tuple(sample(item, trial) for item in value.forced())
        if isinstance(value, Deferred):
            return _EXTREMES[value.cls][trial]
        if not isinstance(value, Constant) or value.cls not in (*_EXTREMES, type(None)):
            raise needed
        if not value.pending or value in decisive or value.cls not in _EXTREMES:
            return value.real
        free[value] = None
        return _EXTREMES[value.cls][trial]

    def outcome(trial: int) -> type:
        keywords = {name: sample(value, trial) for name, value in kwargs.items()}
        return type(function(*(sample(value, trial) for value in args), **keywords))

    try:
        cls, *others = set(map(outcome, _TRIALS))
    except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
        raise needed from None
    may_differ = function in (min, max) and len({x.cls for x in args}) > 1
    if others or may_differ or cls not in _EXTREMES or (function is round and kwargs):
        raise needed
    bounds = map(_largest, (*args, *kwargs.values()) if cls is int else ())
    if (largest := (math.prod if function is operator.mul else sum)(bounds)) > _LARGEST_RESULT:
        raise needed
    for value in decisive:
        if isinstance(value, Constant) and function is operator.truediv:
            _require_divisor(t, value)
            free[value] = None
        elif isinstance(value, Constant):
            value.python()
    for value in (x for x in free if x.cls is int and x.source):
        if not _is_machine_int(value.real):
            raise needed
        t.heap.guards.require(
            Claim(value.source, "fits in 64 bits", Call(_is_machine_int, (value.source,)))
        )
    return DeferredCall(cls, function, args, kwargs, largest)


def _largest(value: Value) -> int:
    """A bound on the magnitude of an int, or of the sum of a tuple."""
    if isinstance(value, Sequence):
        return sum(map(_largest, value.forced()))
    if isinstance(value, DeferredCall) and value.cls is int:
        return value.largest
    if isinstance(value, Constant) and value.cls is int and not value.pending:
        return abs(value.real)
    return _LARGEST


def _require_divisor(t: Tracer, value: Constant) -> None:
    if value.pending and value.sym is not None:
        t.heap.shapes.holds("ne", value.sym, 0)
    elif value.pending:
        t.heap.guards.require(Truth(value.source, True))


def _is_machine_int(number: int) -> bool:
    return abs(number) <= _LARGEST
