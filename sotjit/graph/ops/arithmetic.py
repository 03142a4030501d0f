"""Ops of two operands that broadcast. Through an operator, either may be a Python number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta, Var
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shape_of, shaped
from sotjit.graph.schema import Params, Splits
from sotjit.graph.sizes import Number

binary = functools.partial(op, binary=True, splits=Splits.POINTWISE)
_Operand: TypeAlias = Meta | Number | bool | complex
_OTHER = "other=y"


def _integer_formula(operation: str) -> Callable[..., Any]:
    """Make the schema's `formula` for a binary operation on integer-valued elements.

    Integers give the same result in every dtype that represents them exactly.
    """

    def apply(*operands: Any) -> Any:
        a, b = (int(n) if type(n) is float and n.is_integer() else n for n in operands)
        require(all(type(sizes.hint(n)) is int for n in (a, b)))
        require(operation not in ("floordiv", "mod", "truediv") or (type(b) is int and b > 0))
        require(operation != "truediv" or a % b == 0)
        return sizes.apply("floordiv" if operation == "truediv" else operation, a, b)

    return lambda x, y: np.frompyfunc(apply, 2, 1)(np.array(x, object), np.array(y, object))


def _by_integers(p: Params) -> dict[str, bool]:
    """Mark a call as fallible if it could divide integers by zero or take a negative power."""
    x, y = p["x"], p["y"]
    last = y if isinstance(y, Var) else x
    is_float = isinstance(last, Var) and last.meta.dtype.startswith(("float", "bfloat"))
    return {} if is_float or (isinstance(y, int | float) and y > 0) else {"fallible": True}


def _as_scale(p: Params) -> dict[str, str]:
    """Schema override for `multiply`: with a number it runs as `scale`, which saves no tensor."""
    return {} if isinstance(p["x"], Var) and isinstance(p["y"], Var) else {"saves": ""}


def _division(p: Params) -> dict[str, Any]:
    return _by_integers(p) | ({} if isinstance(p["y"], Var) else {"saves": ""})


@binary("add", NUMBERS, saves="", formula=_integer_formula("add"))
@binary("subtract", NUMBERS, saves="", formula=_integer_formula("sub"))
@binary("multiply", NUMBERS, keywords=_OTHER, formula=_integer_formula("mul"), overrides=_as_scale)
@binary("remainder", NUMBERS, formula=_integer_formula("mod"), overrides=_by_integers)
@binary("elementwise_pow", NUMBERS, overrides=_by_integers)
@binary("maximum", NUMBERS, keywords=_OTHER, formula=_integer_formula("max"))
@binary("minimum", NUMBERS, keywords=_OTHER, formula=_integer_formula("min"))
@binary("fmax fmin", NUMBERS)
@binary("bitwise_and bitwise_or bitwise_xor", (*INTEGERS, "bool"), gradient="")
def arithmetic(env: ShapeEnv, x: _Operand, y: _Operand) -> Meta:
    if isinstance(x, Meta) and isinstance(y, Meta):
        env.expect_alike(x, y)
        return shaped(x, env.broadcast(x.shape, y.shape))
    tensor, number = (x, y) if isinstance(x, Meta) else (y, x)
    require(env.by_operator and isinstance(tensor, Meta))
    assert isinstance(tensor, Meta)
    kind = type(sizes.hint(number))
    env.expect(kind not in (bool, complex) and tensor.dtype != "bool")
    return tensor if kind is int or tensor.dtype in FLOATS else tensor._replace(dtype="float32")


@binary(
    "divide",
    NUMBERS,
    saves="inputs output",
    formula=_integer_formula("truediv"),
    overrides=_division,
)
def divide(env: ShapeEnv, x: _Operand, y: _Operand) -> Meta:
    result = arithmetic(env, x, y)
    env.expect(result.dtype in FLOATS or env.by_operator)
    return result if result.dtype in FLOATS else result._replace(dtype="float32")


@binary(
    "floor_divide",
    NUMBERS,
    gradient="",
    formula=_integer_formula("floordiv"),
    overrides=_by_integers,
)
def floor_divide(env: ShapeEnv, x: _Operand, y: _Operand) -> Meta:
    """Shape rule of `x // y`. Paddle treats a Python number as a tensor of shape [1]."""
    result = arithmetic(env, x, y)
    return result if result.shape or type(x) is type(y) else shaped(result, (1,))


@binary("atan2", FLOATS)
def atan2(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect_alike(x, y)
    return shaped(x, env.same_shape(x.shape, y.shape))


@binary("equal", DTYPES, gradient="", formula=_integer_formula("eq"))
@binary("not_equal", DTYPES, gradient="", formula=_integer_formula("ne"))
@binary("less_than", DTYPES, gradient="", formula=_integer_formula("lt"))
@binary("less_equal", DTYPES, gradient="", formula=_integer_formula("le"))
@binary("greater_than", DTYPES, gradient="", formula=_integer_formula("gt"), keywords=_OTHER)
@binary("greater_equal", DTYPES, gradient="", formula=_integer_formula("ge"))
@binary("logical_and logical_or logical_xor", DTYPES, gradient="", keywords=_OTHER)
def compare(env: ShapeEnv, x: Meta, y: _Operand) -> Meta:
    return arithmetic(env, x, y)._replace(dtype="bool")


@op("isclose", FLOATS, gradient="", keywords=_OTHER, static=False)
def isclose(
    env: ShapeEnv,
    x: Meta,
    y: Meta,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Meta:
    env.expect(type(rtol) is type(atol) is float)
    return atan2(env, x, y)._replace(dtype="bool")


@op("pow", NUMBERS, splits=Splits.POINTWISE)
def power(env: ShapeEnv, x: Meta, y: Meta | Number) -> Meta:
    env.expect(not isinstance(y, Meta) and x.dtype in FLOATS)
    require(not shape_of(y))
    return x
