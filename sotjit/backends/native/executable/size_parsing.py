"""Reads the text of a `Sym`, as a signature or a guard holds it, back into an expression.

Integer comparisons become the two that formulas have: `n >= 4` is read as `3 < n`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import Any

from sotjit.backends.native.executable import planning
from sotjit.graph import sizes
from sotjit.graph.sizes import Number, Sym

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "and",
    ast.USub: "neg",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "ne": lambda a, b: planning.equal(planning.equal(a, b), False),
    "le": planning.at_most,
    "gt": lambda a, b: planning.less(b, a),
    "ge": lambda a, b: planning.at_most(b, a),
}


def parse(text: str, names: Mapping[str, Number]) -> Any:
    """The expression, with each name replaced by its number or `Sym`."""
    return _expression(ast.parse(text, mode="eval").body, names)


def parse_conjunction(text: str, names: Mapping[str, Number]) -> list[Any]:
    """The conditions that the text joins with `and`."""
    tree = ast.parse(text, mode="eval").body
    return [_expression(x, names) for x in (tree.values if type(tree) is ast.BoolOp else [tree])]


def _expression(tree: ast.expr, names: Mapping[str, Number]) -> Any:
    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name] if name in names else sizes.NAMESPACE[name]
        case ast.IfExp(test, body, otherwise):
            return planning.select(*(_expression(x, names) for x in (test, body, otherwise)))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            op, parts = _OPERATORS[type(sign)], [left, right]
        case ast.UnaryOp(sign, operand):
            op, parts = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(op), parts):
            pass
        case _:
            raise ValueError(f"{ast.unparse(tree)} is not a size")
    args = [_expression(x, names) for x in parts]
    is_symbolic = any(isinstance(x, Sym) for x in args)
    if op in _ON_INTEGERS and is_symbolic and all(type(sizes.hint(x)) is int for x in args):
        return _ON_INTEGERS[op](*args)
    return sizes.apply(op, *args)
