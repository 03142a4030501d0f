"""The reference backend: replays a graph's calls one by one, as generated Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from sotjit.backends import call_times
from sotjit.backends.private_leaves import with_private_leaves
from sotjit.graph import sizes, tapes
from sotjit.graph.data_sizes import CheckFailed
from sotjit.graph.ir import Compiled, Graph, Node, Var, leaves
from sotjit.host._signals import abort_if_interrupted
from sotjit.paddle_compat.autograd.bridge import with_freed_history
from sotjit.paddle_compat.framework import set_grad_enabled


class ReplayWriter:
    """Writes the source of a function that makes nodes' eager calls. Other backends add lines."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {**sizes.NAMESPACE, "leaves": leaves}
        self.namespace["abort_if_interrupted"] = abort_if_interrupted
        self.grad_enabled = graph.grad_enabled
        self.switches_grad = False

    def constant(self, value: object) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def spell(self, arg: Any) -> str:
        """Return Python source for an argument of a node."""
        if isinstance(arg, Var | sizes.Sym) or arg is None or type(arg) in (bool, int, str):
            return repr(arg)
        if isinstance(arg, list | tuple):
            items = "".join(f"{self.spell(item)}, " for item in arg)
            return f"[{items}]" if isinstance(arg, list) else f"({items})"
        if isinstance(arg, slice):
            return f"slice{self.spell((arg.start, arg.stop, arg.step))}"
        return self.constant(arg)

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self.grad_enabled:
            self.grad_enabled, self.switches_grad = enabled, True
            self.lines.append(f"{self.constant(set_grad_enabled)}({enabled})")

    def call(self, node: Node) -> None:
        self.set_grad_enabled(node.grad_enabled)
        words = [*map(self.spell, node.args)]
        words += [f"{key}={self.spell(value)}" for key, value in node.kwargs.items()]
        call_times.note_call(self.namespace, function := self.constant(node.target), node)
        call = f"{function}({', '.join(words)})"
        names = [repr(var) if var else "_" for var in node.outputs]
        if not names:
            self.lines.append(call)
        elif len(names) == 1:  # Either a tensor or a list of one.
            self.lines.append(f"{names[0]} = {call}")
            self.lines.append(f"if type({names[0]}) in (list, tuple): {names[0]}, = {names[0]}")
        else:
            self.lines.append(f"[{', '.join(names)}] = leaves({call})")
        self.define_sizes(node)

    def define_sizes(self, node: Node) -> None:
        for symbol, output, axis in node.defines:
            result = node.outputs[output]
            assert result
            if not node.rule_applies:  # Nothing says that its rank is the same for all sizes.
                wrong, rank = (
                    self.constant(functools.partial(CheckFailed, symbol)),
                    len(result.meta.shape),
                )
                self.lines.append(f"if len({result}.shape) != {rank}: raise {wrong}()")
            self.lines.append(f"{symbol} = {result}.shape[{axis}]")

    def release(self, dead: Sequence[Var]) -> None:
        """Write the lines that follow a call: a check for interrupts, and `del` of dead tensors."""
        if len(self.graph.nodes) > 1:
            self.lines.append("abort_if_interrupted()")
        if dead:
            self.lines.append(f"del {', '.join(map(repr, dead))}")

    def finish(self, freed: Container[Var] = ()) -> Callable[..., Sequence[Any]]:
        """Compile and return the function. A backward pass from a `freed` output will raise."""
        graph = self.graph
        for var in (var for var in graph.outputs if var in freed and var not in graph.numbers):
            self.lines.append(f"{var} = {self.constant(with_freed_history)}({var})")
        lines = [*self.lines, f"return {self.spell(tuple(graph.outputs))}"]
        if self.switches_grad:
            restore = f"finally: {self.constant(set_grad_enabled)}({graph.grad_enabled})"
            lines = ["try:", *(f"    {line}" for line in lines), restore]
        header = f"def run({', '.join(map(repr, [*graph.inputs, *graph.symbols]))}):"
        exec(compile("\n    ".join([header, *lines]), "<sotjit graph>", "exec"), self.namespace)
        return self.namespace.pop("run")


def last_uses(graph: Graph) -> dict[Node, list[Var]]:
    """For each node, the intermediates that nothing needs after it."""
    seen, dead = {*graph.inputs, *graph.outputs}, {}
    for node in reversed(graph.nodes):
        touched = dict.fromkeys([*node.inputs, *filter(None, node.outputs)])
        dead[node] = [var for var in touched if var not in seen]
        seen.update(touched)
    return dead


def compile_graph(graph: Graph) -> Compiled:
    freed, graph = tapes.freed_results(graph.nodes), with_private_leaves(graph)
    replay, dead = ReplayWriter(graph), last_uses(graph)
    for node in graph.nodes:
        replay.call(node)
        replay.release(dead[node])
    return Compiled(replay.finish(freed))
