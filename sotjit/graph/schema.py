"""What a record says of an op. The records themselves are in `ops/`, by family."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Params: TypeAlias = Mapping[str, Any]


class View(enum.Enum):
    """How the results share memory with the first tensor argument."""

    ALIAS = "they are that tensor, down to its shape, under another name"
    STRIDED = "they share it, with strides of their own, unless another tensor picks the elements"
    RESHAPE = "they share it and are contiguous if it is, and may be copies otherwise"
    MAYBE = "they may share it"


class Writes(enum.Enum):
    """What an in-place op changes in its first argument, which it then returns."""

    CONTENTS = "its elements, and perhaps its shape and dtype"
    FLAG = "only `stop_gradient`"


class Splits(enum.Enum):
    """How the op's work can be shared among devices."""

    POINTWISE = "along any axis of the result"
    PRODUCT = "as a matrix product of the first two operands, to which any third is added"
    RESHAPE = "along the outer part of axes that hold the same elements"
    TRANSPOSE = "along any axis, which moves by `perm`"
    REDUCTION = "along the axes that stay, and along the others if it has a `reduce_kind`"
    SOFTMAX = "along any axis but `axis`"


@dataclass(frozen=True)
class OpSchema:
    """The defaults are those of an op that only computes new tensors from its arguments."""

    # From a `ShapeEnv` and the parameters to the results. Its signature is the op's.
    rule: Callable[..., Any] | None = None
    dtypes: tuple[str, ...] = ()  # Those of the first operand for which the rule is certain.
    # None if it takes arguments by position only, or else its other names, as in "dim=axis".
    keywords: str | None = None
    binary: bool = False  # Its two operands broadcast, and an operator may give it a number.

    view: View | None = None
    needs_strides: bool = False  # What it does depends on its argument's strides.
    returns_argument: bool = False  # The very object, whose memory it may replace.
    writes: Writes | None = None
    # Its result is its first operand with some elements written "over", or with some to "add".
    inplace_update: Literal["over", "add"] | None = None
    subscripts: bool = False  # Its parameter `index` is what stands between brackets.
    updates: str = ""  # The parameters that it changes in place and does not return.
    has_results: bool = True
    returns: int = 0  # With no results: the length of the tuple of operands that it gives back.
    random: bool = False  # It draws from Paddle's generator.
    uninitialised: bool = False  # Its result's elements are arbitrary.
    fallible: bool = False  # It may raise on some data, or on some sizes that the rule accepts.
    sized_by_data: bool = False
    ranked_by_sizes: bool = False  # Its sizes decide how many results and axes there are.
    takes_empty: bool = False  # Its rule is certain of empty operands too, if the result is not.
    reads_shape_only: bool = False  # Of its first operand.
    # Its result from arrays of whole numbers and symbols, for arithmetic on shapes.
    formula: Callable[..., Any] | None = None

    gradient: str | None = None  # The parameters that a gradient flows to. None is all.
    # What eager holds for the gradient: any of "inputs", "output" and the names of parameters.
    saves: str = "inputs"

    splits: Splits | None = None
    reduce_kind: Literal["sum", "mean"] | None = None
    static: bool = True  # A static program has an op that does the same, with all gradients.

    # The facts that differ from those above for these parameters.
    overrides: Callable[[Params], Mapping[str, Any]] | None = None


NO_SCHEMA = OpSchema(fallible=True, saves="inputs output", static=False)
