"""Guards that objects which were distinct in the traced call are distinct in later calls.

A trace of `a.append(1); return len(b)` holds only while `a is not b`. Only objects that were
mutated or used as keys need such a guard.
"""

from __future__ import annotations

from sotjit.cpython._objects import distinct
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import tapes
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call, Source
from sotjit.paddle_compat.autograd import leaf_state
from sotjit.values.base import Object
from sotjit.values.containers import Container
from sotjit.values.heap import Heap
from sotjit.values.iterators import iterates_over


def require_no_aliases(heap: Heap) -> None:
    """Guard that no mutated or identity-keyed object aliases another external object."""
    groups: dict[int, list[Object]] = {id(value.cls): [] for value in heap.unaliased}
    for value in heap.externals.values():
        if id(value.cls) in groups and value not in heap.unaliased:
            groups[id(value.cls)].append(value)
    for kind, others in groups.items():
        leading = [value for value in heap.unaliased if id(value.cls) == kind]
        sources = [v.source for v in leading + others if v.source and not v.source.trusted]
        if len(sources) > 1 and not leading[0].pinned:
            test = Call(distinct, (len(leading), 0, *sources))
            heap.guards.require(Claim(sources[0], "is an object of its own", test))
    _require_distinct_variables(heap)
    _require_stable_iterators(heap)
    for calls in heap.inlined_calls.values():
        calls.require_agreement()


def _require_distinct_variables(heap: Heap) -> None:
    """Guard that no tensor whose autograd state matters has a second name, as `x[:]` is one."""
    leading, others = list[Source](), list[Source]()
    for names in heap.variables.values():
        for tensor, _ in names:
            writes = heap.builder.alias_sets[tensor.var].writes if tensor.is_renamed else ()
            is_changed = any(map(tapes.changes_variable, writes))
            is_involved = is_changed or tensor.gradient or not tensor.real.stop_gradient
            matters = is_involved and tensor in heap.unaliased and not tensor.is_made_by_source
            if matters and len(names) > 1:
                raise Break(graph_breaks.WHOLE_SLICE, origin=names[1][1])
            assert tensor.source
            (leading if matters else others).append(tensor.source)
    if leading and len(sources := leading + others) > 1:
        test = Call(distinct, (len(leading), leaf_state.variable_offset(), *sources))
        heap.guards.require(Claim(sources[0], "is an autograd variable of its own", test))


def _require_stable_iterators(heap: Heap) -> None:
    """Guard that no external iterator that was peeked at runs over a mutated container."""
    for iterator, origin in heap.lookaheads.items():
        for value in heap.mutated:
            if isinstance(value, Container):
                if iterates_over(iterator.real, value.real):
                    raise Break(graph_breaks.UNSUPPORTED, "a loop over what it changes", origin)
                test = Call(iterates_over, (iterator.source, value.source))
                heap.guards.require(
                    Claim(iterator.source, "does not iterate over", test, False, (value.source,))
                )
