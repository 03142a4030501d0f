"""Assembles a fragment: one function of the state that checks guards, runs a graph and has effects.

It gives None if a guard fails, (None, result) if the call is over, or else (step, new state).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from paddle.base import core

from sotjit import config
from sotjit.codegen import recovery
from sotjit.codegen.rebuild import Rebuilder
from sotjit.codegen.steps import Step
from sotjit.cpython._objects import set_handled
from sotjit.graph.ir import Graph
from sotjit.guards.compiler import Writer
from sotjit.guards.sources import Guards
from sotjit.interpreter.machine import Interpreter
from sotjit.values.base import Value


class FragmentWriter:
    """Creating it may break the graph, as some values cannot be built."""

    def __init__(self, t: Interpreter, results: list[Value | None]) -> None:
        self.t = t
        t.require_no_cleanup()
        t.heap.require_no_aliases()
        self.writer = _checking(t.heap.guards)
        self.out = out = Rebuilder(self.writer)
        for form, parts in t.heap.journal:
            out.run(form, *parts)
        self.results = [out(value) for value in results]
        if t.handled is not t.handled_at_entry:
            out.later("{}({})", set_handled, t.handled)
        if t.recorder.grad_override is not None:
            out.later("{}({})", core._set_has_grad, t.recorder.grad_override)
        self.graph: Graph | None = t.recorder.graph(list(out.outputs)) if t.recorder.nodes else None

    def finish(
        self,
        run: Callable[..., Any] | None,
        step: Step | None,
        plain: Callable[[], Step],
        name: str,
    ) -> Callable[..., Any]:
        """`plain` gives the step that runs the same code in CPython, should the graph fail."""
        lines = self._graph_call(self.graph, run, plain, name) if self.graph else []
        payload = f"[{', '.join(self.results)}]" if step else self.results[0]
        ending = f"return {self.writer.hold(step)}, {payload}"
        return _function(self.writer, [*lines, *self.out.lines, *self.out.last_lines, ending], name)

    def _graph_call(
        self, graph: Graph, run: Any, plain: Callable[[], Step], name: str
    ) -> list[str]:
        out, hold, recorder = self.out, self.writer.hold, self.t.recorder
        arguments = [
            *(out(self.t.heap.inputs[var]) for var in graph.inputs),
            *map(out, graph.symbols),
        ]
        undo, saved = recorder.undo, "None"
        if undo and (undo.written or undo.drew):
            saved = f"{hold(recovery.checkpoint)}({undo.drew}, {', '.join(map(out, undo.written))})"
        repeatable = (
            not (recorder.effects.written or recorder.effects.drew) and recorder.effects.possible
        )
        recover = recovery.Recovery(plain, undo is not None, repeatable, name)
        return [
            f"saved = {saved}",
            f"try: [{', '.join(map(repr, graph.outputs))}] = {hold(run)}({', '.join(arguments)})",
            f"except Exception as error: return {hold(recover)}(state, error, saved)",
        ]


def plain_fragment(guards: Guards, step: Step, name: str) -> Callable[..., Any]:
    """A fragment that leaves everything to the step."""
    writer = _checking(guards)
    return _function(writer, [f"return {writer.hold(step)}, state"], name)


def _checking(guards: Guards) -> Writer:
    writer = Writer(guards)
    for check in guards.checks:
        writer.check(check, "return None")
    return writer


def _function(writer: Writer, body: Iterable[str], name: str) -> Callable[..., Any]:
    reads = [f"    {line}" for line in writer.lines or ["pass"]]
    lines = ["try:", *reads, "except Exception: return None", *body]
    config.logger("bytecode").info("the fragment for %s:\n%s", name, "\n".join(lines))
    return writer.function(lines, f"<sotjit fragment of {name}>")
