"""Matrix products."""

from __future__ import annotations

import functools
import re
import string

from sotjit.graph.dtypes import FLOATS, UNDEFINED
from sotjit.graph.ir import Meta, Node
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shape_of, shaped
from sotjit.graph.schema import Splits
from sotjit.graph.sizes import Size

product = functools.partial(op, splits=Splits.PRODUCT)


def transposes(node: Node) -> tuple[bool, bool]:
    """Whether a matrix product's node transposes its first operand, and its second."""
    params = node.params or {}
    return bool(params.get("transpose_x")), bool(params.get("transpose_y"))


@product("matmul", FLOATS, keywords="other=y")
def matmul(
    env: ShapeEnv, x: Meta, y: Meta, transpose_x: bool = False, transpose_y: bool = False
) -> Meta:
    left, right = x.shape, y.shape
    require(left and right)
    env.expect_alike(x, y)
    rows, inner = left[-2:][:: -1 if transpose_x else 1] if len(left) > 1 else (None, left[0])
    depth, columns = right[-2:][:: -1 if transpose_y else 1] if len(right) > 1 else (right[0], None)
    env.same(inner, depth)
    batch = env.broadcast(left[:-2], right[:-2])
    return shaped(x, (*batch, *(size for size in (rows, columns) if size is not None)))


@product("bmm", FLOATS, keywords="mat2=y")
def bmm(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    require(len(x.shape) == len(y.shape) == 3)
    env.same(x.shape[0], y.shape[0])
    return matmul(env, x, y)


@product("linear", FLOATS, saves="x weight")
def linear(env: ShapeEnv, x: Meta, weight: Meta, bias: Meta | None) -> Meta:
    env.expect_alike(x, bias)
    return shaped(x, env.broadcast(matmul(env, x, weight).shape, shape_of(bias)))


@product("linear_v2", FLOATS, static=False)
def linear_v2(env: ShapeEnv, x: Meta, weight: Meta, bias: Meta, transpose_y: bool) -> Meta:
    """Shape rule of the op that `F.linear` calls in Paddle's CUDA builds."""
    result = matmul(env, x, weight, False, transpose_y)
    require(len(weight.shape) == 2 and len(x.shape) >= 2)
    env.same_shape(bias.shape, result.shape[-1:])
    env.expect_alike(x, bias)
    return result


def subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Parse an `einsum` equation into one label per axis, for each operand and for the result.

    The axes of an ellipsis are labelled with digits.
    """
    operands, arrow, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    require(arrow and len(terms) == len(ranks) and ("..." in operands) == ("..." in result))
    require(all(re.fullmatch(r"[a-z]*(\.\.\.)?[a-z]*", each) for each in (*terms, result)))
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    digits = string.digits[: max(unnamed)]
    terms = [term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, unnamed)]
    require(list(map(len, terms)) == ranks)
    return terms, result.replace("...", digits)


@op("einsum", FLOATS, saves="", static=False)
def einsum(env: ShapeEnv, xs: list[Meta], equation: str) -> tuple[Meta, list[Meta], list[Meta]]:
    """Shape rule of `einsum`. The two lists after the result are caches for its gradient."""
    require(1 <= len(xs) <= 2)
    terms, result = subscripts(equation, [len(x.shape) for x in xs])
    require(len(set(result)) == len(result) and set(result) <= set("".join(terms)))
    env.expect_alike(*xs)
    env.expect("." not in equation)
    found: dict[str, Size] = {}
    for letters, x in zip(terms, xs):
        env.expect(len(set(letters)) == len(letters))
        for letter, size in zip(letters, x.shape):
            env.expect((size == 1) == (found.get(letter, size) == 1))
            (found[letter],) = env.broadcast((found.get(letter, 1),), (size,))
    private = [shaped(x, (), UNDEFINED) for x in xs]
    return shaped(xs[0], (found[letter] for letter in result)), private, private
