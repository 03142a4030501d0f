"""Subscripts, gathers and scatters: ops that read or write elements by index."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from sotjit.graph.dtypes import DTYPES, FLOATS, HALVES, INTEGERS, NUMBERS, STORED
from sotjit.graph.ir import Meta, Node, Var, leaves
from sotjit.graph.ops.registry import op, op_without_rule
from sotjit.graph.ops.shape_env import (
    ShapeEnv,
    axis_of,
    dtype_name,
    replaced,
    require,
    shape_of,
    shaped,
)
from sotjit.graph.schema import Params, View, Writes
from sotjit.graph.sizes import Number, Shape, Size, hint

Key: TypeAlias = Size | slice | EllipsisType | Meta | np.ndarray | None

checks_indices = functools.partial(op, fallible=True, saves="")

op_without_rule(
    """ctc_align distribute_fpn_proposals generate_proposals int_bincount lstsq
    masked_select restrict_nonzero unique unique_consecutive viterbi_decode""",
    sized_by_data=True,
)


@op("nonzero", DTYPES, gradient="", fallible=True, sized_by_data=True, static=False)
def nonzero(env: ShapeEnv, x: Meta) -> Meta:
    require(x.shape)
    return shaped(x, (None, len(x.shape)), "int64")


def slice_length(
    env: ShapeEnv, size: Size, start: Size | None, stop: Size | None, step: Size | None
) -> Size:
    require(all(end is None or type(hint(end)) is int for end in (start, stop, step)))
    step = 1 if step is None else env.specialise(step)
    require(step != 0)
    if step < 0:
        if start is None and stop is None:
            return (size - step - 1) // -step
        env.expect(False)  # Paddle has rules of its own for the ends.
        ends = (None if end is None else env.specialise(end) for end in (start, stop, step))
        return len(range(*slice(*ends).indices(env.specialise(size))))

    def clamp(end: Size) -> Size:
        if env.holds("lt", end, 0):
            return end + size if env.holds("ge", end + size, 0) else 0
        return end if env.holds("le", end, size) else size

    span = (size if stop is None else clamp(stop)) - (0 if start is None else clamp(start))
    return (span + step - 1) // step if env.holds("gt", span, 0) else 0


def _index_shape(env: ShapeEnv, key: Meta | np.ndarray) -> Shape:
    require(str(key.dtype).startswith("int"))
    env.expect(isinstance(key, Meta) and key.dtype in INTEGERS and key.shape)
    return key.shape


def keeps_order(keys: Sequence[Any]) -> bool:
    """Whether a subscript only cuts off the ends of axes, and so may take the whole tensor."""
    return all(key is ... or (isinstance(key, slice) and key.step in (None, 1)) for key in keys)


def _takes_all(env: ShapeEnv, x: Meta, index: list[Key], shape: list[Size]) -> bool:
    return keeps_order(index) and all(env.holds("eq", *sizes) for sizes in zip(shape, x.shape))


def _taken(x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    return np.take(x, index.astype(int), axis)


def keys_of(node: Node) -> tuple[Any, ...]:
    """The keys between the brackets of a `getitem` or `setitem` node. Other nodes have none."""
    index = node.params["index"] if node.op.subscripts and node.params else ()
    return index if isinstance(index, tuple) else (index,)


def leading_numbers(keys: Sequence[Any]) -> tuple[Size, ...]:
    """The integer keys with which a subscript starts, as `(0, 1)` in `x[0, 1, :, 2]`."""
    return tuple(itertools.takewhile(lambda key: type(hint(key)) is int, keys))


def _by_tensors(p: Params) -> dict[str, bool]:
    tensors = [leaf for leaf in leaves(p["index"]) if isinstance(leaf, Var)]
    masks = any(var.meta.dtype == "bool" for var in tensors)
    return {"fallible": True, "sized_by_data": masks} if tensors else {}


@op(
    "getitem",
    STORED,
    subscripts=True,
    view=View.STRIDED,
    saves="",
    gradient="x",
    formula=lambda x, index: x[index],
    overrides=_by_tensors,
)
def getitem(env: ShapeEnv, x: Meta, index: list[Key]) -> Meta:
    taken = sum(key is not None and key is not ... for key in index)
    require(taken <= len(x.shape) and sum(key is ... for key in index) <= 1)
    sizes, result, positions, arrays = list(x.shape), list[Size](), [], []
    for key in index:
        if key is None:
            result.append(1)
        elif key is ...:
            result += [sizes.pop(0) for _ in range(len(x.shape) - taken)]
        elif isinstance(key, slice):
            result.append(slice_length(env, sizes.pop(0), key.start, key.stop, key.step))
        elif isinstance(key, Meta | np.ndarray):
            sizes.pop(0)
            arrays.append(_index_shape(env, key))
            positions += [len(result)] if arrays[-1] else []
        else:
            size = sizes.pop(0)
            require(env.holds("lt", key, size) and env.holds("ge", key + size, 0))
            env.holds("lt", key, 0)  # Then the lowering needs no test of the sign.
    others = index[len(leading_numbers(index)) :]
    env.expect(not arrays or all(isinstance(key, Meta | slice | EllipsisType) for key in others))
    env.expect(not arrays or x.dtype in DTYPES)
    if not (x.stop_gradient or env.grad_enabled) and _takes_all(env, x, index, result + sizes):
        env.requires_grad = True  # Eager returns an alias, which keeps `stop_gradient`.
    at = positions[0] if len(set(positions)) == 1 else 0
    return shaped(x, (*result[:at], *env.broadcast((), *arrays), *result[at:], *sizes))


@op(
    "setitem",
    STORED,
    subscripts=True,
    inplace_update="over",
    writes=Writes.CONTENTS,
    saves="value",
    gradient="x value",
    overrides=lambda p: {"fallible": bool(_by_tensors(p))},
)
def setitem(
    env: ShapeEnv, x: Meta, index: list[Key], value: Meta | Number | bool | complex
) -> Meta:
    if any(isinstance(key, Meta) and key.dtype == "bool" for key in index):
        env.expect(_is_masked_fill(env, x, index, value))
        return x
    part = getitem(env, x._replace(stop_gradient=True), index)
    env.broadcast_to(shape_of(value), (1,) * len(shape_of(value)[len(part.shape) :]) + part.shape)
    env.expect(x.shape and 0 not in part.shape and len(shape_of(value)) <= len(part.shape))
    env.expect(value.dtype == x.dtype if isinstance(value, Meta) else x.dtype in NUMBERS)
    # Paddle misplaces new axes when it matches them with a tensor's, forward and backward.
    require(not shape_of(value) or all(key is not None for key in index))
    return x


def _is_masked_fill(env: ShapeEnv, x: Meta, index: list[Key], value: object) -> bool:
    """Whether a `setitem` has the form `x[mask] = number`, with no other key.

    With other keys beside the mask, Paddle departs from NumPy.
    """
    mask, *others = index
    if others or isinstance(value, Meta) or not isinstance(mask, Meta) or x.dtype not in NUMBERS:
        return False
    sizes = zip(x.shape, mask.shape)
    return 0 < len(mask.shape) <= len(x.shape) and all(env.holds("eq", *pair) for pair in sizes)


@checks_indices("gather", DTYPES, gradient="x", formula=_taken)
@checks_indices("index_select", NUMBERS, gradient="x", formula=_taken)
def gather(env: ShapeEnv, x: Meta, index: Meta, axis: int) -> Meta:
    env.expect_index(index)
    env.expect(len(index.shape) == 1)
    require(index.shape[1:] in ((), (1,)))
    return shaped(x, replaced(x.shape, axis, *index.shape[:1]))


@checks_indices("gather_nd", DTYPES, gradient="x")
def gather_nd(env: ShapeEnv, x: Meta, index: Meta) -> Meta:
    env.expect_index(index)
    require(index.shape and (depth := env.specialise(index.shape[-1])) <= len(x.shape))
    return shaped(x, (*index.shape[:-1], *x.shape[depth:]))


@checks_indices("index_sample", NUMBERS, gradient="x")
def index_sample(env: ShapeEnv, x: Meta, index: Meta) -> Meta:
    env.expect_index(index)
    require(len(x.shape) == len(index.shape) == 2)
    return shaped(x, (env.same(x.shape[0], index.shape[0]), index.shape[1]))


@checks_indices("take_along_axis", NUMBERS, gradient="x", saves="inputs")
def take_along_axis(env: ShapeEnv, x: Meta, index: Meta, axis: int) -> Meta:
    env.expect_index(index)
    require(len(x.shape) == len(index.shape))
    for size, wanted in zip(replaced(x.shape, axis), replaced(index.shape, axis)):
        require(env.holds("eq", wanted, size) or env.holds("lt", wanted, size))
    return shaped(x, index.shape)


scatters = functools.partial(op, fallible=True, saves="inputs output", static=False)


@scatters("put_along_axis", NUMBERS, gradient="x value")
def put_along_axis(
    env: ShapeEnv, x: Meta, index: Meta, value: Meta, axis: int, reduce: str, include_self: bool
) -> Meta:
    env.expect_alike(x, value)
    take_along_axis(env, x, index, axis)
    return x


@scatters("scatter", NUMBERS, gradient="x updates", saves="", inplace_update="over")
def scatter(env: ShapeEnv, x: Meta, index: Meta, updates: Meta, overwrite: bool) -> Meta:
    env.expect_alike(x, updates)
    env.expect_index(index)
    require(x.shape and index.shape[1:] in ((), (1,)))
    env.same_shape(updates.shape, (*index.shape[:1], *x.shape[1:]))
    return x


@scatters("scatter_nd_add", NUMBERS, gradient="x updates", saves="")
def scatter_nd_add(env: ShapeEnv, x: Meta, index: Meta, updates: Meta) -> Meta:
    env.expect_alike(x, updates)
    env.expect(updates.shape)
    env.same_shape(updates.shape, gather_nd(env, x, index).shape)
    return x


@scatters("index_add", NUMBERS, gradient="x value", saves="")
def index_add(env: ShapeEnv, x: Meta, index: Meta, value: Meta, axis: int) -> Meta:
    env.expect_alike(x, value)
    require(len(index.shape) == 1)
    env.same_shape(value.shape, gather(env, x, index, axis).shape)
    return x


@scatters(
    "index_put",
    DTYPES,
    keywords="",
    gradient="x value",
    saves="",
    overrides=lambda p: {"inplace_update": "add" if p["accumulate"] else "over"},
)
def index_put(
    env: ShapeEnv, x: Meta, indices: list[Meta], value: Meta, accumulate: bool = False
) -> Meta:
    require(indices)
    if indices[0].dtype == "bool" and value.shape in ((), (1,)):  # It fills with one number.
        env.expect(value.dtype == x.dtype and value.stop_gradient and not accumulate)
        return setitem(env, x, [*indices], 0)
    setitem(env, x, [*indices], value)
    return x


@op(
    "bincount",
    INTEGERS,
    gradient="",
    saves="",
    fallible=True,
    sized_by_data=True,
    static=False,
    measure=lambda x, minlength: [max(int(x.numpy().max()) + 1, minlength)],
)
def bincount(env: ShapeEnv, x: Meta, weights: Meta | None, minlength: Size) -> Meta:
    require(len(x.shape) == 1 and env.holds("ge", minlength, 0))
    if weights is None:
        return shaped(x, (None,), "int64")
    env.same_shape(x.shape, weights.shape)
    env.expect(weights.dtype in FLOATS)
    return shaped(weights, (None,))


@checks_indices(
    "repeat_interleave_with_tensor_index",
    NUMBERS,
    gradient="x",
    saves="inputs",
    static=False,
    measure=lambda repeats: [int(repeats.numpy().sum())],
    overrides=lambda p: {"sized_by_data": p["output_size"] == -1},
)
def repeat_by_tensor(env: ShapeEnv, x: Meta, repeats: Meta, axis: int, output_size: Size) -> Meta:
    env.expect_index(repeats)
    env.same_shape(repeats.shape, (x.shape[axis_of(axis, len(x.shape))],))
    require(output_size == -1 or env.holds("gt", output_size, 0))
    axis %= len(x.shape)
    length = None if output_size == -1 else output_size
    return shaped(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def _sparse_if_asked(p: Params) -> dict[str, bool]:
    return {"sparse_gradient": bool(p["sparse"])}


@checks_indices("embedding", INTEGERS, gradient="weight", overrides=_sparse_if_asked)
def embedding(env: ShapeEnv, x: Meta, weight: Meta, padding_idx: int, sparse: bool) -> Meta:
    require(len(weight.shape) == 2)
    env.expect(weight.dtype in (*FLOATS, *HALVES))
    return shaped(weight, (*x.shape, weight.shape[1]))


@checks_indices("one_hot", INTEGERS, gradient="")
def one_hot(env: ShapeEnv, x: Meta, num_classes: Size) -> Meta:
    require(env.holds("gt", num_classes, 0))
    return shaped(x, (*x.shape, num_classes), "float32")


def _up_to_the_longest(p: Params) -> dict[str, bool]:
    return {"sized_by_data": not (type(hint(p["maxlen"])) is int and hint(p["maxlen"]) > 0)}


@op("sequence_mask", INTEGERS, gradient="", overrides=_up_to_the_longest)
def sequence_mask(env: ShapeEnv, x: Meta, maxlen: Size | None, dtype: object) -> Meta:
    require(maxlen is not None and env.holds("gt", maxlen, 0))
    env.expect(dtype_name(dtype) in DTYPES)
    return shaped(x, (*x.shape, maxlen), dtype_name(dtype))
