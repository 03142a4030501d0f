"""Gradients that can be differentiated again, for `create_graph=True`.

Such a gradient is an ordinary function of the inputs and the result's gradient. It saves nothing,
and gets a bridge of its own. Each order is compiled when it is first run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from sotjit.backends import autograd
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import boundary, passes
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Sym
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.passes.simplify import simplest


@dataclass(frozen=True)
class HigherOrders:
    """Compiles the gradients of one segment. `places` number the values that they may read."""

    symbols: Sequence[Sym]
    target: Target

    def _plain(self, seed: Expr, results: Sequence[Expr], places: Mapping[Expr, int]) -> Backward:
        read = [value for value in p.reachable(results, places, p.meaning) if value in places]
        outputs = simplest(results, places)
        passes.check_values(outputs, {seed, *read}, "simplify")
        built = boundary.build([seed, *read], outputs, self.symbols, self.target, saved=())
        return Backward(load(built.executable), [places[value] for value in read])

    def differentiable(
        self, seed: Expr, results: Sequence[Expr], places: Mapping[Expr, int]
    ) -> Backward:
        read = [value for value in p.reachable(results, places) if value in places]
        inner = {value: k for k, value in enumerate([seed, *read])}
        function, used = self._plain(seed, results, {value: inner[value] for value in read})
        bridges = [
            self._bridge(result, len(inner) + k, inner)
            for k, result in enumerate(results)
            if result.tracked
        ]

        def run(*args: Any) -> list[Any]:
            tensors, numbers = args[: len(inner)], args[len(inner) :]
            made = function(tensors[0], *(tensors[k] for k in used), *numbers)
            with paddle.enable_grad():
                return autograd.attach(bridges, [*tensors, *made], numbers)[len(inner) :]

        return Backward(run, [places[value] for value in read])

    def _bridge(self, result: Expr, place: int, places: Mapping[Expr, int]) -> Bridge:
        sources = [value for value in autodiff.tape_of(result) if value in places]

        def backward(compiler: Callable[..., Backward]) -> Backward:
            seed = p.parameter(result.shape, result.dtype, tracked=True)
            found = autodiff.differentiate(result, seed)
            return compiler(seed, [found[value] for value in sources], places)

        upstream = [places[value] for value in sources]
        compilers = self._plain, self.differentiable
        orders = (functools.cache(functools.partial(backward, each)) for each in compilers)
        return Bridge(place, upstream, (), places.values(), *orders)
