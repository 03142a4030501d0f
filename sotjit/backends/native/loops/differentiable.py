"""Joins a compiled loop to Paddle's autograd, with one backward pass for all its results.

A bridge has one result, and a loop has several. So the bridge of each result only sets its seed
aside, and leads to a *hub*: the bridge of a dummy tensor, which Paddle runs after all of those.

    results -> hub -> operands

Operands that different results reach have different hubs. So a weight that only an unused result
depends on gets no gradient, as in eager.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends.native.loops.higher_orders import DifferentiableBackward
from sotjit.backends.native.loops.running import LoopRunner, Saved
from sotjit.graph.loops import Tensors
from sotjit.graph.sizes import Number
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.autograd.bridge import Backward, Bridge, Indices
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import version_of

_Seeds = dict[int, dict[int, paddle.Tensor]]  # By hub, and then by result.


class _Call(NamedTuple):
    """What one run of a loop leaves for its backward passes."""

    operands: Tensors
    versions: list[int]
    symbols: Sequence[Number]
    saved: Saved
    seeds: _Seeds


def _dummy() -> paddle.Tensor:
    return c_ops.full([1], 0.0, paddle.float32, paddle.CPUPlace())


class NativeLoop:
    """The target of a compiled `loop` node.

    For the bridges, the tensors of a call are its operands, the hubs' dummies, and its results.
    """

    def __init__(self, runner: LoopRunner, symbols: Sequence[int]) -> None:
        self.runner, self.body, self.picks = runner, runner.programs.body, symbols
        carried, drawn = len(self.body.carried), len(self.body.scanned)
        count = len(self.body.inputs) - drawn
        # The body's inputs have the draws after the carried tensors.
        self.positions = [k + drawn * (k >= carried) for k in range(count)]
        reached, read = runner.programs.reached, runner.programs.read_operands()
        groups: dict[Indices, list[int]] = {}
        for k, position in enumerate(self.positions):
            if results := tuple(result for result in reached if position in reached[result]):
                groups.setdefault(results, []).append(k)
        invariants = range(carried, count)
        checked = [k for k in invariants if self.positions[k] in read]
        self.hubs = [
            Bridge(
                hub,
                operands,
                invariants,
                functools.partial(self._hub_pass, hub, invariants),
                lambda _: checked,
            )
            for hub, operands in enumerate(groups.values(), count)
        ]
        self.results = [
            Bridge(
                count + len(groups) + k,
                [hub for hub, results in enumerate(groups, count) if k in results],
                (),
                functools.partial(_result_pass, k),
            )
            for k in reached
        ]

    def __call__(self, operands: Tensors, count: int, symbols: Sequence[Number]) -> Tensors:
        symbols = [symbols[k] for k in self.picks]
        results, saved = self.runner.run(operands, count, symbols)
        if not self.hubs:
            return results
        call = _Call(operands, [*map(version_of, operands)], symbols, saved, {})
        tensors = [*operands, *(_dummy() for _ in self.hubs), *results]
        bridge.attach(self.hubs, tensors, [call])
        bridge.attach(self.results, tensors, [call.seeds])
        return tensors[-len(results) :]

    def _hub_pass(
        self, hub: int, invariants: Sequence[int], wanted: Indices, create_graph: bool
    ) -> Backward:
        inputs = tuple(self.positions[k] for k in wanted)
        if create_graph:
            return Backward(functools.partial(self._with_history, hub, inputs), ())

        def plain(_: paddle.Tensor, *args: Any) -> Tensors:
            *operands, call = args
            seeds = call.seeds.pop(hub)
            return self.runner.gradients(seeds, inputs, operands, call.saved, call.symbols)

        return Backward(plain, invariants)

    @functools.cached_property
    def _differentiable(self) -> DifferentiableBackward:
        return DifferentiableBackward(self.runner.programs)

    def _with_history(self, hub: int, inputs: Indices, _: paddle.Tensor, call: _Call) -> Tensors:
        seeds, carried = call.seeds.pop(hub), len(self.body.carried)
        if call.versions != [*map(version_of, call.operands)]:
            raise RuntimeError("a tensor that a gradient needs was changed by an inplace operation")
        count, draws, _tape = call.saved
        operands = [*call.operands[:carried], *draws, *call.operands[carried:]]
        return self._differentiable.gradients(seeds, inputs, operands, count, call.symbols)


def _result_pass(result: int, hubs: Indices, create_graph: bool) -> Backward:
    def set_aside(seed: paddle.Tensor, seeds: _Seeds) -> Tensors:
        for hub in hubs:
            seeds.setdefault(hub, {})[result] = seed
        return [_dummy() for _ in hubs]

    return Backward(set_aside, ())
