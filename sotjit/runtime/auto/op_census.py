"""Estimates from samples how many distinct ops some code runs, however often it repeats them.

An op is known by the stack that calls it and by its result's width. Among `n` ops, one in `n` pairs
of samples is alike. So a model of thirty equal layers counts as one layer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from types import FrameType

import paddle

_MOST_SAMPLES, _LEAST_PAIRS = 256, 8


def call_site_key(tensor: paddle.Tensor | None, stack: Iterable[FrameType]) -> int | None:
    """A number for the op that has made a tensor. None if it is compiled anew for each repeat."""
    if tensor is not None and not tensor.stop_gradient:
        return None
    width = () if tensor is None else tuple(tensor.shape[-1:])
    return hash((width, *((id(x.f_code), x.f_lasti) for x in stack)))


class OpCensus:
    def __init__(self) -> None:
        self._seen = Counter[int]()
        self._samples = self._alike_pairs = 0

    def add(self, op: int | None) -> None:
        if self._samples < _MOST_SAMPLES:
            self._samples += 1
            if op is not None:
                self._alike_pairs += self._seen[op]
                self._seen[op] += 1

    @property
    def distinct(self) -> float:
        """The number of distinct ops, which is infinite until the samples tell."""
        if self._alike_pairs < _LEAST_PAIRS:
            return math.inf
        return math.comb(self._samples, 2) / self._alike_pairs
