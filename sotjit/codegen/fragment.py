"""Assembles a fragment: one function of the state that checks guards, runs a graph and has effects.

It gives None if a guard fails, (None, result) if the call is over, or else (step, new state).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle.base import core

from sotjit import config
from sotjit.codegen import recovery
from sotjit.codegen.profiling import profiled
from sotjit.codegen.rebuild import Rebuilder
from sotjit.codegen.steps import Step
from sotjit.codegen.writer import Writer
from sotjit.cpython._objects import set_handled
from sotjit.graph.ir import Graph
from sotjit.guards.checks import Guards
from sotjit.guards.diagnosis import Diagnosis
from sotjit.interpreter.machine import Interpreter
from sotjit.values.base import Value


class Fragment(NamedTuple):
    run: Callable[[list[Any]], Any]
    diagnosis: Diagnosis


class FragmentWriter:
    """Creating it may break the graph, as some values cannot be built."""

    def __init__(self, t: Interpreter, results: list[Value | None]) -> None:
        self.t = t
        t.require_no_cleanup()
        t.heap.require_no_aliases()
        self.writer = Writer(t.heap.guards)
        self.out = out = Rebuilder(self.writer)
        for form, parts in t.heap.journal:
            out.run(form, *parts)
        self.results = [out(value) for value in results]
        if t.handled is not t.handled_at_entry:
            out.later("{}({})", set_handled, t.handled)
        if t.recorder.grad_override is not None:
            out.later("{}({})", core._set_has_grad, t.recorder.grad_override)
        self.graph: Graph | None = t.recorder.graph(list(out.outputs)) if t.recorder.nodes else None
        if self.graph and not config.switch("SOTJIT_VERIFY"):
            self.graph.numbers = [var for var, is_needed in out.outputs.items() if not is_needed]

    def finish(
        self,
        run: Callable[..., Any] | None,
        step: Step | None,
        plain: Callable[[], Step],
        name: str,
    ) -> Fragment:
        """`plain` gives the step that runs the same code in CPython, should the graph fail."""
        lines = self._graph_call(self.graph, run, plain, name) if self.graph else []
        payload = f"[{', '.join(self.results)}]" if step else self.results[0]
        ending = f"return {self.writer.hold(step)}, {payload}"
        body = [*lines, *self.out.lines, *self.out.last_lines, ending]
        return _fragment(self.t.heap.guards, self.writer, body, name)

    def _graph_call(
        self, graph: Graph, run: Any, plain: Callable[[], Step], name: str
    ) -> list[str]:
        out, hold, recorder = self.out, self.writer.hold, self.t.recorder
        arguments = [
            *(out(self.t.heap.inputs[var]) for var in graph.inputs),
            *map(out, graph.symbols),
        ]
        undo, effects, saved = recorder.effects.undo, recorder.effects.so_far, "None"
        if undo and (undo.written or undo.drew):
            saved = f"{hold(recovery.checkpoint)}({undo.drew}, {', '.join(map(out, undo.written))})"
        repeatable = effects.possible and not (effects.written or effects.drew)
        recover = recovery.Recovery(plain, undo is not None, repeatable, name)
        callee = profiled(self.writer, run, name)
        return [
            f"saved = {saved}",
            f"try: [{', '.join(map(repr, graph.outputs))}] = {callee}({', '.join(arguments)})",
            f"except Exception as error: return {hold(recover)}(state, error, saved)",
        ]


def plain_fragment(guards: Guards, step: Step, name: str) -> Fragment:
    """A fragment that leaves everything to the step."""
    writer = Writer(guards)
    return _fragment(guards, writer, [f"return {writer.hold(step)}, state"], name)


def _fragment(guards: Guards, writer: Writer, body: list[str], name: str) -> Fragment:
    return Fragment(
        writer.function(body, f"<sotjit fragment of {name}>"), Diagnosis(guards, writer.checklist)
    )
