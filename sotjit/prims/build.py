"""`Expr`, a value in the IR of primitives, and the functions that construct one.

Sizes are ints or `Sym`s. Two sizes that must agree may be different expressions.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import COMPLEX, FLOATS, ITEM_SIZES, real_of
from sotjit.graph.sizes import Size, Sym
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import (
    Axes,
    Axis,
    AxisGroup,
    Box,
    Combine,
    Composite,
    Contents,
    FillValue,
    IndexUpdate,
    Lambda,
    Overlap,
    Parts,
    Permutation,
    Ramp,
    Regrouping,
    Scan,
    Softmax,
    Symbolic,
)
from sotjit.prims.primitives import Kind, Primitive
from sotjit.prims.traversal import reachable

ExprShape: TypeAlias = tuple[Size, ...]
Operand: TypeAlias = "Expr | float | Sym"
Attrs = TypeVar("Attrs")

_serials = itertools.count()


class NotLowerable(Exception):
    """A node cannot be lowered to primitives, so it must run eagerly."""


def require(condition: object) -> None:
    if not condition:
        raise NotLowerable


def _operator(prim: Primitive, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda x, y: pointwise(prim, y, x) if swap else pointwise(prim, x, y)


class Expr:
    """A tensor value: the result of applying one primitive to other `Expr`s.

    `serial` counts values in order of creation, so sorting by it is a topological order.
    """

    __slots__ = "args attrs dtype half kind prim recomputed serial shape tracked".split()

    def __init__(
        self,
        prim: Primitive,
        args: Iterable[Expr],
        shape: Iterable[Size],
        dtype: str,
        attrs: object = None,
    ) -> None:
        self.prim, self.kind, self.dtype, self.attrs = prim, prim.kind, dtype, attrs
        self.args: tuple[Expr, ...] = tuple(args)
        self.shape: ExprShape = tuple(shape)
        self.serial = next(_serials)
        self.half = False  # Whether it may be rounded to half precision where it is stored.
        self.recomputed = False  # It is for a backward pass, and not merged with a forward value.
        self.tracked: bool = prim is prims.LEAF  # Whether a gradient flows back from it.
        if dtype in FLOATS and prim is not prims.DETACH:
            for arg in self.args:
                if arg.tracked:
                    self.tracked = True
                    break

    __add__, __radd__ = _operator(prims.ADD), _operator(prims.ADD, swap=True)
    __sub__, __rsub__ = _operator(prims.SUB), _operator(prims.SUB, swap=True)
    __mul__, __rmul__ = _operator(prims.MUL), _operator(prims.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(prims.DIV), _operator(prims.DIV, swap=True)
    __lt__, __gt__ = _operator(prims.LT), _operator(prims.LT, swap=True)
    __le__, __ge__ = _operator(prims.LE), _operator(prims.LE, swap=True)
    __and__, __or__, __xor__ = _operator(prims.AND), _operator(prims.OR), _operator(prims.XOR)
    equals, differs = _operator(prims.EQ), _operator(prims.NE)

    def __neg__(self) -> Expr:
        return pointwise(prims.NEG, self)

    def __invert__(self) -> Expr:
        return self ^ -1

    def __repr__(self) -> str:
        return f"{self.prim}#{self.serial}: {self.dtype}{list(self.shape)}"

    def attrs_as(self, expected: type[Attrs]) -> Attrs:
        assert isinstance(self.attrs, expected)
        return self.attrs

    @property
    def number(self) -> bool | int | float | None:
        """The value of every element if this is a `const`, and otherwise None."""
        return self.attrs.value if isinstance(self.attrs, FillValue) else None

    def with_args(self, args: Iterable[Expr]) -> Expr:
        result = Expr(self.prim, args, self.shape, self.dtype, self.attrs)
        return result.marked_like(self)

    def marked_like(self, other: Expr) -> Expr:
        self.half, self.recomputed = other.half, other.recomputed
        return self

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """The number of elements in the traced call: for heuristics, never for correctness."""
        return math.prod(map(sizes.hint, self.shape))

    @property
    def nbytes(self) -> int:
        return self.count * ITEM_SIZES[self.dtype]


def renumber(values: Iterable[Expr]) -> None:
    """Give values that were loaded from another process fresh serials, in the same order."""
    for value in sorted(values, key=operator.attrgetter("serial")):
        value.serial = next(_serials)


def rebuilt(value: Expr, args: Sequence[Expr]) -> Expr:
    """Make `value` again on new arguments, and merge a view with any view under it."""
    if value.prim.reshapes:
        return reshape(args[0], value.shape)
    if value.prim is prims.PERMUTE:
        return permute(args[0], value.attrs_as(Permutation).order)
    if value.prim is prims.EXPAND:
        return broadcast(args[0], value.shape)
    if value.kind is Kind.VIEW and args[0].prim is prims.CONST:
        return _view(value.prim, args[0], value.shape)
    return value.with_args(args)


# Leaves


def as_stored(shape: ExprShape, dtype: str) -> tuple[ExprShape, str]:
    """The shape and dtype of a tensor's value. A complex tensor is floats with a last axis of 2."""
    return ((*shape, 2), real_of(dtype)) if dtype in COMPLEX else (shape, dtype)


def parameter(shape: ExprShape, dtype: str, tracked: bool = False) -> Expr:
    """A new input: a contiguous tensor that is passed at run time."""
    shape, dtype = as_stored(shape, dtype)
    value = Expr(prims.INPUT, (), shape, dtype)
    value.tracked = tracked and dtype in FLOATS
    return value


def const(number: Any, dtype: str, shape: ExprShape = ()) -> Expr:
    if dtype in COMPLEX:
        return stack([const(part, real_of(dtype), shape) for part in (number, 0)], -1)
    if isinstance(number, Sym):
        wide = "float64" if isinstance(number.hint, float) else "int64"
        return broadcast(cast(Expr(prims.SCALAR, (), (), wide, Symbolic(number)), dtype), shape)
    require(isinstance(number, int | float | np.bool_ | np.integer | np.floating))
    if dtype.startswith("int"):
        require(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return Expr(prims.CONST, (), shape, dtype, FillValue(np.dtype(dtype).type(number).item()))


def single(number: float | Sym, like: Expr) -> Expr:
    """A scalar attribute rounded to float32, as Paddle stores it, in the dtype of `like`."""
    return cast(const(number, "float32"), like.dtype)


def iota(shape: ExprShape, axis: int) -> Expr:
    """An int64 tensor in which each element is its own index along `axis`."""
    steps = tuple(int(dim == axis % len(shape)) for dim in range(len(shape)))
    return Expr(prims.IOTA, (), shape, "int64", Ramp(0, steps))


def size(number: Size, dtype: str, shape: ExprShape = ()) -> Expr:
    """A tensor filled with a size. Unlike a `const`, it is never folded.

    So layers that differ only in their sizes lower to the same primitives.
    """
    return cast(Expr(prims.IOTA, (), shape, "int64", Ramp(number, (0,) * len(shape))), dtype)


def array(data: np.ndarray) -> Expr:
    if data.size == 1:
        return const(data.item(), data.dtype.name, data.shape)
    return Expr(prims.ARRAY, (), data.shape, data.dtype.name, Contents(data.tobytes()))


# Pointwise


def broadcast_shapes(*shapes: ExprShape) -> ExprShape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)[::-1]


def pointwise(prim: Primitive, *operands: Operand) -> Expr:
    """Apply a pointwise primitive, with broadcasting. Numbers take the last tensor's dtype."""
    tensors = [operand for operand in operands if isinstance(operand, Expr)]
    dtype, shape = tensors[-1].dtype, broadcast_shapes(*(tensor.shape for tensor in tensors))
    args = [
        broadcast(x, shape) if isinstance(x, Expr) else const(x, dtype, shape) for x in operands
    ]
    require(all(arg.dtype == dtype for arg in args[prim is prims.WHERE :]))
    return Expr(prim, args, shape, "bool" if prim.compares else dtype)


def _function(prim: Primitive) -> Callable[..., Expr]:
    return lambda *operands: pointwise(prim, *operands)


exp, log, sqrt = map(_function, (prims.EXP, prims.LOG, prims.SQRT))
tanh, sigmoid, absolute = map(_function, (prims.TANH, prims.SIGMOID, prims.ABS))
where, maximum, minimum = map(_function, (prims.WHERE, prims.MAXIMUM, prims.MINIMUM))


def cast(x: Expr, dtype: str) -> Expr:
    return x if x.dtype == dtype else Expr(prims.CAST, (x,), x.shape, dtype)


def copy(x: Expr) -> Expr:
    """A copy of `x`, from which a backward pass gets the old contents if `x` is overwritten."""
    return Expr(prims.COPY, (x,), x.shape, x.dtype)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """Limit `x` to the range from `low` to `high`. NaN stays NaN, and a zero keeps its sign."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def masked(x: Expr, keep: Expr) -> Expr:
    """Multiply `x` by a mask. Unlike `where`, this lets NaN through, as Paddle's gradients do."""
    return x * cast(keep, x.dtype)


# Views


def broadcast(x: Expr, shape: ExprShape) -> Expr:
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    if all(old != 1 or new == 1 for old, new in zip(x.shape, shape)):
        return x
    return _view(prims.EXPAND, x.args[0] if x.prim is prims.EXPAND else x, shape)


def permute(x: Expr, order: Sequence[int]) -> Expr:
    order = [axis % x.rank for axis in order]
    if x.prim is prims.PERMUTE:
        x, order = x.args[0], [x.attrs_as(Permutation).order[axis] for axis in order]
    if order == sorted(order):
        return x
    return _view(prims.PERMUTE, x, [x.shape[axis] for axis in order], Permutation(tuple(order)))


def transposed(x: Expr) -> Expr:
    return permute(x, [*range(x.rank - 2), -1, -2])


def move_axis(x: Expr, source: int, target: int) -> Expr:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return permute(x, order)


def take(x: Expr, box: Box, shape: ExprShape) -> Expr:
    if tuple(shape) == x.shape and box == Box.along(x.rank):
        return x
    return _view(prims.SLICE, x, shape, box)


def resized(shape: ExprShape, axis: int, *lengths: Size) -> ExprShape:
    """The shape with one axis replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def narrow(x: Expr, axis: int, start: Size, length: Size, step: int = 1) -> Expr:
    return take(x, Box.along(x.rank, axis % x.rank, start, step), resized(x.shape, axis, length))


def reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    """Reshape `x`: a `split` primitive if no axes are joined, and otherwise a `merge`."""
    x = under_reshapes(x)
    if tuple(shape) == x.shape:
        return x
    old, new = ([axis for axis, n in enumerate(each) if n != 1] for each in (x.shape, shape))
    groups: list[AxisGroup] = []
    while old and new and x.shape[old[-1]] == shape[new[-1]]:
        groups.append(AxisGroup((old.pop(),), (new.pop(),)))
    while old or new:
        pairs = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        i, j = next(
            (
                (i, j)
                for i, j in pairs
                if math.prod(x.shape[a] for a in old[:i]) == math.prod(shape[a] for a in new[:j])
            ),
            (len(old), len(new)),
        )
        groups.append(AxisGroup(tuple(old[:i]), tuple(new[:j])))
        old, new = old[i:], new[j:]
    prim = prims.SPLIT if all(len(group.old) == 1 for group in groups) else prims.MERGE
    return _view(prim, x, shape, Regrouping(tuple(groups)))


def _view(prim: Primitive, x: Expr, shape: Iterable[Size], attrs: object = None) -> Expr:
    if x.prim is prims.CONST:
        return Expr(prims.CONST, (), shape, x.dtype, x.attrs)
    return Expr(prim, (x,), shape, x.dtype, attrs)


def viewed(x: Expr) -> Expr:
    """The value that `x` is a view of, through any number of views, or `x` itself."""
    while x.kind is Kind.VIEW:
        x = x.args[0]
    return x


def under_reshapes(x: Expr) -> Expr:
    return x.args[0] if x.prim.reshapes else x


# Reductions and indexing

_LONG_SUM = 2048


def reduce(prim: Primitive, x: Expr, axes: Iterable[int]) -> Expr:
    axes = tuple(sorted({axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1}))
    if not axes:
        return x
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    terms = math.prod(x.shape[axis] for axis in axes)
    if prim is prims.SUM and x.dtype == "float32" and (isinstance(terms, Sym) or terms > _LONG_SUM):
        return cast(Expr(prim, (cast(x, "float64"),), shape, "float64", Axes(axes)), x.dtype)
    return Expr(prim, (x,), shape, x.dtype, Axes(axes))


def mean(x: Expr, axes: Sequence[int]) -> Expr:
    total = reduce(prims.SUM, x, axes)
    return (
        x if total is x else total / size(math.prod(x.shape[a] for a in axes), x.dtype, total.shape)
    )


def scan(x: Expr, axis: int, exclusive: bool = False, reverse: bool = False) -> Expr:
    return Expr(prims.SCAN, (x,), x.shape, x.dtype, Scan(axis % x.rank, exclusive, reverse))


def assemble(shape: ExprShape, parts: Sequence[tuple[Expr, Box]], overlap: Overlap) -> Expr:
    values, boxes = zip(*parts)
    return Expr(prims.ASSEMBLE, values, shape, values[0].dtype, Parts(boxes, overlap))


def concat(xs: Sequence[Expr], axis: int) -> Expr:
    axis, parts, length = axis % xs[0].rank, [], 0
    for x in xs:
        if x.shape[axis] != 0:
            parts.append((x, Box.along(x.rank, axis, length)))
            length += x.shape[axis]
    if len(parts) == 1:
        return parts[0][0]
    return assemble(resized(xs[0].shape, axis, length), parts, "disjoint")


def stack(xs: Sequence[Expr], axis: int) -> Expr:
    axis %= xs[0].rank + 1
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs], axis)


def overwrite(x: Expr, part: Expr, box: Box) -> Expr:
    return assemble(x.shape, [(x, Box.along(x.rank)), (part, box)], "over")


def gather(x: Expr, index: Expr, axis: int) -> Expr:
    """Index `x` like `take_along_axis`, with broadcasting. An index out of range is clamped."""
    others = broadcast_shapes(resized(x.shape, axis, 1), resized(index.shape, axis, 1))
    x = broadcast(x, resized(others, axis, x.shape[axis]))
    index = broadcast(cast(index, "int64"), resized(others, axis, index.shape[axis]))
    return Expr(prims.GATHER, (x, index), index.shape, x.dtype, Axis(axis % x.rank))


def index_update(
    x: Expr, elements: Operand, index: Expr, axis: int, combine: Combine | None = None
) -> Expr:
    """`x` with `elements` written, in order, where `gather(x, index, axis)` would read them."""
    shape = resized(x.shape, axis, index.shape[axis])
    elements = elements if isinstance(elements, Expr) else const(elements, x.dtype)
    require(elements.dtype == x.dtype)
    args = x, broadcast(elements, shape), broadcast(cast(index, "int64"), shape)
    return Expr(prims.INDEX_UPDATE, args, x.shape, x.dtype, IndexUpdate(axis % x.rank, combine))


def matmul(a: Expr, b: Expr) -> Expr:
    """The matrix product `a @ b`, where `b` is one matrix or has the same batch axes as `a`."""
    return Expr(prims.MATMUL, (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


# Markers


def detach(x: Expr) -> Expr:
    return Expr(prims.DETACH, (x,), x.shape, x.dtype) if x.tracked else x


def grad_boundary(x: Expr) -> Expr:
    return Expr(prims.GRAD_BOUNDARY, (x,), x.shape, x.dtype)


def custom(
    result: Expr,
    inputs: Sequence[Expr],
    gradient: Callable[[Expr], Sequence[Expr]],
    pattern: Softmax | None = None,
) -> Expr:
    """Give `result` a custom gradient rule, which returns a gradient for each of the `inputs`.

    The values that the rule reads become further arguments, so that rewrites keep them up to date.
    """
    rule: Lambda[Expr] = Lambda((), ())
    if result.tracked or any(x.tracked for x in inputs):
        seed = parameter(result.shape, result.dtype, tracked=True)
        gradients = tuple(gradient(seed))
        body = reachable(gradients, edges=lambda x: x.args if x.serial > seed.serial else ())
        rule = Lambda((seed, *(x for x in body if x.serial < seed.serial)), gradients)
    args = (result, *inputs, *rule.parameters[1:])
    return Expr(prims.CUSTOM, args, result.shape, result.dtype, Composite(rule, pattern))


def standing_for(value: Expr, original: Expr) -> Expr:
    """`value`, but with its gradient sent straight through to `original`."""
    return custom(detach(value), [original], lambda g: [g]) if original.tracked else value


def gradient_reads(x: Expr) -> Sequence[Expr]:
    """The trailing arguments of a `custom` value, which only its gradient rule reads."""
    count = len(x.attrs.gradient.parameters[1:]) if isinstance(x.attrs, Composite) else 0
    return x.args[len(x.args) - count :]


def operands(x: Expr) -> Sequence[Expr]:
    """A value's arguments, without those that only a custom gradient rule reads."""
    return x.args[: len(x.args) - len(gradient_reads(x))] if x.prim is prims.CUSTOM else x.args


def checked(x: Expr, bad: Expr) -> Expr:
    """`x` with a run-time check: the call fails if any of `bad` is true, even if `x` is unused."""
    check = Expr(prims.CHECK, (reduce(prims.MAX, bad, range(bad.rank)),), (), "bool")
    return Expr(prims.CHECKED, (x, check), x.shape, x.dtype)
