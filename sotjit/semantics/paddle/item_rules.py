"""Decides whether `tensor.item()` gives a deferred value, or breaks the graph at once.

A loop with a break in each turn is compiled once, and one without is unrolled. So a line that keeps
reading numbers breaks the graph if the loop is long, or if its length changes between calls.
"""

from __future__ import annotations

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.semantics.tracer import Tracer
from sotjit.values.deferred import DeferredItem, holds_one_number
from sotjit.values.tensors import Tensor

_MOST_READS = 256  # By one line in one graph.
_MOST_NODES = 1000  # Between a line's first read and its last.
_BREAKS = "item() breaks"  # With a line, a key of the shape profile.


def deferred_item(t: Tracer, tensor: Tensor, subject: str) -> DeferredItem:
    """The number in a tensor as a deferred value. `subject` names the call in a graph break."""
    heap, origin = t.heap, t.origin()
    line = origin.filename, origin.lineno
    is_custom = callable(t.options.backend)
    if (_BREAKS, line) in heap.shapes.profile:
        raise Break(graph_breaks.NUMBER_IN_LOOP, subject)
    if is_custom or not holds_one_number(tensor):
        raise Break(graph_breaks.TENSOR_VALUE, subject)
    heap.forbid_summaries()
    earlier = heap.items.setdefault(line, [])
    earlier.append(item := DeferredItem(tensor, subject))
    unrolled = item.read.position - earlier[0].read.position
    if (len(earlier) > _MOST_READS or unrolled > _MOST_NODES) and not t.options.full_graph:
        raise _break_from_now_on(t, line)
    if item.read.is_of_input:
        heap.journal.append(("{}", (item,)))
    return item


def require_steady_loops(t: Tracer) -> None:
    """Break the graph at a line whose number of reads keeps changing between translations."""
    for line, items in () if t.options.full_graph else t.heap.items.items():
        if len(items) > 1 and t.heap.shapes.keeps_changing((_BREAKS, line), len(items)):
            raise _break_from_now_on(t, line)


def _break_from_now_on(t: Tracer, line: tuple[str, int]) -> Break:
    # The trace that follows stops at the first read, so it is no different for this entry.
    t.heap.shapes.profile[_BREAKS, line] = True
    return t.heap.items[line][0].break_for(graph_breaks.NUMBER_IN_LOOP)
