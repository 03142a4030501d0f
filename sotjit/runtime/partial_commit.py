"""Raises an interrupt inside the `try` block of a graph that cannot be taken back.

    try:
        train_step(); steps[0] += 1
    except KeyboardInterrupt:
        save()
    log.append("done")

The weights have been updated, and no Python effect has been committed yet. So the code is traced
again from the same state, up to the end of the block. That fragment takes the results that the
graph has already given, counts the step, and raises. A warm call pays for none of this.
"""

from __future__ import annotations

import functools
from typing import Any

from sotjit.codegen.fragment import FragmentWriter
from sotjit.directives.graph_breaks import Break, Resumption
from sotjit.graph.ir import Node
from sotjit.guards.dynamic_shapes import Retrace
from sotjit.host._signals import defer
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame_state import prepare_to_unwind, suspend
from sotjit.opcodes import HANDLERS
from sotjit.runtime.tracing import EntryPoint, owned_by, shapes_for, trace
from sotjit.values.base import Raised
from sotjit.values.lifetimes import Owned
from sotjit.values.symbolic_lists import Unroll


class PartialCommit:
    def __init__(self, entry_point: EntryPoint, writer: FragmentWriter, name: str) -> None:
        assert writer.graph
        self.entry_point, self.name, self.entry = entry_point, name, writer.t.entry
        self.history, self.nodes = entry_point.history.copy(), _signatures(writer.t.recorder.nodes)
        self.exits = [
            (each.instruction_count, each.instruction, each.nodes) for each in writer.exits
        ]
        self.outputs = [var.name for var in writer.graph.outputs]
        self.numbers = {var.name for var in writer.graph.numbers}

    def __call__(self, state: list[Any], error: BaseException, *results: Any) -> Any:
        """The (resume, state) that raises the interrupt inside its `try` block.

        If there is none, this returns None, and the interrupt is raised after the whole fragment.
        """
        known, owned = dict(zip(self.outputs, results)), owned_by(self.entry_point, state)
        for each in self.exits:
            try:
                outcome = self._up_to(*each, state, owned, known)
            except (Break, Raised, Retrace, Unroll):
                continue  # Some value there cannot be built.
            if type(outcome) is tuple:
                return outcome[0], [*outcome[1], error]
        defer(error)
        return None

    def _up_to(
        self,
        stop: int,
        instruction: int,
        nodes: int,
        state: list[Any],
        owned: Owned,
        known: dict[str, Any],
    ) -> Any:
        entry_point = self.entry_point
        shapes = shapes_for(entry_point, self.history.copy())
        t = Interpreter(HANDLERS, shapes, {}, self.entry, stop, entry_point.options, memoises=False)
        if (
            trace(t, entry_point, state, owned)
            or _signatures(t.recorder.nodes) != self.nodes[:nodes]
        ):
            return None
        if (stop, instruction) not in (
            (each.instruction_count, each.instruction) for each in t.block_exits
        ):
            return None
        prepare_to_unwind(t, instruction)
        positions, values = suspend(t)
        writer = FragmentWriter(t, values)
        if not writer.graph or any(var.name not in known for var in writer.graph.outputs):
            return None
        if any(
            var.name in self.numbers for var in {*writer.graph.outputs} - {*writer.graph.numbers}
        ):
            return None
        given = [known[var.name] for var in writer.graph.outputs]
        resume = entry_point.resume_at(positions, False, Resumption.RAISE)
        plain = functools.partial(
            entry_point.resume_at, entry_point.positions, False, Resumption.REST
        )
        return writer.finish(lambda *_: given, resume, plain, self.name).run(state)


def _signatures(nodes: list[Node]) -> list[str]:
    """A text for each node, to check that two traces have the same ops and tensor names."""
    return [f"{node.outputs}{node.name}{node.inputs}" for node in nodes]
