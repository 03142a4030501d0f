"""The primitives that every op is lowered to, as a graph of `Expr`s.

Pointwise primitives take arguments of their own shape, so broadcasting is an explicit `expand`.
Sizes are ints or `Sym`s. Two sizes that must agree may be different expressions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.sizes import Sym

Shape: TypeAlias = "tuple[Any, ...]"
Operand: TypeAlias = "Expr | float | Sym"

FLOATS = ("float32", "float64")
DTYPES = (*FLOATS, "int32", "int64", "bool")
HALVES = ("float16", "bfloat16")  # Only for storage: their one primitive is `cast`.
ITEM_SIZES = dict(float32=4, float64=8, int32=4, int64=8, bool=1, float16=2, bfloat16=2)

COMPARISONS = frozenset("lt le eq ne".split())
MATH = frozenset("exp log tanh erf sin cos sigmoid pow expm1 log1p".split())
POINTWISE = (
    COMPARISONS
    | MATH
    | frozenset("add sub mul div quotient maximum fmax and or xor where cast copy".split())
    | frozenset("minimum fmod neg abs sqrt floor ceil trunc".split())
)
VIEWS = frozenset("expand permute slice split".split())
# Each reduction keeps its axes, with size 1, and combines elements by a pointwise primitive.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "nanmax": "fmax"}
# These mean their first argument. They guide differentiation, and `simplify` removes them.
MARKERS = frozenset("detach cut custom checked".split())

_serials = itertools.count()


class Unsupported(Exception):
    """A node has no native form, so it runs as its eager call."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda x, y: pointwise(op, y, x) if swap else pointwise(op, x, y)


class Expr:
    """The result of one primitive. It is younger than its arguments, by `serial`."""

    __slots__ = ("args", "attr", "dtype", "half", "op", "serial", "shape", "tracked")

    def __init__(
        self, op: str, args: Iterable[Expr], shape: Iterable[Any], dtype: str, attr: Any = None
    ) -> None:
        self.op, self.dtype, self.attr = op, dtype, attr
        self.args: tuple[Expr, ...] = tuple(args)
        self.shape: Shape = tuple(shape)
        self.serial = next(_serials)
        self.half = False  # Whether memory holds it in half precision.
        # Whether a gradient flows back from it.
        self.tracked: bool = dtype in FLOATS and any(arg.tracked for arg in self.args)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return pointwise("neg", self)

    def __invert__(self) -> Expr:
        return self ^ -1

    def __repr__(self) -> str:
        return f"{self.op}#{self.serial}: {self.dtype}{list(self.shape)}"

    def with_args(self, args: Iterable[Expr]) -> Expr:
        result = Expr(self.op, args, self.shape, self.dtype, self.attr)
        result.half = self.half
        return result

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """The number of elements in the traced call: good for choices, not for correctness."""
        return math.prod(map(sizes.hint, self.shape))

    @property
    def nbytes(self) -> int:
        return self.count * ITEM_SIZES[self.dtype]


def reachable(results: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """What the results are computed from, arguments first, not looking behind `known` values."""
    seen, stack = set(), list(results)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            if value not in known:
                stack += value.args
    return sorted(seen, key=lambda value: value.serial)


# Leaves


def parameter(shape: Shape, dtype: str, tracked: bool = False) -> Expr:
    """A contiguous tensor that is passed at run time."""
    value = Expr("input", (), shape, dtype)
    value.tracked = tracked and dtype in FLOATS
    return value


def const(number: Any, dtype: str, shape: Shape = ()) -> Expr:
    if isinstance(number, Sym):
        wide = "float64" if isinstance(number.hint, float) else "int64"
        return broadcast(cast(Expr("scalar", (), (), wide, number), dtype), shape)
    require(isinstance(number, int | float | np.bool_ | np.integer | np.floating))
    if dtype.startswith("int"):
        require(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return Expr("const", (), shape, dtype, np.dtype(dtype).type(number).item())


def single(number: float) -> float:
    """An attribute, rounded as Paddle does to hold it in a float32."""
    require(isinstance(number, int | float))
    return float(const(number, "float32").attr)


def iota(shape: Shape, axis: int) -> Expr:
    """Each element's position along an axis."""
    steps = tuple(int(dim == axis % len(shape)) for dim in range(len(shape)))
    return Expr("iota", (), shape, "int64", (0, steps))


def size(number: Any, dtype: str, shape: Shape = ()) -> Expr:
    """Like `const`, but kept out of the code, so that layers of all sizes share their kernels."""
    return cast(Expr("iota", (), shape, "int64", (number, (0,) * len(shape))), dtype)


def array(data: np.ndarray) -> Expr:
    if data.size == 1:
        return const(data.item(), data.dtype.name, data.shape)
    return Expr("array", (), data.shape, data.dtype.name, data.tobytes())


# Pointwise


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)[::-1]


def pointwise(op: str, *operands: Operand) -> Expr:
    """Numbers take the dtype of the last tensor. All operands are broadcast."""
    tensors = [operand for operand in operands if isinstance(operand, Expr)]
    dtype, shape = tensors[-1].dtype, broadcast_shapes(*(tensor.shape for tensor in tensors))
    args = [
        broadcast(x, shape) if isinstance(x, Expr) else const(x, dtype, shape) for x in operands
    ]
    require(all(arg.dtype == dtype for arg in args[op == "where" :]))
    return Expr(op, args, shape, "bool" if op in COMPARISONS else dtype)


def _function(op: str) -> Callable[..., Expr]:
    return lambda *operands: pointwise(op, *operands)


exp, log, tanh, sqrt, sigmoid = map(_function, "exp log tanh sqrt sigmoid".split())
where, maximum, minimum, absolute = map(_function, "where maximum minimum abs".split())


def cast(x: Expr, dtype: str) -> Expr:
    return x if x.dtype == dtype else Expr("cast", (x,), x.shape, dtype)


def copy(x: Expr) -> Expr:
    return Expr("copy", (x,), x.shape, x.dtype)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """NaN stays NaN, and a zero keeps its sign."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def masked(x: Expr, keep: Expr) -> Expr:
    """The product with a mask, which unlike `where` lets NaN through, as Paddle's gradients do."""
    return x * cast(keep, x.dtype)


# Views


def broadcast(x: Expr, shape: Shape) -> Expr:
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    if all(old != 1 or new == 1 for old, new in zip(x.shape, shape)):
        return x
    return _view("expand", x.args[0] if x.op == "expand" else x, shape)


def permute(x: Expr, order: Sequence[int]) -> Expr:
    order = [axis % x.rank for axis in order]
    if x.op == "permute":
        x, order = x.args[0], [x.attr[axis] for axis in order]
    if order == sorted(order):
        return x
    return _view("permute", x, [x.shape[axis] for axis in order], tuple(order))


def transposed(x: Expr) -> Expr:
    return permute(x, [*range(x.rank - 2), -1, -2])


def move_axis(x: Expr, source: int, target: int) -> Expr:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return permute(x, order)


class Box(NamedTuple):
    """Where a part lies in a tensor: element i of an axis is at `start + i * step`."""

    starts: tuple[Any, ...]
    steps: tuple[int, ...]

    @classmethod
    def along(cls, rank: int, axis: int = 0, start: Any = 0, step: int = 1) -> Box:
        starts = tuple(start if dim == axis else 0 for dim in range(rank))
        return cls(starts, tuple(step if dim == axis else 1 for dim in range(rank)))


def take(x: Expr, box: Box, shape: Shape) -> Expr:
    if tuple(shape) == x.shape and box == Box.along(x.rank):
        return x
    return _view("slice", x, shape, box)


def resized(shape: Shape, axis: int, *lengths: Any) -> Shape:
    """The shape with one axis replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def narrow(x: Expr, axis: int, start: Any, length: Any, step: int = 1) -> Expr:
    return take(x, Box.along(x.rank, axis % x.rank, start, step), resized(x.shape, axis, length))


def reshape(x: Expr, shape: Sequence[Any]) -> Expr:
    """A `split`, which is a view of any value, or a `merge`, which depends on the layout.

    The attribute pairs groups of old axes with groups of new ones, leaving out those of size 1.
    """
    if x.op in ("split", "merge"):
        x = x.args[0]
    if tuple(shape) == x.shape:
        return x
    old, new = ([axis for axis, n in enumerate(each) if n != 1] for each in (x.shape, shape))
    groups: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
    while old and new and x.shape[old[-1]] == shape[new[-1]]:
        groups.append(((old.pop(),), (new.pop(),)))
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
        groups.append((tuple(old[:i]), tuple(new[:j])))
        old, new = old[i:], new[j:]
    op = "split" if all(len(olds) == 1 for olds, _ in groups) else "merge"
    return _view(op, x, shape, tuple(groups))


def _view(op: str, x: Expr, shape: Iterable[Any], attr: Any = None) -> Expr:
    if x.op == "const":
        return Expr("const", (), shape, x.dtype, x.attr)
    return Expr(op, (x,), shape, x.dtype, attr)


def viewed(x: Expr) -> Expr:
    """The value under any views."""
    while x.op in VIEWS:
        x = x.args[0]
    return x


# Reductions and indexing

_LONG_SUM = 2048


def reduce(op: str, x: Expr, axes: Iterable[int]) -> Expr:
    axes = tuple(sorted({axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1}))
    if not axes:
        return x
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    terms = math.prod(x.shape[axis] for axis in axes)
    if op == "sum" and x.dtype == "float32" and (isinstance(terms, Sym) or terms > _LONG_SUM):
        return cast(Expr(op, (cast(x, "float64"),), shape, "float64", axes), x.dtype)
    return Expr(op, (x,), shape, x.dtype, axes)


def mean(x: Expr, axes: Sequence[int]) -> Expr:
    total = reduce("sum", x, axes)
    return (
        x if total is x else total / size(math.prod(x.shape[a] for a in axes), x.dtype, total.shape)
    )


def assemble(shape: Shape, parts: Sequence[tuple[Expr, Box]], mode: str) -> Expr:
    """A tensor made of parts, which are "disjoint" and cover it, or of which the first is whole
    and the others are written "over" it or "add" to it."""
    values, boxes = zip(*parts)
    return Expr("assemble", values, shape, values[0].dtype, (boxes, mode))


def concat(xs: Sequence[Expr], axis: int) -> Expr:
    axis, parts, length = axis % xs[0].rank, [], 0
    for x in xs:
        if x.shape[axis] != 0:
            parts.append((x, Box.along(x.rank, axis, length)))
            length += x.shape[axis]
    if len(parts) == 1:
        return parts[0][0]
    return assemble(resized(xs[0].shape, axis, length), parts, "disjoint")


def overwrite(x: Expr, part: Expr, box: Box) -> Expr:
    return assemble(x.shape, [(x, Box.along(x.rank)), (part, box)], "over")


def gather(x: Expr, index: Expr, axis: int) -> Expr:
    """Like `take_along_axis`, with broadcasting. An index out of range is clamped."""
    others = broadcast_shapes(resized(x.shape, axis, 1), resized(index.shape, axis, 1))
    x = broadcast(x, resized(others, axis, x.shape[axis]))
    index = broadcast(cast(index, "int64"), resized(others, axis, index.shape[axis]))
    return Expr("gather", (x, index), index.shape, x.dtype, axis % x.rank)


def matmul(a: Expr, b: Expr) -> Expr:
    """`b` is one matrix, or has the batch of `a`."""
    return Expr("matmul", (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


# Markers


def detach(x: Expr) -> Expr:
    if x.tracked:
        x = Expr("detach", (x,), x.shape, x.dtype)
        x.tracked = False
    return x


def custom(
    result: Expr,
    inputs: Sequence[Expr],
    gradient: Callable[[Expr], Sequence[Expr]],
    tag: object = None,
) -> Expr:
    """A composite with its own gradient rule. Patterns know it by `tag`."""
    return Expr("custom", (result, *inputs), result.shape, result.dtype, (gradient, tag))


def checked(x: Expr, bad: Expr) -> Expr:
    """`x`, and the program fails if any of `bad` is true, whether or not `x` is used."""
    check = Expr("check", (reduce("max", bad, range(bad.rank)),), (), "bool")
    return Expr("checked", (x, check), x.shape, x.dtype)
