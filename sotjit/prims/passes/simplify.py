"""Folds constants, merges common subexpressions, and drops markers and dead code."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from sotjit.prims import build as p
from sotjit.prims.build import Expr

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _is(x: Expr, number: float) -> bool:
    return x.op == "const" and x.attr == number


def _rewrite(value: Expr) -> Expr:
    """An equal value that is cheaper, or the same one."""
    op, args = value.op, value.args
    if op in _FOLDS and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            number = _FOLDS[op](*(np.dtype(arg.dtype).type(arg.attr) for arg in args))
        return p.const(number, value.dtype, value.shape)
    if op == "cast" and args[0].op == "const" and value.dtype in p.FLOATS:
        return p.const(args[0].attr, value.dtype, value.shape)
    if op == "where" and args[0].op == "const":
        return args[1] if args[0].attr else args[2]
    if op in ("mul", "div") and _is(args[1], 1):
        return args[0]
    if op == "mul" and _is(args[0], 1):
        return args[1]
    if op in ("split", "merge"):
        return p.reshape(args[0], value.shape)
    if op == "permute":
        return p.permute(args[0], value.attr)
    if op in p.VIEWS and args[0].op == "const":
        return p.const(args[0].attr, value.dtype, value.shape)
    return value


def meanings(results: Iterable[Expr], inputs: Container[Expr] = ()) -> list[Expr]:
    """Like `reachable`, but of a marker's arguments only the first, which it stands for."""
    seen, stack = set(), list(results)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            if value not in inputs:
                stack += value.args[:1] if value.op in p.MARKERS else value.args
    return sorted(seen, key=lambda value: value.serial)


def simplify(results: Iterable[Expr], inputs: Container[Expr] = ()) -> dict[Expr, Expr]:
    """The simplest form of each value that the results need. Inputs stay the same objects."""
    simpler: dict[Expr, Expr] = {}
    distinct: dict[tuple[Any, ...], Expr] = {}
    for value in meanings(results, inputs):
        if value.op == "input" or value in inputs:
            simpler[value] = value
        elif value.op in p.MARKERS:
            simpler[value] = simpler[value.args[0]]
        else:
            new = _rewrite(value.with_args([simpler[arg] for arg in value.args]))
            if new.op != "input" and new not in inputs:
                attr = repr(new.attr) if new.op == "const" else new.attr  # 0.0 is not -0.0.
                key = (new.op, new.args, attr, new.shape, new.dtype, new.half)
                new = distinct.setdefault(key, new)
            simpler[value] = new
    return simpler
