"""Generates a fragment: the function that checks a trace's guards, runs its graph and replays it.

    def f(x, log):
        y = x * 2
        log.append(y)
        return y + 1

becomes, with readable names and without the handling of signals:

    def fragment(state, log, x):              # The checklist has passed, and has read log and x.
        try: [y, z] = graph(x)
        except Exception as error: return roll_back(state, error, saved)
        commit((), (list.append, log, y))     # The journal.
        return None, z

The trampoline acts on what a fragment returns:

    None                    a guard failed, so the next fragment is tried
    (None, result)          the call is over
    (resume, new state)     a graph break: the `Resume` says what CPython runs next
    side_effects.RETRY      another thread interfered, and nothing was committed
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sotjit import config
from sotjit.codegen import donation, interrupts, rollback
from sotjit.codegen.function_writer import FunctionWriter
from sotjit.codegen.profiling import profiled
from sotjit.codegen.reconstruct import Reconstructor
from sotjit.codegen.resume import Resume
from sotjit.codegen.side_effects import SideEffectWriter
from sotjit.cpython._objects import set_handled
from sotjit.graph.ir import Graph
from sotjit.guards.checks import Guards
from sotjit.guards.diagnosis import Diagnosis
from sotjit.guards.failed_checks import FailedChecks
from sotjit.host._signals import Aborted, poll
from sotjit.host._signals import hold as hold_signals
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.regions import StatementRun
from sotjit.interpreter.try_blocks import BlockExit
from sotjit.paddle_compat.framework import set_grad_enabled
from sotjit.values.alias_guards import require_no_aliases
from sotjit.values.base import Value

# Takes the state, a signal handler's exception and the graph's results. Gives the outcome, or None
# if the fragment is to go on.
Interrupted = Callable[..., Any]

_MOST_EXITS = 4  # Block exits tried for an interrupt. Each costs a trace.


class Fragment(NamedTuple):
    """A generated fragment: `run` takes the state, and `diagnosis` explains a failed guard."""

    run: Callable[[list[Any]], Any]
    diagnosis: Diagnosis
    is_fallback: bool = False  # It only checks its guards, and leaves the code to CPython.
    needed_by: Sequence[StatementRun | None] = ()  # In a region, the statement behind each guard.


class FragmentWriter:
    """Generates the fragment for a finished trace, which gives the values in `results`.

    The constructor raises `Break` if some value cannot be reconstructed.
    """

    def __init__(self, t: Interpreter, results: list[Value | None]) -> None:
        self.t, effects = t, t.recorder.effects
        t.require_no_cleanup()
        require_no_aliases(t.heap)
        asserts = not t.options.full_graph and any(x.op.shields for x in t.recorder.nodes)
        self.failed_checks = None
        if asserts or t.heap.shapes.checks:
            self.failed_checks = FailedChecks(t.heap.shapes, asserts, bool(t.heap.widened))
            t.heap.guards.checks.insert(0, self.failed_checks.guard())
        self.writer = FunctionWriter(t.heap.guards)
        self.out = out = Reconstructor(self.writer, t.heap.builder)
        self.replay = SideEffectWriter(out, t.heap, may_retry=effects.is_pure)
        self.results = [out(value) for value in results]
        if t.handled is not t.handled_at_entry:
            out.later("{}({})", set_handled, t.handled)
        if t.recorder.grad_override is not None:
            out.later("{}({})", set_grad_enabled, t.recorder.grad_override)
        # Where an interrupt can be raised once a graph has had lasting effects.
        self.exits: list[BlockExit] = [
            x for x in t.block_exits if 0 < effects.impure_prefix <= x.nodes
        ]
        del self.exits[_MOST_EXITS:]
        for var in (var for each in self.exits for var in each.needed):
            out(var)
        for item in itertools.chain(*t.heap.items.values()) if self.exits else ():
            if not item.read.tensor.source:
                out.number(item.read.tensor.var)
        for symbol in t.heap.shapes.data_sizes if self.exits else ():
            out.number(t.heap.builder.value_of(symbol))
        self.graph: Graph | None = t.recorder.graph(list(out.outputs)) if t.recorder.nodes else None
        if self.graph and not config.switch("SOTJIT_VERIFY"):
            self.graph.numbers = [var for var, is_needed in out.outputs.items() if not is_needed]
            if t.options.is_native:
                donation.offer_caches(self.graph, t.heap, self.writer)

    def finish(
        self,
        run: Callable[..., Any] | None,
        resume: Resume | None,
        fallback: Callable[[], Resume],
        name: str,
        interrupted: Interrupted | None = None,
    ) -> Fragment:
        """Generate the fragment around `run`, the compiled graph.

        `resume` is what follows a graph break, or None if the call ends. `fallback` makes the
        `Resume` that runs the same code in CPython, should the graph fail.
        """
        hold, is_pure = self.writer.hold, self.t.recorder.effects.is_pure
        lines = [f"{hold(hold_signals)}({is_pure})"] if self.graph or self.out.lines else []
        if self.graph:
            assert run
            lines += self._graph_call(self.graph, run, fallback, name, interrupted)
        self.replay.validate(is_costly=bool(self.graph))
        payload = f"[{', '.join(self.results)}]" if resume else self.results[0]
        ending = f"return {hold(resume)}, {payload}"
        body = [*lines, *self.out.lines, *self.out.last_lines, ending]
        return _fragment(self.t.heap.guards, self.writer, body, name)

    def _graph_call(
        self,
        graph: Graph,
        run: Callable[..., Any],
        fallback: Callable[[], Resume],
        name: str,
        interrupted: Interrupted | None,
    ) -> list[str]:
        out, hold, effects = self.out, self.writer.hold, self.t.recorder.effects
        arguments = [
            *(out(self.t.heap.inputs[var]) for var in graph.inputs),
            *map(out, graph.symbols),
        ]
        undo, undo_all, saved = effects.undo, effects.undo_all, "None"
        if undo and undo.restores:
            written, flagged = (", ".join(map(out, x)) for x in (undo.written, undo.flagged))
            saved = f"{hold(rollback.checkpoint)}({undo.uses_rng}, [{written}], [{flagged}])"
        repeatable = undo_all.possible and not undo_all.restores
        roll_back = rollback.Rollback(
            fallback, undo is not None, repeatable, name, self.failed_checks
        )
        callee, outputs = profiled(self.writer, run, name), ", ".join(map(repr, graph.outputs))
        lines = [
            *([f"{hold(self.failed_checks)}.runs += 1"] if self.failed_checks else ()),
            f"saved = {saved}",
            f"try: [{outputs}] = {callee}({', '.join(arguments)})",
            f"except Exception as error: return {hold(roll_back)}(state, error, saved)",
        ]
        if_signalled = f"if (error := {hold(poll)}()) is not None"
        if effects.is_pure:
            if self.t.region:
                rerun = hold(interrupts.Abandon(fallback))
            else:
                line = interrupts.busiest_line(graph, self.t.heap.widened)
                rerun = hold(interrupts.Rerun(fallback, line, self.t.instruction_count))
            lines += [
                f"except {hold(Aborted)} as stop: return {rerun}(state, stop.args[0])",
                f"{if_signalled}: return {rerun}(state, error)",
            ]
        elif self.exits and interrupted:
            outcome = f"(outcome := {hold(interrupted)}(state, error, {outputs}))"
            lines.append(f"{if_signalled} and {outcome}: return outcome")
        return lines


def fallback_fragment(guards: Guards, resume: Resume, name: str) -> Fragment:
    """A fragment with no graph, which checks its guards and hands the state to `resume`."""
    writer = FunctionWriter(guards)
    fragment = _fragment(guards, writer, [f"return {writer.hold(resume)}, state"], name)
    return fragment._replace(is_fallback=True)


def _fragment(guards: Guards, writer: FunctionWriter, body: list[str], name: str) -> Fragment:
    return Fragment(
        writer.function(body, f"<sotjit fragment of {name}>"), Diagnosis(guards, writer.checklist)
    )
