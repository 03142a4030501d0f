"""Reverse-mode automatic differentiation of primitives.

`RULES` has each primitive's vector-Jacobian product. Differentiation walks the tape from the
results back to the inputs, applies each value's rule to its gradient, and sums the terms that reach
each argument. With `g` as the gradient of `y`:

    forward                 backward
    a = x * w               d_a = g * y
    y = exp(a)              d_x = d_a * w
                            d_w = d_a * x

Gradients are ordinary primitives, so they can be optimised and differentiated again. They refer to
forward values directly, as to `y` above. The backend decides later which of those become residuals
and which are rematerialized.

Only `tracked` values get a gradient. A lowering can replace the derived gradient with
`build.custom`. Rules read the same tensors as Paddle's own gradient kernels, because an optimizer
may overwrite a weight between the forward pass and the backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import NoReturn

from sotjit.prims import build as p
from sotjit.prims import fourier, rewriting
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import (
    Attention,
    Axes,
    Axis,
    Box,
    Composite,
    IndexUpdate,
    Parts,
    Permutation,
    Pool,
    ResultNumber,
    Scan,
)
from sotjit.prims.build import Expr
from sotjit.prims.gradient_accumulation import Accumulator, SliceGradient
from sotjit.prims.primitives import Kind, Primitive
from sotjit.prims.traversal import Edges, reachable

# Takes the result's gradient, the result and the arguments. Returns each argument's gradient.
Rule = Callable[..., Sequence[Expr | SliceGradient | None]]


def _zero(g: Expr, *_: Expr) -> list[Expr]:
    return [p.const(0, g.dtype, g.shape)]


def no_second_gradient(*_: Expr) -> NoReturn:
    raise NotImplementedError("as in Paddle, an op here has no second gradient")


def _extremum(g: Expr, wins: Expr, loses: Expr, ties: Expr) -> list[Expr]:
    shared = p.masked(g, ties) * 0.5
    return [p.masked(g, wins) + shared, p.masked(g, loses) + shared]


def _absolute(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    """Gradient of `abs`. Like eager's, it reads only x, which an optimizer may have changed."""
    return [p.where(x.equals(0), 0, g * p.detach(x / p.where(x < 0, -x, x)))]


def _quotient(g: Expr, out: Expr, x: Expr, y: Expr) -> list[Expr]:
    """As in eager, the next order treats y's gradient as the product of x's and the quotient."""
    of_x = g / y
    return [of_x, p.standing_for(-g * out / y, -of_x * out)]


def _power(g: Expr, out: Expr, x: Expr, y: Expr) -> list[Expr]:
    """Gradient of `pow`. Like eager's, it reads the operands and not the result.

    The two differ if an optimizer has changed an operand since the forward pass.
    """
    by_base = p.where(y.equals(0), 0, g * y * p.pointwise(prims.POW, x, y - 1))
    again = p.pointwise(prims.POW, x, y + 0)  # The zero keeps it from being merged with `out`.
    return [by_base, p.where(x.equals(0) & (y >= 0), 0, g * p.log(x) * again)]


def _log(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    """Gradient of `log`. Like eager's, its own gradient reads x and not the first gradient."""
    return [p.custom(g / x, [g, x], lambda h: [h / x, -(h / x) * g / x])]


def _reduced_extremum(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    hits = p.cast(x.equals(out), g.dtype)
    return [hits * g / p.reduce(prims.SUM, hits, out.attrs_as(Axes).axes)]


def _custom(g: Expr, out: Expr, *_: Expr) -> list[Expr | None]:
    """Gradient of a composite, by its own rule.

    If the rule reads the composite's result, higher-order gradients use the same rule again.
    """
    reads = (out if x is out.args[0] and x.tracked else x for x in p.gradient_reads(out))
    return [None, *rewriting.apply(out.attrs_as(Composite).gradient, [g, *reads])]


def _expand(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    return [p.reduce(prims.SUM, g, [axis for axis, n in enumerate(x.shape) if n == 1])]


def _assemble(g: Expr, out: Expr, *parts: Expr) -> list[Expr]:
    (boxes, overlap), gradients = out.attrs_as(Parts), []
    for part, box in reversed(list(zip(parts, boxes))):
        gradients.append(p.take(g, box, part.shape))
        if overlap == "over":
            g = p.overwrite(g, p.const(0, g.dtype, part.shape), box)
    return gradients[::-1]


def _gather(g: Expr, out: Expr, x: Expr, index: Expr) -> list[Expr | None]:
    return [Expr(prims.SCATTER, (g, index), x.shape, x.dtype, out.attrs), None]


def _index_update(g: Expr, out: Expr, x: Expr, elements: Expr, index: Expr) -> list[Expr | None]:
    """Gradient of adding or overwriting by index.

    As in eager, an element that a later one overwrites still gets the gradient of its place.
    """
    axis, combine = out.attrs_as(IndexUpdate)
    picked, zeros = p.gather(g, index, axis), p.const(0, g.dtype, g.shape)
    if combine:
        assert combine == "add", "other lowerings give their own gradient"
        return [g, picked, None]
    picked = p.custom(picked, [g], lambda h: [p.index_update(zeros, h, index, axis)])
    return [p.index_update(g, 0, index, axis), picked, None]


def _matmul(g: Expr, out: Expr, a: Expr, b: Expr) -> list[Expr]:
    def product(like: Expr, left: Expr, right: Expr) -> Expr:
        """One operand's gradient, in that operand's layout so that a weight's is contiguous."""
        flipped = (
            like.prim is prims.PERMUTE and like.attrs_as(Permutation).inverse[-1] == like.rank - 2
        )
        if flipped and left.rank == right.rank:
            return p.transposed(product(like.args[0], p.transposed(right), p.transposed(left)))
        return p.matmul(left, right)

    by_a = product(a, g, p.transposed(b))
    if b.rank == 2:
        a, g = (p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    return [by_a, product(b, p.transposed(a), g)]


def _attention(g: Expr, out: Expr, q: Expr, k: Expr, v: Expr, *mask: Expr) -> list[Expr]:
    """Gradient of `attention`, from one kernel. Higher orders use the unfused formulas."""
    by_q = Expr(prims.ATTENTION_GRAD, (q, k, v, g, *mask), q.shape, q.dtype, out.attrs)
    by_k, by_v = (
        Expr(prims.EXTRA_RESULT, (by_q,), x.shape, x.dtype, ResultNumber(i))
        for i, x in enumerate((k, v))
    )
    scale = out.attrs_as(Attention).scale
    scores = sum(mask, p.matmul(q, p.transposed(k)) * scale)
    powers = p.exp(scores - p.reduce(prims.MAX, p.detach(scores), [-1]))
    weights, h = powers / p.reduce(prims.SUM, powers, [-1]), p.matmul(g, p.transposed(v))
    h = (h - p.reduce(prims.SUM, h * weights, [-1])) * weights * scale
    plain = p.matmul(h, k), p.matmul(p.transposed(h), q), p.matmul(p.transposed(weights), g)
    return list(map(p.standing_for, (by_q, by_k, by_v), plain))


def _conv(g: Expr, out: Expr, x: Expr, w: Expr) -> list[Expr]:
    forward = out.prim is prims.CONV
    by_x = Expr(
        prims.CONV_INPUT_GRAD if forward else prims.CONV, (g, w), x.shape, x.dtype, out.attrs
    )
    return [
        by_x,
        Expr(prims.CONV_WEIGHT_GRAD, (x, g) if forward else (g, x), w.shape, w.dtype, out.attrs),
    ]


def _conv_weight_grad(h: Expr, out: Expr, x: Expr, g: Expr) -> list[Expr]:
    by_x = Expr(prims.CONV_INPUT_GRAD, (g, h), x.shape, x.dtype, out.attrs)
    return [by_x, Expr(prims.CONV, (x, h), g.shape, g.dtype, out.attrs)]


def _pool(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    read = p.detach(x if out.attrs_as(Pool).kind == "max" else g)
    return [Expr(prims.POOL_GRAD, (read, g), x.shape, x.dtype, out.attrs)]


def _pool_grad(h: Expr, out: Expr, x: Expr, g: Expr) -> list[Expr | None]:
    if out.attrs_as(Pool).kind == "max":
        no_second_gradient()
    return [None, Expr(prims.POOL, (h,), g.shape, g.dtype, out.attrs)]


def _scan(g: Expr, out: Expr, x: Expr) -> list[Expr]:
    axis, exclusive, reverse, combine = out.attrs_as(Scan)
    assert combine == "add", "other lowerings give their own gradient"
    return [p.scan(g, axis, exclusive, not reverse)]


RULES: dict[Primitive, Rule] = {
    prims.ADD: lambda g, out, x, y: [g, g],
    prims.SUB: lambda g, out, x, y: [g, -g],
    prims.MUL: lambda g, out, x, y: [g * y, g * x],
    prims.DIV: _quotient,
    prims.POW: _power,
    prims.NEG: lambda g, out, x: [-g],
    prims.ABS: _absolute,
    prims.MAXIMUM: lambda g, out, x, y: _extremum(g, x > y, x < y, x.equals(y)),
    prims.MINIMUM: lambda g, out, x, y: _extremum(g, x < y, x > y, x.equals(y)),
    prims.SQRT: lambda g, out, x: [0.5 * g / out],
    prims.EXP: lambda g, out, x: [g * out],
    prims.EXPM1: lambda g, out, x: [g * out + g],
    prims.LOG: _log,
    prims.LOG1P: lambda g, out, x: [g / (x + 1)],
    prims.TANH: lambda g, out, x: [g * (1 - out * out)],
    prims.SIGMOID: lambda g, out, x: [g * (out * (1 - out))],
    prims.ERF: lambda g, out, x: [g * (2 / math.sqrt(math.pi)) * p.exp(-(x * x))],
    prims.SIN: lambda g, out, x: [g * p.pointwise(prims.COS, x)],
    prims.COS: lambda g, out, x: [-g * p.pointwise(prims.SIN, x)],
    prims.ATAN2: lambda g, out, y, x: [g * x / (x * x + y * y), -g * y / (x * x + y * y)],
    prims.ERFINV: lambda g, out, x: [math.sqrt(math.pi) / 2 * g * p.exp(out * out)],
    prims.LGAMMA: lambda g, out, x: [g * p.pointwise(prims.DIGAMMA, x)],
    prims.DIGAMMA: lambda g, out, x: [g * p.pointwise(prims.TRIGAMMA, x)],
    prims.TRIGAMMA: no_second_gradient,
    prims.COPYSIGN: lambda g, out, x, y: [p.where(x.equals(0), 0, g * (out / x)), *_zero(g)],
    **dict.fromkeys((prims.FLOOR, prims.CEIL, prims.TRUNC, prims.RINT), _zero),
    prims.WHERE: lambda g, out, test, x, y: [None, p.where(test, g, 0), p.where(test, 0, g)],
    prims.CAST: lambda g, out, x: [p.cast(g, x.dtype)],
    prims.CHECKED: lambda g, out, x, check: [g],
    **dict.fromkeys((prims.COPY, prims.GRAD_BOUNDARY), lambda g, out, x: [g]),
    prims.CUSTOM: _custom,
    prims.SUM: lambda g, out, x: [p.broadcast(g, x.shape)],
    prims.PROD: lambda g, out, x: [g * out / x],
    **dict.fromkeys((prims.MAX, prims.MIN), _reduced_extremum),
    prims.EXPAND: _expand,
    prims.PERMUTE: lambda g, out, x: [p.permute(g, out.attrs_as(Permutation).inverse)],
    **dict.fromkeys((prims.SPLIT, prims.MERGE), lambda g, out, x: [p.reshape(g, x.shape)]),
    prims.SLICE: lambda g, out, x: [SliceGradient(g, out.attrs_as(Box))],
    prims.ASSEMBLE: _assemble,
    prims.GATHER: _gather,
    prims.SCATTER: lambda g, out, x, index: [p.gather(g, index, out.attrs_as(Axis).axis), None],
    prims.INDEX_UPDATE: _index_update,
    prims.MATMUL: _matmul,
    prims.ATTENTION: _attention,
    **dict.fromkeys((prims.CONV, prims.CONV_INPUT_GRAD), _conv),
    prims.CONV_WEIGHT_GRAD: _conv_weight_grad,
    prims.POOL: _pool,
    prims.POOL_GRAD: _pool_grad,
    **dict.fromkeys((prims.RECUR_GRAD, prims.EXTRA_RESULT), no_second_gradient),
    prims.SCAN: _scan,
    prims.DFT: fourier.gradient,
}


def _upstream(value: Expr) -> list[Expr]:
    args = p.operands(value)[1:] if value.prim is prims.CUSTOM else value.args
    return [arg for arg in args if arg.tracked and value.prim is not prims.LEAF]


def tape_of(results: Iterable[Expr], ends: Container[Expr]) -> list[Expr]:
    """The values that gradients flow through from `results` back to `ends`, arguments first."""
    return reachable(results, ends, _upstream)


def path_to(wanted: Iterable[Expr], results: Iterable[Expr], ends: Container[Expr]) -> list[Expr]:
    """The part of the tape of `results` through which gradients reach the `wanted` values."""
    leading, tape = set(wanted), tape_of(results, ends)
    for value in tape:
        if value not in ends and not leading.isdisjoint(_upstream(value)):
            leading.add(value)
    return [value for value in tape if value in leading]


def keep_from_forward(gradients: Iterable[Expr], seed: Expr) -> None:
    """Keep what a later backward pass computes from being merged with equal forward values.

    The gradient of `y = tanh(x)` needs `y * y`, and eager computes that from y as it is by then. It
    is not the forward pass's `y * y` if y has been overwritten since. Only a `copy` is merged, as a
    rule uses one to name what the forward pass saw.
    """
    body = reachable(gradients, edges=lambda x: x.args if x.serial > seed.serial else ())
    for value in set(body) - from_seed(seed, body):
        if value.serial > seed.serial and value.kind is Kind.POINTWISE:
            value.recomputed |= value.prim is not prims.COPY


def from_seed(seed: Expr, values: Iterable[Expr]) -> set[Expr]:
    """The seed, and the `values` that depend on it."""
    found = {seed}
    for value in sorted(values, key=lambda value: value.serial):
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


def differentiate(
    seeds: Mapping[Expr, Expr], ends: Container[Expr], wanted: Iterable[Expr]
) -> dict[Expr, Expr]:
    """Backpropagate `seeds`, the gradients of some results, as far as the `ends`.

    Returns the gradient of each `wanted` end that some result depends on.
    """
    return _propagate(path_to(wanted, seeds, ends)[::-1], seeds.items(), ends, ends)


def lookahead(results: Iterable[Expr], ends: Container[Expr]) -> list[Expr]:
    """Gradient terms that together read every value that gradients of any order could need.

    They are the terms of the rules on the tape from `results` to `ends`, then those of the rules
    behind the values that these read, and so on.
    """
    found, seen, fresh = list[Expr](), set[Expr](), [x for x in results if x.tracked]
    now = p.parameter((), "bool").serial
    while tape := [x for x in reachable(fresh, seen, _before(ends)) if x not in seen]:
        seen.update(tape)
        terms = [term for value in tape if value not in ends for term in _terms(value)]
        found += terms
        fresh = [x for x in reads_of(terms, now) if x.tracked]
    return found


def _before(ends: Container[Expr]) -> Edges[Expr]:
    return lambda value: () if value in ends else _upstream(value)


def reads_of(values: Iterable[Expr], serial: int) -> list[Expr]:
    """The values with a serial up to `serial` that `values` read, directly or via newer ones."""
    body = reachable(values, edges=lambda x: x.args if x.serial > serial else ())
    return [x for x in body if x.serial <= serial]


def _terms(value: Expr) -> list[Expr]:
    """The gradient terms that a value's rule gives its tracked arguments, for a dummy seed."""
    if value.prim not in RULES:
        return []
    try:
        seed = p.parameter(value.shape, value.dtype)
        terms = RULES[value.prim](seed, value, *value.args)
    except NotImplementedError:
        return []
    tracked = (x for arg, x in zip(value.args, terms) if x and arg.tracked)
    found = [x.value if isinstance(x, SliceGradient) else x for x in tracked]
    keep_from_forward(found, seed)
    return found


def gradients(
    roots: Sequence[tuple[Expr, Expr]], wanted: Collection[Expr], blocked: Container[Expr]
) -> dict[Expr, Expr]:
    """The gradients of the `wanted` values, like `paddle.grad`.

    `roots` pairs each result with its seed. Gradients flow through gradient boundaries, but not
    through `blocked` values.
    """
    leading = set(wanted)
    tape = reachable((result for result, _ in roots), blocked, _upstream)
    for value in tape:
        if not leading.isdisjoint(_upstream(value)) and value not in blocked:
            leading.add(value)
    ends = {value for value in wanted if leading.isdisjoint(_upstream(value))}
    return _propagate([x for x in reversed(tape) if x in leading], roots, set(wanted), ends)


def _propagate(
    tape: Sequence[Expr],
    roots: Iterable[tuple[Expr, Expr]],
    wanted: Container[Expr],
    ends: Container[Expr],
) -> dict[Expr, Expr]:
    pending: dict[Expr, Accumulator] = {}
    found, on_tape = {}, set(tape)
    for result, seed in roots:
        pending.setdefault(result, Accumulator(result)).add(seed)
    for value in tape:
        if value not in pending:
            continue
        g = pending.pop(value).total()
        if value in wanted:
            found[value] = g
        if value not in ends and value.prim is not prims.LEAF:
            for arg, gradient in zip(value.args, RULES[value.prim](g, value, *value.args)):
                if arg in on_tape and gradient is not None:
                    pending.setdefault(arg, Accumulator(arg)).add(gradient)
    return found
