"""Shape rules over symbolic sizes.

A rule is needed only when a size is symbolic; otherwise the real op tells the shape. It gets an
op's canonical parameters and returns one shape, or a list for several results. It must add guards
for all that makes the call valid, since native kernels do not check. An op with no rule, or whose
rule returns None, has its sizes specialised.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from sotjit.graph.ir import Var
from sotjit.graph.sizes import Sym, hint

Shape = tuple[Any, ...]
ShapeRule = Callable[..., Any]
RULES: dict[str, ShapeRule] = {}
# The parameters that a rule may get as symbols. All others are specialised first.
SYMBOLIC_PARAMETERS = frozenset(
    """x y bias data diagonal ends index max maxlen min out_h out_w paddings repeats scale sections
    shape shifts starts value""".split()
)


class Sizes(Protocol):
    def holds(self, op: str, left: Any, right: Any) -> bool:
        """The outcome of a comparison in this call, which a guard then keeps."""

    def specialise(self, number: Any) -> Any:
        """A number's value in this call, which a guard then keeps."""

    def contents(self, var: Var) -> Any:
        """A tensor's data as an array of numbers and symbols, if that is known."""


def shape_rule(*names: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def shape_of(operand: Any) -> Shape:
    return operand.meta.shape if isinstance(operand, Var) else np.shape(hint(operand))


def same(env: Sizes, left: Any, right: Any) -> Any:
    env.holds("eq", left, right)
    return right if isinstance(left, Sym) else left


def broadcast(env: Sizes, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[axis] = size if result[axis] == 1 else same(env, result[axis], size)
    return tuple(result)


def axes_of(axis: Any, rank: int) -> list[int]:
    listed = [] if axis is None else np.ravel(axis).tolist()
    return [a % max(rank, 1) for a in listed] or list(range(rank))


def replaced(shape: Shape, axis: int, *sizes: Any) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
