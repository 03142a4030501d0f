"""Estimates how long a call takes in eager, and how long it would take to compile.

The estimates use shapes and never a clock, so that a script switches to compiled code at the same
call in every run, and its results repeat. The rates are rough, and those of one x86 core.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import paddle

from sotjit.paddle_compat.layers import optimized_parameters, own_parameters

# In seconds.
_LAYER, _ELEMENT, _WEIGHT, _MULTIPLY_ADD = 20e-6, 3e-9, 0.4e-9, 0.14e-9
_UPDATE, _UPDATED_ELEMENT = 25e-6, 2e-9
_COMPILED_CALL = 40e-6  # A call that takes no longer than this gains nothing.
_ANY_GRAPH, _COMPILED_LAYER, _COMPILED_UPDATE = 0.3, 4e-3, 3e-3
_WITH_BACKWARD, _COMPILED_BACKWARD = 3, 2  # As factors.


@dataclass(frozen=True)
class Cost:
    eager: float = 0.0  # The seconds that a compiled call can save, at most.
    compile: float = math.inf


class Meter:
    """Estimates the cost of one eager call, by adding up the Layers that run in it."""

    def __init__(self) -> None:
        self.layers, self.seconds, self.trains = 0, 0.0, False

    def add(self, layer: Any, args: tuple[Any, ...], result: Any) -> None:
        self.layers += 1
        seconds = _LAYER
        while type(result) in (tuple, list) and result:
            result = result[0]
        if is_tensor(result):
            shape = result.shape
            seconds += _ELEMENT * math.prod(shape)
            # A Layer that is given indices reads only some rows of its table.
            if shape[1:] and args and is_tensor(args[0]) and args[0].is_floating_point():
                seconds += sum(_of_product(x.shape, shape) for x in _matrices(layer))
            if not result.stop_gradient:
                self.trains, seconds = True, seconds * _WITH_BACKWARD
        self.seconds += seconds

    def cost(self) -> Cost:
        forward = _ANY_GRAPH + _COMPILED_LAYER * self.layers
        saved = max(self.seconds - _COMPILED_CALL, 0)
        return Cost(saved, forward * (_COMPILED_BACKWARD if self.trains else 1))


def of_step(optimizer: Any) -> Cost:
    """The estimated cost of an optimizer's step. Invalid parameters are left for that to reject."""
    listed = optimized_parameters(optimizer)
    groups = (x.get("params", ()) if isinstance(x, dict) else [x] for x in listed)
    tensors = (x for group in groups for x in group if is_tensor(x))
    sizes = [math.prod(x.shape) for x in tensors if not x.stop_gradient]
    seconds = _UPDATE * len(sizes) + _UPDATED_ELEMENT * sum(sizes)
    return Cost(max(seconds - _COMPILED_CALL, 0), _ANY_GRAPH + _COMPILED_UPDATE * len(sizes))


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), paddle.Tensor)


def _matrices(layer: Any) -> list[Any]:
    return [x for x in own_parameters(layer).values() if x is not None and x.ndim > 1]


def _of_product(weight: list[int], result: list[int]) -> float:
    """The estimated seconds of a matmul or convolution, from its weight's and result's shapes."""
    rows = math.prod(result) / max(result[1 if len(weight) > 2 else -1], 1)
    return math.prod(weight) * (_WEIGHT + _MULTIPLY_ADD * rows)
