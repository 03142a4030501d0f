"""Convolution folding: merges a frozen convolution with the linear ops around it.

Those ops are per-channel factors and biases, as in batch norm, parallel branches that are added,
and a second 1x1 convolution. For example,

    y = (conv(x, w3) + conv(x, w1)) * scale + shift

with a 3x3 `w3` and a 1x1 `w1` becomes

    w = (w3 + pad(w1)) * scale      # Depends only on weights, so freezing computes it once.
    y = conv(x, w) + shift

A bias never moves into a later convolution, whose sum could then cancel.

A fold is valid only for numbers in range. `conv(x, w) * inf` is an infinity, but `conv(x, w * inf)`
adds infinities of both signs, and so does a sum of branches whose input is infinite. The weights'
values are not known here, so the pass lists `fold_guards` for the runtime to test, and keeps the
`unfolded` computation for when one fails.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Conv, WindowShape
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.passes.freezing import constants_of
from sotjit.prims.traversal import reachable

# The range of a folded kernel's largest weight. Ordinary inputs then neither overflow nor vanish.
SMALLEST, LARGEST = 2.0**-60, 2.0**40


class _Linear(NamedTuple):
    """A value in the form `conv(source, weight) + bias`, into which more ops can be folded.

    If `product` is None there is no convolution, and `weight` has one factor for each channel.
    """

    source: Expr
    product: Expr | None  # The convolution. Its own arguments are ignored.
    weight: Expr
    bias: Expr  # Of shape (channels,).
    is_merged: bool = False  # It stands for several products, each of which could be infinite.

    def scaled(self, factor: Expr) -> _Linear | None:
        axis = int(self.product is not None and self.product.prim is prims.CONV_INPUT_GRAD)
        if self.weight.shape[axis] != factor.shape[0]:
            return None
        by_channel = p.reshape(factor, factor.shape + (1,) * (self.weight.rank - axis - 1))
        bias = self.bias if self.bias.number == 0 else self.bias * factor
        return self._replace(weight=self.weight * by_channel, bias=bias)

    def value(self, product: Expr) -> Expr:
        result = product.with_args((self.source, self.weight))
        if self.bias.number == 0:
            return result
        return result + p.reshape(self.bias, self.bias.shape + (1,) * (result.rank - 2))


def fold_into_convolutions(computation: Computation) -> Computation:
    if not computation.frozen:
        return computation
    constants, uses = constants_of(computation), computation.uses()
    forms: dict[Expr, _Linear] = {}

    def form_of(value: Expr, new: Expr) -> _Linear:
        """A value as a `_Linear`. One with other users is wrapped as it is, and not folded."""
        if value in forms and uses[value] == 1:
            return forms[value]
        ones, zeros = (p.const(number, value.dtype, value.shape[1:2]) for number in (1, 0))
        return _Linear(new, None, ones, zeros)

    def per_channel(value: Expr) -> Expr | None:
        if value.number is not None:
            is_in_range = abs(value.number) <= LARGEST
            return p.const(value.number, value.dtype, value.shape[1:2]) if is_in_range else None
        source = value.args[0] if value.prim is prims.EXPAND else value
        if source not in constants or math.prod(source.shape) != source.shape[1]:
            return None
        return p.broadcast(p.reshape(source, source.shape[1:2]), value.shape[1:2])

    def combined(value: Expr, args: Sequence[Expr]) -> _Linear | None:
        if value.prim in (prims.CONV, prims.CONV_INPUT_GRAD) and value.args[1] in constants:
            own = _Linear(args[0], value, args[1], p.const(0, value.dtype, value.shape[1:2]))
            return _chained(form_of(value.args[0], args[0]), own) or own
        if value.prim not in (prims.ADD, prims.MUL) or value.rank < 3:
            return None
        if not (isinstance(value.shape[1], int) and value.dtype.startswith("float")):
            return None
        first, second = map(form_of, value.args, args)
        for form, other in ((first, value.args[1]), (second, value.args[0])):
            if vector := per_channel(other):
                is_sum = value.prim is prims.ADD
                return form._replace(bias=form.bias + vector) if is_sum else form.scaled(vector)
        return (_added(first, second) or _added(second, first)) if value.prim is prims.ADD else None

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if (form := combined(value, args)) is None:
            return None
        forms[value] = form
        return form.value(form.product) if form.product else None

    folded = computation.rewritten(rule, known=constants)
    guards = _guards(folded, [x for x in forms.values() if x.weight not in constants])
    return computation.guarded(folded, guards)


def _guards(folded: Computation, forms: Sequence[_Linear]) -> list[Expr]:
    """The values whose range must be checked at run time for the folds to be valid.

    They are the folded weights, and the float inputs that merged convolutions depend on.
    """
    products = (prims.CONV, prims.CONV_INPUT_GRAD)
    read = {x.args[1] for x in reachable(folded.results) if x.prim in products}
    forms = [form for form in forms if form.weight in read]
    upstream = set(reachable([form.source for form in forms if form.is_merged]))
    inputs = [x for var, x in folded.inputs.items() if var not in folded.parameters]
    floats = [x for x in inputs if x in upstream and x.dtype in FLOATS]
    return [*dict.fromkeys(form.weight for form in forms), *floats]


def _plain(form: _Linear) -> Conv | None:
    """A form's convolution attributes, or None if it is not an undilated, static convolution."""
    if form.product is None or form.product.prim is not prims.CONV:
        return None
    conv = form.product.attrs_as(Conv)
    fixed = all(isinstance(n, int) for n in conv.window.padding + conv.window.strides)
    return conv if fixed and max(conv.window.dilations) == 1 else None


def _added(wide: _Linear, narrow: _Linear) -> _Linear | None:
    """Fold the sum of two branches on one input into one convolution, or return None.

    The window of `narrow` must lie within that of `wide` at every position.
    """
    if wide.source is not narrow.source or (conv := _plain(wide)) is None:
        return None
    shape, rank = wide.weight.shape, wide.weight.rank
    if narrow.product is None:
        other = Conv(WindowShape(*((n,) * (rank - 2) for n in (1, 0, 1))), conv.groups)
        sides = shape[:2] + (1,) * (rank - 2)
        own = p.pointwise(prims.QUOTIENT, p.iota(sides, 0), shape[1]) * shape[1] + p.iota(sides, 1)
        factors = p.reshape(narrow.weight, shape[:1] + (1,) * (rank - 1))
        weight = p.where(own.equals(p.iota(sides, 0)), factors, 0)
    elif found := _plain(narrow):
        other, weight = found, narrow.weight
    else:
        return None
    starts = (0, 0, *(a - b for a, b in zip(conv.window.padding, other.window.padding)))
    inside = all(0 <= start <= n - m for start, n, m in zip(starts, shape, weight.shape))
    if not inside or (other.groups, other.window.strides) != (conv.groups, conv.window.strides):
        return None
    parts = (wide.weight, Box.along(rank)), (weight, Box(starts, (1,) * rank))
    weight, bias = p.assemble(shape, parts, "add"), wide.bias + narrow.bias
    return wide._replace(weight=weight, bias=bias, is_merged=True)


def _chained(first: _Linear, second: _Linear) -> _Linear | None:
    """Fold two consecutive 1x1 convolutions into one, or return None if that is more work."""
    for form in (first, second):
        conv = _plain(form)
        if conv is None or (conv.groups, *form.weight.shape[2:]) != (1, 1, 1):
            return None
        assert form.product
        if conv.window[:2] != ((1, 1), (0, 0)) or form.product.shape[2:] != form.source.shape[2:]:
            return None
    (outputs, middle), inputs = second.weight.shape[:2], first.weight.shape[1]
    if outputs * inputs > middle * (outputs + inputs):
        return None
    outer = p.reshape(second.weight, (outputs, middle))
    weight = p.matmul(outer, p.reshape(first.weight, (middle, inputs)))
    bias = p.reshape(p.matmul(outer, p.reshape(first.bias, (middle, 1))), (outputs,))
    weight = p.reshape(weight, (outputs, inputs, 1, 1))
    return _Linear(first.source, second.product, weight, bias, is_merged=True)
