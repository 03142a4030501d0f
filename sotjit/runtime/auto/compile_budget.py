"""Decides when a Layer or an optimizer that nobody has decorated is worth a translation.

Nobody knows how long a script will go on, so a translation must be paid for by the calls so far:
those that it would have served have taken as long as it will, and all translations together take
at most a third of what the script's Layers and optimizers would have taken in eager.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import paddle

from sotjit.runtime.auto.cost_model import Cost, is_tensor
from sotjit.runtime.policy import DynamicAxes

_SHARE = 1 / 3
_IMPORT = 0.5  # The seconds that importing sotjit has taken already.
_MOST_KINDS = 256  # Of calls, whose costs an account remembers.


@dataclass
class Budget:
    """The estimated seconds that the whole process has spent on eager calls and on compiling."""

    eager: float = 0.0
    compiling: float = _IMPORT


class Account:
    """The estimated costs of one Layer or optimizer, and the shapes of its inputs so far."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.cost = Cost()  # Of the last call that found no fragment.
        self.missed = 0.0  # What such calls have taken since the last translation.
        self.costs: dict[Hashable, Cost] = {}
        self.shapes: dict[int | str, list[int | None]] = {}  # By argument. None has varied.

    def kind_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """The key under which a call's cost is remembered: its grad mode and its tensors' shapes.

        This also notes which sizes vary between calls.
        """
        kind: list[Hashable] = [paddle.is_grad_enabled()]
        for name, tensor in _tensors(args, kwargs).items():
            shape = tensor.shape
            kind += shape
            if (seen := self.shapes.get(name)) != shape:
                alike = seen if seen and len(seen) == len(shape) else shape
                self.shapes[name] = [n if n == old else None for n, old in zip(shape, alike)]
        return tuple(kind)

    def varying_axes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DynamicAxes:
        return {
            id(tensor): tuple(k for k, n in enumerate(self.shapes.get(name, ())) if n is None)
            for name, tensor in _tensors(args, kwargs).items()
        }

    def learn(self, kind: Hashable, cost: Cost) -> None:
        if len(self.costs) >= _MOST_KINDS:
            self.costs.clear()
        self.costs[kind] = self.cost = cost

    def can_pay(self) -> bool:
        price, budget = self.cost.compile, self.budget
        return self.missed >= price and budget.compiling + price <= _SHARE * budget.eager

    def pay(self) -> None:
        self.missed = 0.0
        self.budget.compiling += self.cost.compile


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {name: x for name, x in named if is_tensor(x)}
