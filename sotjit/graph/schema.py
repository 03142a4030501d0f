"""`OpSchema`, which holds all that is known of an op. The schemas themselves are in `ops/`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Params: TypeAlias = Mapping[str, Any]


class View(enum.Enum):
    """How an op's results share memory with its first tensor argument."""

    ALIAS = "they are that tensor, down to its shape, under another name"
    STRIDED = "they share it, with strides of their own, unless another tensor picks the elements"
    RESHAPE = "they share it and are contiguous if it is, and may be copies otherwise"
    MAYBE = "they may share it"


class Writes(enum.Enum):
    """What an in-place op changes in its first argument, which it then returns."""

    CONTENTS = "its elements, and perhaps its shape and dtype"
    FLAG = "only `stop_gradient`"


class Splits(enum.Enum):
    """How an op's work can be sharded across devices."""

    POINTWISE = "along any axis of the result"
    PRODUCT = "as a matrix product of the first two operands, to which any third is added"
    RESHAPE = "along the outer part of axes that hold the same elements"
    TRANSPOSE = "along any axis, which moves by `perm`"
    REDUCTION = "along the axes that stay, and along the others if it has a `reduce_kind`"
    SOFTMAX = "along any axis but `axis`"


@dataclass(frozen=True)
class OpSchema:
    """All that is known of an op: its shape rule, views, writes, gradient and saved tensors.

    The defaults describe a pure op, which only computes new tensors from its arguments.
    """

    # The shape rule. It takes a `ShapeEnv` and then the op's own parameters.
    rule: Callable[..., Any] | None = None
    dtypes: tuple[str, ...] = ()  # The first operand's dtypes for which the rule is certain.
    # The op's keyword aliases, as in "dim=axis". None if it takes arguments by position only.
    keywords: str | None = None
    binary: bool = False  # Its two operands broadcast, and an operator may give it a number.

    view: View | None = None
    needs_strides: bool = False  # What it does depends on its argument's strides.
    returns_argument: bool = False  # It returns the same tensor object, and may replace its memory.
    writes: Writes | None = None
    # The result is the first operand with some elements overwritten ("over") or added to ("add").
    inplace_update: Literal["over", "add"] | None = None
    subscripts: bool = False  # Its parameter `index` is what stands between brackets.
    updates: str = ""  # The parameters that it changes in place and does not return.
    has_results: bool = True
    returns: int = 0  # If it has no results: how many of its operands the eager call returns.
    random: bool = False  # It draws from Paddle's generator.
    uninitialised: bool = False  # Its result's elements are arbitrary.
    fallible: bool = False  # It may raise on some data, or on some sizes that the rule accepts.
    shields: bool = False  # If it fails, later ops may be unsafe, so none may run before it.
    sized_by_data: bool = False
    # Computes those sizes from the real values of the parameters that it names, without the op.
    measure: Callable[..., Sequence[int]] | None = None
    ranked_by_sizes: bool = False  # Its sizes decide how many results and axes there are.
    takes_empty: bool = False  # Its rule is certain of empty operands too, if the result is not.
    reads_shape_only: bool = False  # It does not read the elements of its first operand.
    # Evaluates the op on arrays of integers and symbols, for constant propagation of shapes.
    formula: Callable[..., Any] | None = None

    gradient: str | None = None  # The parameters that a gradient flows to. None is all.
    # The tensors that eager saves for the backward pass: any of "inputs", "outputs", "output" for
    # the first of those, and the names of parameters.
    saves: str = "inputs"
    unsaved: str = ""  # The parameters that it does not save, although they are masks or indices.
    sparse_gradient: bool = False  # An operand's gradient is a `SelectedRows`, not a dense tensor.

    splits: Splits | None = None
    reduce_kind: Literal["sum", "mean"] | None = None
    static: bool = True  # Paddle's static graphs have an equivalent op, with all gradients.

    # Given a call's parameters, returns the fields that have other values for that call.
    overrides: Callable[[Params], Mapping[str, Any]] | None = None


NO_SCHEMA = OpSchema(fallible=True, saves="inputs output", static=False)
