"""Reverse-mode differentiation of primitives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from sotjit.graph import sizes
from sotjit.prims import build as p
from sotjit.prims.build import Box, Expr


class _Part(NamedTuple):
    """The gradient of a slice, which is zero elsewhere."""

    value: Expr
    box: Box


# From the result's gradient, the result and the arguments, to the gradient of each argument.
Rule = Callable[..., Sequence[Expr | _Part | None]]


def _zero(g: Expr, *_: Expr) -> list[Expr]:
    return [p.const(0, g.dtype, g.shape)]


def _no_second_gradient(*_: Expr) -> NoReturn:
    raise NotImplementedError("as in Paddle, softmax and max pooling have no second gradient")


def _extremum(g: Expr, wins: Expr, loses: Expr, ties: Expr) -> list[Expr]:
    shared = p.masked(g, ties) * 0.5
    return [p.masked(g, wins) + shared, p.masked(g, loses) + shared]


def _power(g: Expr, out: Expr, x: Expr, y: Expr) -> list[Expr]:
    by_base = p.where(y.equals(0), 0, g * y * p.pointwise("pow", x, y - 1))
    return [by_base, p.where(x.equals(0) & (y >= 0), 0, g * p.log(x) * out)]


def _reduced_extremum(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    hits = p.cast(x.equals(out), g.dtype)
    return [hits * g / p.reduce("sum", hits, out.attr)]


def _expand(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    return [p.reduce("sum", g, [axis for axis, n in enumerate(x.shape) if n == 1])]


def _assemble(g: Expr, out: Expr, *parts: Expr) -> list[Expr]:
    (boxes, mode), gradients = out.attr, []
    for part, box in reversed(list(zip(parts, boxes))):
        gradients.append(p.take(g, box, part.shape))
        if mode == "over":
            g = p.overwrite(g, p.const(0, g.dtype, part.shape), box)
    return gradients[::-1]


def _gather(g: Expr, out: Expr, x: Expr, index: Expr) -> list[Expr | None]:
    return [Expr("scatter", (g, index), x.shape, x.dtype, out.attr), None]


def _matmul(g: Expr, out: Expr, a: Expr, b: Expr) -> list[Expr]:
    def product(like: Expr, left: Expr, right: Expr) -> Expr:
        """Laid out like the operand, so that the gradient of a transposed weight is contiguous."""
        if like.op == "permute" and like.attr[-2] == like.rank - 1 and left.rank == right.rank:
            return p.transposed(product(like.args[0], p.transposed(right), p.transposed(left)))
        return p.matmul(left, right)

    by_a = product(a, g, p.transposed(b))
    if b.rank == 2:
        a, g = (p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    return [by_a, product(b, p.transposed(a), g)]


def _attention(g: Expr, out: Expr, q: Expr, k: Expr, v: Expr, *mask: Expr) -> list[Expr]:
    by_q = Expr("attention_grad", (q, k, v, g, *mask), q.shape, q.dtype, out.attr)
    return [by_q, *(Expr("extra", (by_q,), x.shape, x.dtype, i) for i, x in enumerate((k, v)))]


def _conv(g: Expr, out: Expr, x: Expr, w: Expr) -> list[Expr]:
    forward = out.op == "conv"
    by_x = Expr("conv_input_grad" if forward else "conv", (g, w), x.shape, x.dtype, out.attr)
    return [
        by_x,
        Expr("conv_weight_grad", (x, g) if forward else (g, x), w.shape, w.dtype, out.attr),
    ]


def _conv_weight_grad(h: Expr, out: Expr, x: Expr, g: Expr) -> list[Expr]:
    by_x = Expr("conv_input_grad", (g, h), x.shape, x.dtype, out.attr)
    return [by_x, Expr("conv", (x, h), g.shape, g.dtype, out.attr)]


def _pool(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    read = p.detach(x if out.attr[0] == "max" else g)
    return [Expr("pool_grad", (read, g), x.shape, x.dtype, out.attr)]


def _pool_grad(h: Expr, out: Expr, x: Expr, g: Expr) -> list[Expr | None]:
    if out.attr[0] == "max":
        _no_second_gradient()
    return [None, Expr("pool", (h,), g.shape, g.dtype, out.attr)]


RULES: dict[str, Rule] = {
    "add": lambda g, out, x, y: [g, g],
    "sub": lambda g, out, x, y: [g, -g],
    "mul": lambda g, out, x, y: [g * y, g * x],
    "div": lambda g, out, x, y: [g / y, -g * out / y],
    "pow": _power,
    "neg": lambda g, out, x: [-g],
    "abs": lambda g, out, x: [p.where(x.equals(0), 0, g * (x / p.absolute(x)))],
    "maximum": lambda g, out, x, y: _extremum(g, x > y, x < y, x.equals(y)),
    "minimum": lambda g, out, x, y: _extremum(g, x < y, x > y, x.equals(y)),
    "sqrt": lambda g, out, x: [0.5 * g / out],
    "exp": lambda g, out, x: [g * out],
    "expm1": lambda g, out, x: [g * out + g],
    "log": lambda g, out, x: [g / x],
    "log1p": lambda g, out, x: [g / (x + 1)],
    "tanh": lambda g, out, x: [g * (1 - out * out)],
    "sigmoid": lambda g, out, x: [g * out * (1 - out)],
    "erf": lambda g, out, x: [g * (2 / math.sqrt(math.pi)) * p.exp(-(x * x))],
    "sin": lambda g, out, x: [g * p.pointwise("cos", x)],
    "cos": lambda g, out, x: [-g * p.pointwise("sin", x)],
    **dict.fromkeys(("floor", "ceil", "trunc"), _zero),
    "where": lambda g, out, test, x, y: [None, p.where(test, g, 0), p.where(test, 0, g)],
    "cast": lambda g, out, x: [p.cast(g, x.dtype)],
    "checked": lambda g, out, x, check: [g],
    "custom": lambda g, out, *args: [None, *out.attr[0](g)],
    "sum": lambda g, out, x: [p.broadcast(g, x.shape)],
    "prod": lambda g, out, x: [g * out / x],
    **dict.fromkeys(("max", "min"), _reduced_extremum),
    "expand": _expand,
    "permute": lambda g, out, x: [p.permute(g, [out.attr.index(axis) for axis in range(x.rank)])],
    **dict.fromkeys(("split", "merge"), lambda g, out, x: [p.reshape(g, x.shape)]),
    "slice": lambda g, out, x: [_Part(g, out.attr)],
    "assemble": _assemble,
    "gather": _gather,
    "scatter": lambda g, out, x, index: [p.gather(g, index, out.attr), None],
    "matmul": _matmul,
    "attention": _attention,
    **dict.fromkeys(("attention_grad", "extra"), _no_second_gradient),
    **dict.fromkeys(("conv", "conv_input_grad"), _conv),
    "conv_weight_grad": _conv_weight_grad,
    "pool": _pool,
    "pool_grad": _pool_grad,
}


def tape_of(result: Expr) -> list[Expr]:
    """The values that the result's gradient passes, latest first, as far as inputs and cuts."""
    tape, stack = {result}, [result]
    while stack:
        value = stack.pop()
        if value.op != "cut":
            fresh = [x for x in value.args[value.op == "custom" :] if x.tracked and x not in tape]
            tape.update(fresh)
            stack += fresh
    return sorted(tape, key=lambda value: -value.serial)


def differentiate(result: Expr, seed: Expr) -> dict[Expr, Expr]:
    """The gradients of the inputs and cuts that `result` depends on, given its own."""
    pending: defaultdict[Expr, list[Expr | _Part]] = defaultdict(list, {result: [seed]})
    found = {}
    for value in tape_of(result):
        g = _total(value, pending.pop(value))
        if value.op in ("input", "cut"):
            found[value] = g
            continue
        for arg, gradient in zip(value.args, RULES[value.op](g, value, *value.args)):
            if arg.tracked and gradient is not None:
                pending[arg].append(gradient)
    return found


def _total(of: Expr, terms: Sequence[Expr | _Part]) -> Expr:
    wholes = _joined_products([term for term in terms if isinstance(term, Expr)])
    parts = [term for term in terms if isinstance(term, _Part)]
    if parts and _tile(of, parts):
        wholes.append(p.assemble(of.shape, parts, "disjoint"))
    elif parts:
        base = sum(wholes[1:], wholes[0]) if wholes else p.const(0, of.dtype, of.shape)
        return p.assemble(of.shape, [(base, Box.along(of.rank)), *parts], "add")
    return sum(wholes[1:], wholes[0])


def _tile(of: Expr, parts: Sequence[_Part]) -> bool:
    """Whether the parts lie end to end along one axis, and cover the value."""
    cut = [axis for axis, n in enumerate(parts[0].value.shape) if n != of.shape[axis]]
    if len(cut) != 1:
        return False
    axis, end = cut[0], 0
    for value, box in sorted(parts, key=lambda part: sizes.hint(part.box.starts[axis])):
        in_line = p.resized(value.shape, axis) == p.resized(of.shape, axis)
        if not in_line or box != Box.along(of.rank, axis, end):
            return False
        end += value.shape[axis]
    return bool(end == of.shape[axis])


def _joined_products(terms: list[Expr]) -> list[Expr]:
    """A weight that a recurrence uses at each step gets one long product, not many thin ones."""
    products = [term for term in terms if term.op == "matmul" and term.rank == 2]
    thin = [term for term in products if sum(arg.count for arg in term.args) <= 2 * term.count]
    if len(thin) < 2:
        return terms
    left = p.transposed(p.concat([p.transposed(term.args[0]) for term in thin], 0))
    right = p.concat([term.args[1] for term in thin], 0)
    return [thin[0].with_args((left, right)), *(term for term in terms if term not in thin)]
