"""Folds constants, merges common subexpressions, and drops markers and dead code."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Permutation
from sotjit.prims.build import Expr
from sotjit.prims.dtypes import FLOATS
from sotjit.prims.primitives import Kind


def _rewrite(value: Expr) -> Expr:
    """An equal value that is cheaper, or the same one."""
    prim, args = value.prim, value.args
    if prim.fold and all(arg.prim is prims.CONST for arg in args):
        with np.errstate(all="ignore"):
            number = prim.fold(*(np.dtype(arg.dtype).type(arg.number) for arg in args))
        return p.const(number, value.dtype, value.shape)
    if prim is prims.CAST and args[0].prim is prims.CONST and value.dtype in FLOATS:
        return p.const(args[0].number, value.dtype, value.shape)
    if prim is prims.WHERE and args[0].prim is prims.CONST:
        return args[1] if args[0].number else args[2]
    if prim in (prims.MUL, prims.DIV) and args[1].number == 1:
        return args[0]
    if prim is prims.MUL and args[0].number == 1:
        return args[1]
    if prim.reshapes:
        return p.reshape(args[0], value.shape)
    if prim is prims.PERMUTE:
        return p.permute(args[0], value.attrs_as(Permutation).order)
    if value.kind is Kind.VIEW and args[0].prim is prims.CONST:
        return p.const(args[0].number, value.dtype, value.shape)
    return value


def meanings(results: Iterable[Expr], inputs: Container[Expr] = ()) -> list[Expr]:
    """Like `reachable`, but of a marker's arguments only the first, which it stands for."""
    seen, stack = set(), list(results)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            if value not in inputs:
                stack += value.args[:1] if value.kind is Kind.MARKER else value.args
    return sorted(seen, key=lambda value: value.serial)


def simplify(results: Iterable[Expr], inputs: Container[Expr] = ()) -> dict[Expr, Expr]:
    """The simplest form of each value that the results need. Inputs stay the same objects."""
    simpler: dict[Expr, Expr] = {}
    distinct: dict[tuple[Any, ...], Expr] = {}
    for value in meanings(results, inputs):
        if value.prim is prims.INPUT or value in inputs:
            simpler[value] = value
        elif value.kind is Kind.MARKER:
            simpler[value] = simpler[value.args[0]]
        else:
            new = _rewrite(value.with_args([simpler[arg] for arg in value.args]))
            if new.prim is not prims.INPUT and new not in inputs:
                attr = repr(new.attrs) if new.prim is prims.CONST else new.attrs  # 0.0 is not -0.0.
                key = (new.prim, new.args, attr, new.shape, new.dtype, new.half)
                new = distinct.setdefault(key, new)
            simpler[value] = new
    return simpler
