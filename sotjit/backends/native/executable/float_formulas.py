"""Rewrites float arithmetic on sizes as formulas, whose words then hold the bits of doubles.

    int(n * 0.5)    ->    to_int(fmul(to_float(n), 0x3FE0000000000000))

The results are Python's, bit for bit, as a size is exact in a double. Where Python would raise, as
for a division by 0, the result is 0. That happens only in a choice that is not taken.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.sizes import Number, Size, Sym


def _word(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _real(word: int) -> float:
    return struct.unpack("d", struct.pack("q", word))[0]


def _on_words(function: Callable[..., Any]) -> Callable[[int, int], int]:
    def apply(a: int, b: int = 0) -> int:
        result = function(_real(a), _real(b))
        return int(result) if isinstance(result, int) else _word(result)

    return apply


ARITHMETIC: dict[str, Callable[..., int]] = {  # In the order of the runner's enum.
    "to_float": lambda a, *_: _word(a),
    "to_int": _on_words(lambda a, _: int(a)),
    "fadd": _on_words(operator.add),
    "fmul": _on_words(operator.mul),
    "fdiv": _on_words(lambda a, b: a / b if b else 0.0),
    "fpow": _on_words(lambda a, b: a**b if a > 0 else 0.0),
    "fsqrt": _on_words(lambda a, _: 0.0 if a < 0 else math.sqrt(a)),
    "flt": _on_words(operator.lt),
    "feq": _on_words(operator.eq),
}


def _call(op: str, *args: Size) -> Sym:
    """An operation of formulas. Nothing evaluates its text, and its hint only says it is a word."""
    return Sym(op, args, f"{op}{args}", 0)


def _negative(a: Size) -> Sym:
    return _call("fmul", a, _word(-1.0))


def _at_most(a: Size, b: Size) -> Sym:
    return _call("max", _call("flt", a, b), _call("feq", a, b))


_RULES: dict[str, Callable[..., Sym]] = {
    "add": lambda a, b: _call("fadd", a, b),
    "sub": lambda a, b: _call("fadd", a, _negative(b)),
    "mul": lambda a, b: _call("fmul", a, b),
    "truediv": lambda a, b: _call("fdiv", a, b),
    "pow": lambda a, b: _call("fpow", a, b),
    "neg": _negative,
    "sqrt": lambda a: _call("fsqrt", a),
    "int": lambda a: _call("to_int", a),
    "min": lambda a, b: _call("select", _call("flt", b, a), b, a),
    "max": lambda a, b: _call("select", _call("flt", a, b), b, a),
    "lt": lambda a, b: _call("flt", a, b),
    "gt": lambda a, b: _call("flt", b, a),
    "le": _at_most,
    "ge": lambda a, b: _at_most(b, a),
    "eq": lambda a, b: _call("feq", a, b),
    "ne": lambda a, b: _call("eq", _call("feq", a, b), 0),
}


def on_words(number: Sym) -> Sym | None:
    """An operation that takes or gives a float as a formula, or None if only Python can do it.

    Only symbols that cannot be negative count as sizes. Any other may be a huge Python number.
    """
    has_float = any(type(sizes.hint(x)) is float for x in (number, *number.args))
    if not has_float or number.op not in _RULES:
        return None
    if not all(type(x.hint) is int and x.low >= 0 for x in sizes.symbols_in(number)):
        return None
    if number.op == "pow" and not _is_positive(number.args[0]):
        return None
    if number.op in ("min", "max") and type(number.hint) is not float:
        return None
    args = [word for x in number.args if (word := _as_float(x)) is not None]
    return _RULES[number.op](*args) if len(args) == len(number.args) else None


def _is_positive(number: Number) -> bool:
    if isinstance(number, Sym) and number.op in ("add", "mul", "truediv", "sqrt"):
        return all(map(_is_positive, number.args))
    return sizes.bounds(number)[0] > 0


def _as_float(number: Number) -> Size | None:
    if not isinstance(number, Sym):
        return _word(number) if isinstance(number, float) or abs(number) <= 2**53 else None
    return on_words(number) if type(number.hint) is float else _call("to_float", number)
