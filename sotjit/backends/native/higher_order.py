"""Gradients that can be differentiated again, for `create_graph=True`.

Such a gradient is an ordinary function of the inputs and the result's gradient. It saves nothing,
and gets a bridge of its own. Each order is compiled when it is first run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from sotjit.backends import autograd
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import boundary
from sotjit.graph.sizes import Sym
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.passes.simplify import meanings, simplify


def _plain(
    seed: Expr, results: Sequence[Expr], places: Mapping[Expr, int], symbols: Sequence[Sym]
) -> Backward:
    read = [value for value in meanings(results, places) if value in places]
    final = simplify(results, places)
    built = boundary.build([seed, *read], [final[x] for x in results], symbols, saved={})
    return Backward(built.program.function(), [places[value] for value in read])


def differentiable(
    seed: Expr, results: Sequence[Expr], places: Mapping[Expr, int], symbols: Sequence[Sym]
) -> Backward:
    """`places` numbers the inputs and cuts that the results may depend on."""
    read = [value for value in p.reachable(results, places) if value in places]
    inner = {value: k for k, value in enumerate([seed, *read])}
    function, used = _plain(seed, results, {value: inner[value] for value in read}, symbols)
    bridges = [
        _bridge(result, len(inner) + k, inner, symbols)
        for k, result in enumerate(results)
        if result.tracked
    ]

    def run(*args: Any) -> list[Any]:
        tensors, numbers = args[: len(inner)], args[len(inner) :]
        made = function(tensors[0], *(tensors[k] for k in used), *numbers)
        with paddle.enable_grad():
            return autograd.attach(bridges, [*tensors, *made], numbers)[len(inner) :]

    return Backward(run, [places[value] for value in read])


def _bridge(result: Expr, place: int, places: Mapping[Expr, int], symbols: Sequence[Sym]) -> Bridge:
    sources = [value for value in autodiff.tape_of(result) if value in places]

    def backward(compiler: Callable[..., Backward]) -> Backward:
        seed = p.parameter(result.shape, result.dtype, tracked=True)
        found = autodiff.differentiate(result, seed)
        return compiler(seed, [found[value] for value in sources], places, symbols)

    upstream = [places[value] for value in sources]
    orders = (
        functools.cache(functools.partial(backward, each)) for each in (_plain, differentiable)
    )
    return Bridge(place, upstream, (), *orders)
