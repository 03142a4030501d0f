"""A loop's backward pass under `create_graph`, whose gradients can be differentiated again.

The turns run again with eager ops, which gives each carried tensor a history. Then a compiled
*pullback* of one turn is called for each, last first. It is an ordinary segment, so its results
join Paddle's autograd, to any order. Paddle cannot do this part, as `paddle.grad` crashes if it is
called within another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import paddle

from sotjit.backends import eager, lazy_compiles
from sotjit.backends.native import passes
from sotjit.backends.native.loops.programs import LoopPrograms
from sotjit.backends.native.lowering import lower_segment
from sotjit.backends.native.partition import segments
from sotjit.backends.native.segment import Segment
from sotjit.config import Options
from sotjit.graph import tapes
from sotjit.graph.ir import Var
from sotjit.graph.loops import Loop, Tensors
from sotjit.graph.sizes import Number
from sotjit.paddle_compat.ops import c_ops


class DifferentiableBackward:
    def __init__(self, programs: LoopPrograms) -> None:
        self.programs, self.body = programs, programs.body
        self.loop = Loop(self.body, eager.compile_graph(self.body.graph()).run)
        self.pullback = functools.cache(self._compile)

    @lazy_compiles.timed()
    def _compile(self, results: tuple[int, ...]) -> tuple[Callable[..., Tensors], list[int]]:
        """The pullback from these results of a turn, and the inputs that it has gradients for."""
        graph, roots = self.body.graph(), [self.body.results[k] for k in results]
        reached = tapes.leaves_of(tapes.history_of(graph.nodes, roots), roots)
        wrt = [var for var in graph.inputs if var in reached]
        seeds = [Var(f"seed{k}", var.meta) for k, var in enumerate(roots)]
        node = tapes.gradients_node(tapes.GradientArgs(roots, [*seeds], wrt, [], True, True))
        node.outputs = (*(outputs := [Var(f"{var}_gradient", var.meta) for var in wrt]),)
        inputs, nodes = [*graph.inputs, *seeds], [*graph.nodes, node]
        graph = replace(graph, inputs=inputs, nodes=nodes, outputs=outputs)
        used = segments.used_in(graph)
        lowered = {x: segments.lower_node(x, used, False) or segments.placeholder(x) for x in nodes}
        computation = passes.run(lower_segment(graph, lowered, set(), Options()))
        compiled = Segment(graph, computation, self.programs.target, False).compile()
        return compiled.load(), [*map(inputs.index, wrt)]

    def gradients(
        self,
        seeds: Mapping[int, paddle.Tensor],
        wanted: Sequence[int],
        operands: Tensors,
        count: int,
        symbols: Sequence[Number],
    ) -> list[paddle.Tensor]:
        """The gradients of the `wanted` operands, given the `seeds` of some results."""
        carried = len(self.body.carried)
        turns = [inputs for inputs, _ in self.loop.turns(operands, count, symbols)]
        found = {k: seed for k, seed in seeds.items() if k < carried}
        rows = {k: c_ops.unbind(seed, 0) for k, seed in seeds.items() if k >= carried}
        for index in reversed(range(count)):
            given = {k: found.pop(k) for k in range(carried) if k in found}
            given |= {k: rows[k][index] for k in sorted(rows)}
            if not given:
                break
            pullback, inputs = self.pullback(tuple(given))
            for k, term in zip(inputs, pullback(*turns.pop(), *given.values(), *symbols, index)):
                found[k] = found[k] + term if k in found else term
        return [found[k] if k in found else paddle.zeros_like(operands[k]) for k in wanted]
