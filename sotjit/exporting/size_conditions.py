"""Turns what a trace of Python code assumes of its sizes into conditions that formulas can test.

The JIT's guards may call Python on a size in each call, as for `math.sqrt(n)` or `table[n]`. An
export cannot. So such a source becomes an expression where that is possible, and otherwise the
sizes that it reads are *pinned* to their values in the trace:

    math.sqrt(n)        the expression sqrt(s0)
    len(str(n))         the constant 2, under the condition s0 == 64
    self.factor         a constant, as it reads no size
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sotjit.config import Options
from sotjit.directives.graph_breaks import Origin
from sotjit.exporting.sources import pins_a_size
from sotjit.graph import sizes
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import Equals, Exactly, Guard, Guards, HasType, Is, LongerThan, Truth
from sotjit.guards.dynamic_shapes import ShapeProfile, Shapes
from sotjit.guards.sources import Attribute, Call, Source
from sotjit.saved.tracing import conditions_of


def _ceiling(x: Any) -> Any:
    whole = sizes.apply("int", x)
    return whole + sizes.apply("lt", whole, x)


def _floor(x: Any) -> Any:
    whole = sizes.apply("int", x)
    return whole + sizes.apply("lt", x, whole) * -1


_FORMULAS: dict[Any, Callable[..., Any]] = {
    **{each: functools.partial(sizes.apply, op) for op, (each, _) in sizes.OPERATIONS.items()},
    pow: lambda x, y: sizes.apply("pow", x, y),
    math.pow: lambda x, y: sizes.apply("pow", x, y * 1.0),
    float: lambda x: x * 1.0,
    operator.rshift: lambda x, bits: x // 2**bits,
    operator.lshift: lambda x, bits: x * 2**bits,
    **dict.fromkeys((math.isfinite, np.isfinite), lambda x: type(sizes.hint(x)) is int or None),
    math.ceil: _ceiling,
    math.floor: _floor,
}
_BY_ID = {id(function): formula for function, formula in _FORMULAS.items()}


class ExportShapes(Shapes):
    """Its only symbols are the open sizes of the inputs, which all come before `close`."""

    origin: Callable[[], Origin]

    def __init__(self, profile: ShapeProfile, options: Options) -> None:
        super().__init__(profile, "", options)
        self.may_go_dynamic = self.defines_sizes = self._is_closed = False
        self.pinned_at: Origin | None = None  # The first line that holds for only one size.
        self._tested: dict[Sym, Any] = {}
        self._reads: dict[Source, frozenset[Sym]] = {}
        self.guards = _WatchedGuards(self.guards, self._on_guard)

    def close(self) -> None:
        self._is_closed = True

    @property
    def conditions(self) -> str:
        return conditions_of(self._tested)

    def new_symbol(self, source: Source, value: float, low: float = -math.inf) -> Sym:
        symbol = super().new_symbol(source, value, low)
        if self._is_closed:
            if (expression := self._expression(source)) is None:
                self._pin(source)
            self.equalities[symbol] = value if expression is None else expression
        return symbol

    def decide(self, condition: Sym | bool) -> bool:
        outcome = super().decide(condition)
        if not self.pinned_at and pins_a_size(self):
            self.pinned_at = self.origin()
        return outcome

    def _on_guard(self, guard: Guard) -> None:
        if not self._sizes_read_by(guard):
            return
        subject = self._expression(guard.subject)
        match guard:
            case Truth(Sym() as condition, outcome):
                self._tested[condition] = outcome
            case Truth() | Equals() | Exactly() | Is(_, bool()) if subject is True:
                pass
            case Truth() if subject is not None:
                self.holds("ne", subject, 0)
            case HasType() if subject is not None or self._range(guard.subject):
                pass
            case LongerThan(_, count) if bounds := self._range(guard.subject):
                step = bounds["step"]
                self.holds(
                    "lt" if step > 0 else "gt", bounds["start"] + count * step, bounds["stop"]
                )
            case Equals(_, int(value)) | Exactly(_, int(value)) | Is(_, bool(value), True) if (
                subject is not None
            ):
                self.holds("eq", subject, value)
            case _:
                self._pin(guard)

    def _pin(self, reader: Guard | Source) -> None:
        for symbol in sorted(self._sizes_read_by(reader), key=repr):
            self.specialise(symbol)

    def _expression(self, operand: Any) -> Any:
        """An operand of a source as a number or a `Sym`, or None if it is neither."""
        if type(operand) in (bool, int, float, Sym):
            return self.simplify(operand)
        if type(operand) is Attribute and (bounds := self._range(operand.base)):
            return bounds.get(operand.name)
        if type(operand) is not Call or id(operand.function) not in _BY_ID:
            return None
        args = [*map(self._expression, operand.args)]
        if any(x is None for x in args):
            return None
        try:
            is_defined = self._is_defined(operand.function, *args)
            return _BY_ID[id(operand.function)](*args) if is_defined else None
        except (TypeError, IndexError):  # It has another number of arguments.
            return None

    def _is_defined(self, function: Any, *args: Any) -> bool:
        """Assume that the arguments are in the function's domain. Outside it, formulas give 0."""
        if function in (operator.truediv, operator.floordiv, operator.mod):
            return self.holds("ne", args[1], 0)
        if function is math.sqrt:
            return self.holds("ge", args[0], 0)
        if function in (operator.pow, pow, math.pow):
            is_polynomial = type(args[1]) is int and args[1] >= 0
            return is_polynomial or self.holds("gt", args[0], 0)
        return True

    def _range(self, operand: Any) -> dict[str, Any] | None:
        """The attributes of a source that is a `range` of expressions, with a constant step."""
        if type(operand) is not Call or operand.function is not range:
            return None
        args = [*map(self._expression, operand.args)]
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        is_known = start is not None and stop is not None and type(step) is int
        return {"start": start, "stop": stop, "step": step} if is_known else None

    def _sizes_read_by(self, part: Any) -> frozenset[Sym]:
        kind = type(part)  # `isinstance` could run the user's code.
        if kind is Sym:
            return frozenset(sizes.symbols_in(self.simplify(part)))
        if kind is tuple:
            return frozenset().union(*map(self._sizes_read_by, part))
        if not issubclass(kind, Source | Guard):
            return frozenset()
        if (found := self._reads.get(part)) is None:
            fields = (getattr(part, field.name) for field in dataclasses.fields(part))
            found = self._reads[part] = self._sizes_read_by(tuple(fields))
        return found


class _WatchedGuards(Guards):
    def __init__(self, plain: Guards, watcher: Callable[[Guard], None]) -> None:
        vars(self).update(vars(plain))
        self._watcher = watcher

    def require(self, guard: Guard) -> None:
        super().require(guard)
        self._watcher(guard)
