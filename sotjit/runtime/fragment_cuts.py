"""Ends a fragment early where its Python side effects cannot wait for the end of its graph.

A fragment runs its whole graph first and replays the side effects afterwards. That order could be
noticed in three ways: by another thread, by an interrupt's handler, and in peak memory. A *cut*
restores eager's order. It is a graph break at which CPython runs nothing, so the next fragment
starts at once. With two threads, one fragment would let both train on the same batch:

    batch = queue.pop()     | the graph reads queue[-1], and the pop comes after it
    train_on(batch)         |

After the cut, each thread takes its own:

    batch = queue.pop()     | first fragment, which has no graph and commits atomically
    train_on(batch)         | second fragment

Likewise, a large cache that is replaced layer by layer gets a fragment for every few layers.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import itertools
import signal
import types
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import paddle

from sotjit.codegen import side_effects
from sotjit.cpython._atomic import is_only_thread
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import sizes, tapes
from sotjit.guards.checks import Claim, Truth
from sotjit.guards.sources import Call, Name
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.paddle_compat.tensors import allocation_bytes
from sotjit.values.atomicity import Section
from sotjit.values.base import MUTATION, Object, Value
from sotjit.values.lifetimes import tensors_in
from sotjit.values.tensors import Tensor

_SHARE_OF_WEIGHTS = 8  # Holding less than this part of the weights' bytes is not worth a cut.
_PIECES = 4  # A cut comes once this part of the dropped bytes has piled up.
_SIGNAL_NAMES = "INT TERM ALRM VTALRM PROF USR1 USR2 BREAK".split()  # No system has them all.
_SIGNALS = [x for x in signal.Signals if x.name.removeprefix("SIG") in _SIGNAL_NAMES]
# The types of SIG_DFL and SIG_IGN, of a handler that was set in C, and of Python's own for Ctrl-C.
_PLAIN_HANDLERS = {int, types.NoneType, types.BuiltinFunctionType}


def keep_sections_atomic(t: Interpreter) -> None:
    """Keep changes to objects that threads may share as atomic as they are in eager.

    This raises the `Break` for a cut, or else adds a guard that none is needed. A commit that finds
    another thread's change starts over, so nothing with a lasting effect may come before it.
    """
    sections, has_graph = t.heap.journal.atomic_sections(), bool(t.recorder.nodes)
    first_call = next((k for k, (form, _) in enumerate(t.heap.journal) if form != MUTATION), None)
    late = [x for x in sections if first_call is not None and first_call < x.start.effects]
    contended = [x for x in sections if x.line in side_effects.CONTENDED]
    if has_graph and contended:
        raise _cut_around(t, contended[0])
    # An object that is taken for the graph's use must be no other thread's while that runs.
    takers = [x for x in sections if x.start.nodes < len(t.recorder.nodes) and _takes_an_object(x)]
    unsafe = late + takers if t.recorder.effects.is_pure else sections
    if unsafe and not is_only_thread():
        raise _cut_around(t, unsafe[0], is_late=unsafe[0] in late)
    if unsafe or t.heap.shared_iterators:
        source = Call(is_only_thread, label=Name("the process"))
        # It comes first, as a thread that ends during the guards may have changed what they read.
        t.heap.guards.checks.insert(0, Claim(source, "has one thread", source))
    if has_graph and sections and not unsafe:
        source = Call(side_effects.CONTENDED.isdisjoint, (tuple({x.line for x in sections}),))
        source.label = Name("the state that is changed here")
        t.heap.guards.require(Claim(source, "is not changed by another thread", source))


def _takes_an_object(section: Section) -> bool:
    """Whether the section takes an object out of a shared container and uses it, as from a pool."""
    return bool(section.old) and isinstance(section.old.if_forced(), Object)


def _cut_around(t: Interpreter, section: Section, is_late: bool = False) -> Break:
    origins, before = t.recorder.effects.origins, section.start.nodes
    origin = section.start.origin if before or is_late else origins[0]
    # A cut with no op on one side costs nothing that the user would want to hear of.
    is_silent = not 0 < before < len(origins)
    return Break(replace(graph_breaks.SHARED_STATE, is_silent=is_silent), origin=origin)


def keep_handlers_reachable(t: Interpreter) -> None:
    """Cut the fragment if an `except` or `finally` block could otherwise miss an interrupt.

    An interrupt can be raised only after the graph's last irreversible effect. So a `try` block
    that would catch one must still be open then, in a frame that can be suspended.
    """
    settled, runs = t.recorder.effects.impure_prefix, t.try_regions
    lasting = {x.handler for x in runs.with_ops if x.last >= settled}
    lasting |= {x.handler for x in runs.open.values()}
    generators = {} if t.options.full_graph else {x.frame: x for x in t.generators}
    for run in runs.with_ops if settled or t.region else ():
        if t.region:  # It could not raise in a callee's frame, even by running the code again.
            cause = Break(graph_breaks.CAUGHT_INTERRUPT, origin=run.end)
        elif generator := generators.get(run.frame):  # CPython must make it.
            reason = replace(graph_breaks.LATE_INTERRUPT, is_cut=False)
            cause = Break(reason, origin=generator.escapes.origin)
        elif run.frame.resumable and run.handler not in lasting:
            cause = Break(graph_breaks.LATE_INTERRUPT, origin=run.end)
        else:
            continue
        if run.catches_interrupt or _has_signal_handlers():
            raise cause
        source = Call(_has_signal_handlers, label=Name("the process"))
        t.heap.guards.require(Claim(source, "has a signal handler", source, False))


def _has_signal_handlers() -> bool:
    """Whether the program has a Python signal handler, which may raise, as for a timeout."""
    return not _PLAIN_HANDLERS.issuperset(map(type, map(_signal.getsignal, _SIGNALS)))


def free_dropped_tensors(t: Interpreter, results: list[Value | None]) -> None:
    """Cut the fragment if it would keep much memory alive that eager frees along the way.

    A graph holds its inputs until it ends. Graphs with a backward pass are not cut, as that needs
    its whole tape, which holds the inputs anyway.
    """
    if t.options.full_graph or tapes.trains(t.recorder.nodes):
        return
    dropped = list(_dropped_bytes(t, results))
    weights = (var for var, tensor in t.heap.inputs.items() if tensor.is_parameter)
    total = sum(size for _, size in dropped)
    limit = max(
        graph_breaks.MAX_HELD_BYTES, sum(x.meta.traced_bytes for x in weights) // _SHARE_OF_WEIGHTS
    )
    if sizes.hint(total) < limit:
        if isinstance(total, sizes.Sym):
            t.heap.guards.require(Truth(sizes.apply("lt", total, limit), True))
        return
    nodes, origins = t.recorder.nodes, t.recorder.effects.origins
    last_use = {var: at for at, node in enumerate(nodes) for var in node.inputs}
    freed, changes = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for at, size in dropped:
        freed[at] += sizes.hint(size)
    stored = (
        part for _, parts in t.heap.journal for part in parts if issubclass(type(part), Value)
    )
    kept = _parts([*results, *stored], set())
    made, outputs = (
        [0] * len(nodes),
        {x.var for x in kept if isinstance(x, Tensor) and not x.source},
    )
    for at, node in enumerate(nodes):
        for var in filter(None, () if node.views else node.outputs):
            made[at] += (size := var.meta.traced_bytes)
            if var in last_use and var not in outputs:
                changes[at + 1] += size
                changes[last_use[var] + 1] -= size
    to_come = [*itertools.accumulate(made[::-1])][::-1]
    rows = zip(itertools.accumulate(freed), itertools.accumulate(changes), to_come)
    for at, (held, crossing, later) in enumerate(rows):
        # Intermediates that cross a cut must be stored, where fusion might have spared them.
        is_worth_it = _PIECES * min(held, later) >= sizes.hint(total) and _PIECES * crossing <= held
        # A region can end before a call, whose frame then gets regions of its own.
        is_possible = t.region or origins[at].instruction_count > origins[at - 1].instruction_count
        if is_worth_it and at and is_possible:
            raise Break(graph_breaks.HELD_MEMORY, origin=origins[at])


def _dropped_bytes(t: Interpreter, results: list[Value | None]) -> Iterator[tuple[int, Any]]:
    """(nodes so far, bytes) for each external tensor that the code drops in mid-graph."""
    inputs = {id(tensor.real): var for var, tensor in t.heap.inputs.items()}
    last: dict[int, tuple[int, Any]] = {}
    for old, new, at in t.heap.lifetimes.drops:
        last |= {id(real): (at.nodes, real) for real in _existing_tensors([old])}
        for real in _existing_tensors([new]):
            last.pop(id(real), None)
    for real in _existing_tensors(x for x in results if last and x and not x.source):
        last.pop(id(real), None)
    for nodes, real in last.values():
        if nodes == len(t.recorder.nodes) or not real.stop_gradient:
            continue
        if (var := inputs.get(id(real))) and None not in var.meta.shape:
            shape = map(t.heap.shapes.simplify, var.meta.shape)
            yield nodes, sizes.product([*shape, var.meta.item_size])
        elif paddle.Tensor.is_dense(real):
            yield nodes, allocation_bytes(real)


def _existing_tensors(values: Iterable[Value | None]) -> Iterator[Any]:
    return (real for x in _parts(values, set()) if x.source for real in tensors_in(x.real))


def _parts(values: Iterable[Value | None], seen: set[Value]) -> Iterator[Value]:
    """The given values, and recursively all values that the virtual ones among them contain."""
    for value in values:
        if value is not None and value not in seen:
            seen.add(value)
            yield value
            if isinstance(value, Object) and not value.source:
                yield from _parts(value.parts(), seen)
