"""Finds the rolled loops that some backward pass would go through unevenly.

A compiled loop differentiates the same ops in every turn, and gives a turn that the pass does not
reach a gradient of zero. Eager gives it none. The two differ: zero times an infinite derivative is
NaN, and a missing `.grad` becomes zeros. With `outs` as the list that a loop has filled:

    paddle.stack(outs)      even: every turn is reached
    sum(outs)               even: a second loop reads all the rows
    outs[2]                 uneven
    outs[-2]                even only if each turn reads what the one before it appended

So each possible pass is followed backwards, with the rows that it reaches of each tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.graph import loops, sizes, tapes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Node, Var
from sotjit.graph.loops import Body, Loop
from sotjit.graph.ops.indexing import keys_of
from sotjit.graph.sizes import Size, Sym


class _Span(NamedTuple):
    """Neighbouring rows of a tensor."""

    first: Size
    length: Size


_Reached: TypeAlias = dict[Var, set[_Span | None]]  # None stands for the whole tensor.
_SOME_ROWS = _Span(0, 0)  # Rows that are not known, so they count as none towards the whole.


def uneven_loops(nodes: Sequence[Node], outputs: Iterable[Var], facts: Assumptions) -> set[Loop]:
    """The loops that are uneven for a `gradients` node, or for a later pass from an output."""
    walk, freed = _Walk(facts), tapes.freed_results(nodes)
    for args in map(tapes.gradient_args, filter(tapes.is_gradients, nodes)):
        walk.back(nodes, args.outputs, args.blocked)
    for var in outputs:
        if not (var.meta.stop_gradient or var in freed):
            walk.back(nodes, [var])
    return walk.uneven


class _Walk:
    def __init__(self, facts: Assumptions) -> None:
        self.facts, self.uneven, self.indices = facts, set[Loop](), set[Sym]()

    def back(
        self, nodes: Sequence[Node], roots: Iterable[Var], blocked: Collection[Var] = ()
    ) -> _Reached:
        """The tensors that a backward pass from `roots` reaches."""
        reached: _Reached = {var: {None} for var in roots if not var.meta.stop_gradient}
        for node in reversed(nodes):
            if reached.keys().isdisjoint(node.outputs):
                continue
            found = self._through_loop if loops.is_loop(node) else _through_op
            for var, spans in found(node, reached):
                if var not in blocked:
                    reached.setdefault(var, set()).update(spans)
        return reached

    def _through_loop(self, node: Node, after: _Reached) -> list[tuple[Var, set[_Span | None]]]:
        assert isinstance(node.target, Loop)
        body, (operands, count, _) = node.target.body, node.args
        self.indices.add(body.index)
        results = [*zip(body.results, (after.get(x, set()) if x else set() for x in node.outputs))]
        carried, stacked = results[: len(body.carried)], results[len(body.carried) :]
        in_all = [var for var, spans in stacked if self._cover(spans, _Span(0, count))]
        in_last = [var for var, spans in stacked if self._cover(spans, _Span(count - 1, 1))]
        in_some = [var for var, spans in stacked if spans]
        last = self.back(body.nodes, [*(var for var, spans in carried if spans), *in_last])
        chained = [new for old, new in body.carried.items() if old in last]
        for seeded in (in_all, in_some):
            if _tape(body, self.back(body.nodes, [*chained, *seeded])) != _tape(body, last):
                self.uneven.add(node.target)
        return [
            (operand, {_over_all_turns(span, body.index, count) for span in last[var]})
            for var, operand in zip(body.inputs, operands)
            if var in last
        ]

    def _cover(self, spans: set[_Span | None], wanted: _Span) -> bool:
        if None in spans:
            return True
        end = wanted.first
        for first, length in sorted(filter(None, spans), key=lambda x: sizes.hint(x.first)):
            if sizes.hint(first + length) > sizes.hint(end) and self._is_at_most(first, end):
                end = first + length
        return self._is_at_most(wanted.first + wanted.length, end)

    def _is_at_most(self, left: Size, right: Size) -> bool:
        """Whether that holds in the traced call, and can be guarded."""
        excess = self.facts.simplify(left - right)
        if not self.indices.isdisjoint(sizes.symbols_in(excess)):
            return False
        is_possible = sizes.hint(excess) <= 0 and not self.facts.depends_on_data(excess)
        return is_possible and self.facts.holds("le", excess, 0)


def _tape(body: Body, reached: _Reached) -> tuple[list[Node], list[Var]]:
    """The nodes that a turn's backward pass goes through, and the inputs at which it ends."""
    nodes = [node for node in body.nodes if not reached.keys().isdisjoint(node.outputs)]
    return nodes, [var for var in body.inputs if var in reached]


def _through_op(node: Node, after: _Reached) -> list[tuple[Var, set[_Span | None]]]:
    """Only the two subscripts that stand for an item of a list and its reversal keep rows apart."""
    operands, keys = tapes.differentiable_inputs(node), keys_of(node)
    if not (operands and node.name == "getitem" and len(keys) == 1):
        return [(var, {None}) for var in operands]
    (var, *_), (key,), (result,) = operands, keys, node.outputs
    if type(sizes.hint(key)) is int:
        return [(var, {_Span(key, 1)})]
    if result and key == slice(None, None, -1) and (rows := var.meta.shape[0]) is not None:
        return [(var, {x and _Span(rows - x.first - x.length, x.length) for x in after[result]})]
    return [(var, {None})]


def _over_all_turns(span: _Span | None, index: Sym, count: Size) -> _Span | None:
    """The rows that a loop reads, if each turn reads `span`."""
    if span is None:
        return None
    step = loops.slope(span.first, index)
    if step == 0 and loops.slope(span.length, index) == 0:
        return span
    if step in (1, -1) and span.length == 1:
        return _Span(sizes.substitute(span.first, {index: 0 if step == 1 else count - 1}), count)
    return _SOME_ROWS
