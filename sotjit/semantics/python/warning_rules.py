"""Traces `warnings.warn` as a journal entry, so that a warning need not break the graph."""

from __future__ import annotations

import warnings
from typing import Any

from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Constant, Value, is_none

_ONE = Constant(1)
_filters_mutated = vars(warnings)["_filters_mutated"]


def is_error(text: str, category: type[Warning]) -> bool:
    """Whether the current warning filters might turn this warning into an exception."""
    for action, message, wanted, module, line in warnings.filters:
        if issubclass(category, wanted) and (message is None or message.match(text)):
            if action == "error" or not (module or line):
                return action == "error"
    return warnings.defaultaction == "error"  # type: ignore[attr-defined]


def emit(text: str, category: type[Warning], names: dict[str, Any], file: str, line: int) -> None:
    registry = names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, category, file, line, names.get("__name__", "<string>"), registry)


@rule(_filters_mutated)
def filters_mutated(t: Tracer) -> Value:
    t.heap.journal.append(("{}()", (_filters_mutated,)))
    return NONE


@rule(warnings.warn)
def warn(t: Tracer, message: Value, category: Value = NONE, stacklevel: Value = _ONE) -> Any:
    cls = UserWarning if is_none(category) else category.real
    if message.cls is not str or stacklevel.cls is not int or type(cls) is not type:
        return None
    where = t.caller(stacklevel.python())
    changed = t.heap.namespace(t.heap.known(warnings)) in t.heap.mutated or any(
        value.real is warnings.filters for value in t.heap.mutated
    )
    if changed or not where or not issubclass(cls, Warning):
        return None
    raises = is_error(message.real, cls)
    text = message.part() if isinstance(message, Constant) else message.python()
    phrase = "is a warning that raises" if raises else "is a warning that does not raise"
    t.heap.guards.require(Claim(text, phrase, Call(is_error, (text, cls)), raises))
    if raises:
        return None
    t.heap.journal.append(("{}({}, {}, {}, {}, {})", (emit, message, cls, *where)))
    return NONE
