"""SOTJIT_VERIFY: checks each run of a compiled graph against the eager backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.backends import eager
from sotjit.backends.selection import compile_graph
from sotjit.config import Options
from sotjit.diagnostics.comparison import Comparison, Tolerance
from sotjit.errors import InternalError
from sotjit.graph.ir import Compiled, Graph
from sotjit.graph.ops.quantization import quantize_symmetric
from sotjit.paddle_compat.tensors import shares_allocation

Run = Callable[..., Sequence[Any]]
Values = dict[str, Any]

# Rounding builds up over a whole graph.
_FULL, _HALF = Tolerance(1e-4, 1e-5, 1e-4), Tolerance(2e-2, 1e-2, 2e-2)


def verified(compiled: Compiled, graph: Graph, options: Options) -> Compiled:
    """Wrap a compiled graph so that a run raises `InternalError` if it differs from eager."""
    # A quantizer turns any rounding near a tie into a whole step.
    may_differ = lambda node: node.op.uninitialised or node.target is quantize_symmetric
    if options.rounds_weights or any(map(may_differ, graph.nodes)):
        return compiled
    check = _Check(graph, options)
    reference = eager.compile_graph(graph).run

    def run(*arguments: Any) -> Sequence[Any]:
        if check.writes_to_an_alias(arguments):
            return compiled.run(*arguments)
        before, generators = check.copies(arguments), paddle.get_rng_state()
        expected = check.trial_run(reference, graph, before, generators)
        results = compiled.run(*arguments)
        if difference := check.difference(check.named(graph, results, arguments), expected):
            raise InternalError(check.blame(before, generators, difference))
        return results

    return dataclasses.replace(compiled, run=run)


class _Check:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.tolerance = _FULL if options.precision == "fp32" else _HALF
        self.writes = any(node.writes for node in graph.nodes)

    def writes_to_an_alias(self, arguments: Sequence[Any]) -> bool:
        """Whether the graph writes in place and two inputs share memory, which copies would not."""
        tensors = arguments[: len(self.graph.inputs)] if self.writes else ()
        return any(shares_allocation(a, b) for at, a in enumerate(tensors) for b in tensors[:at])

    def copies(self, arguments: Sequence[Any]) -> Sequence[Any]:
        count = len(self.graph.inputs)
        return [*map(_copy, arguments[:count]), *arguments[count:]] if self.writes else arguments

    def named(self, graph: Graph, results: Sequence[Any], arguments: Sequence[Any]) -> Values:
        pairs = list(zip(graph.outputs, results))
        if self.writes:
            pairs += [(var, tensor.detach()) for var, tensor in zip(graph.inputs, arguments)]
        return {var.name: tensor for var, tensor in pairs}

    def trial_run(
        self, run: Run, graph: Graph, arguments: Sequence[Any], generators: Any
    ) -> Values:
        """The results of a trial run by name.

        The inputs and the random state are left unchanged.
        """
        arguments = self.copies(arguments)
        try:
            paddle.set_rng_state(generators)
            return self.named(graph, run(*arguments), arguments)
        finally:
            paddle.set_rng_state(generators)

    def difference(self, actual: Values, expected: Values) -> str | None:
        comparison = Comparison(self.tolerance)
        found = (comparison.difference(actual.get(n), expected[n], n) for n in expected)
        return next(filter(None, found), None)

    def blame(self, arguments: Sequence[Any], generators: Any, difference: str) -> str:
        """An error message that names the first node whose result differs from eager.

        It bisects over prefixes of the graph, which fuse much as the whole does.
        """
        good, bad = 0, len(self.graph.nodes)
        while bad - good > 1:
            middle = (good + bad) // 2
            prefix = self._prefix(middle)
            actual, expected = (
                self.trial_run(compiled.run, prefix, arguments, generators)
                for compiled in (compile_graph(prefix, self.options), eager.compile_graph(prefix))
            )
            if found := self.difference(actual, expected):
                bad, difference = middle, found
            else:
                good = middle
        node = self.graph.nodes[bad - 1]
        return (
            f"SOTJIT_VERIFY: the first node that differs from eager is `{node}` at "
            f"{node.filename}:{node.lineno}\n{difference}\n"
            "Please report this with the output of `sotjit info` and the function's source. "
            'Until it is fixed, use backend="eager".'
        )

    def _prefix(self, length: int) -> Graph:
        nodes, rest = self.graph.nodes[:length], self.graph.nodes[length:]
        needed = {*self.graph.outputs, *(var for node in rest for var in node.inputs)}
        outputs = [var for node in nodes for var in node.outputs if var and var in needed]
        return dataclasses.replace(self.graph, nodes=nodes, outputs=outputs)


def _copy(tensor: Any) -> Any:
    copied = tensor.detach().clone()
    copied.stop_gradient = tensor.stop_gradient
    if tensor.is_leaf:
        return copied
    with paddle.enable_grad():  # A leaf could not be written in place.
        return copied.clone()
