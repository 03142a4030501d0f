"""The `loop` node, which runs a body graph a symbolic number of times.

One run of the body is a *turn*. For `h = tanh(h @ w + x[i]); outs.append(h)`, the node takes the
first `h` as *carried*, and `w` and `x` as *invariant*. It returns the last `h`, and the `h` of all
turns *stacked* along a new first axis. A backend may also give a body *scanned* inputs, of which
each turn gets one row.

The node's target is a Python loop, so a backend may simply call it like any other op. It writes
none of its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from sotjit.graph import data_sizes, sizes, subgraphs
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.ops.indexing import keys_of
from sotjit.graph.schema import OpSchema
from sotjit.graph.sizes import Number, Size, Sym
from sotjit.paddle_compat.ops import c_ops

LOOP = OpSchema(saves="inputs", static=False)

Tensors = Sequence[paddle.Tensor]


@dataclass(frozen=True, eq=False)
class Body:
    """One turn of a loop. `index` counts the turns from 0."""

    nodes: Sequence[Node]
    index: Sym
    carried: dict[Var, Var]  # For each carried tensor, its value in the next turn.
    stacked: Sequence[Var]
    scanned: Sequence[Var] = ()

    @property
    def results(self) -> list[Var]:
        return [*self.carried.values(), *self.stacked]

    @property
    def invariants(self) -> list[Var]:
        own = {*self.carried, *self.scanned, *(x for node in self.nodes for x in node.outputs)}
        read = [*(var for node in self.nodes for var in node.inputs), *self.results]
        return [var for var in dict.fromkeys(read) if var not in own]

    @property
    def inputs(self) -> list[Var]:
        return [*self.carried, *self.scanned, *self.invariants]

    @property
    def symbols(self) -> list[Sym]:
        """The symbols that the body takes from the graph around it."""
        found = set[Sym]().union(*map(data_sizes.symbols_of, self.nodes))
        found.update(*(sizes.symbols_in(n) for var in self.inputs for n in var.meta.shape))
        return sorted(found - {self.index}, key=repr)

    @property
    def grad_enabled(self) -> bool:
        is_tracked = any(not var.meta.stop_gradient for var in self.results)
        return is_tracked or any(node.grad_enabled for node in self.nodes)

    def renamed(self, names: dict[Var, Var]) -> Body:
        def new(var: Var) -> Var:
            return names.get(var, var)

        nodes = [subgraphs.renamed(node, names) for node in self.nodes]
        carried = {new(x): new(y) for x, y in self.carried.items()}
        return Body(
            nodes, self.index, carried, [*map(new, self.stacked)], [*map(new, self.scanned)]
        )

    def with_own_inputs(self) -> Body:
        """A copy that shares no `Var` with the outer graph, whose sizes may yet be rewritten."""
        return self.renamed({var: Var(var.name, var.meta) for var in self.inputs})

    def graph(self) -> Graph:
        """The turn as a graph, whose last symbol is the index."""
        made = {var for node in self.nodes for var in node.outputs}
        outputs = [var for var in dict.fromkeys(self.results) if var in made]
        symbols = [*self.symbols, self.index]
        return Graph(self.inputs, symbols, [*self.nodes], outputs, self.grad_enabled)


class Loop:
    """The target of a `loop` node. `turn` is the compiled graph of its body."""

    def __init__(self, body: Body, turn: Callable[..., Tensors]) -> None:
        self.body, self.turn, graph = body, turn, body.graph()
        self._picks = [*map([*graph.inputs, *graph.outputs].index, body.results)]

    def __call__(self, operands: Tensors, count: int, symbols: Sequence[Number]) -> Tensors:
        carried, rows = len(self.body.carried), []
        for _, results in self.turns(operands, count, symbols):
            rows.append(results[carried:])
        return [*results[:carried], *(c_ops.stack([*column], 0) for column in zip(*rows))]

    def turns(
        self, operands: Tensors, count: int, symbols: Sequence[Number]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Run the turns, and yield the inputs and the results of each."""
        first, last = len(self.body.carried), len(self.body.carried) + len(self.body.scanned)
        results, scanned = operands, [c_ops.unbind(x, 0) for x in operands[first:last]]
        for index in range(count):
            inputs = [*results[:first], *(x[index] for x in scanned), *operands[last:]]
            known = [*inputs, *self.turn(*inputs, *symbols, index)]
            yield inputs, (results := [known[k] for k in self._picks])


def loop_node(
    loop: Loop, operands: Sequence[Var], count: Size, results: Sequence[Var], like: Node
) -> Node:
    """A node that runs `loop`, on the line of `like`. `operands` match its body's inputs."""
    body = loop.body
    node = Node("loop", loop, ([*operands], count, body.symbols), {}, None, (*results,), op=LOOP)
    node.grad_enabled, node.filename, node.lineno = body.grad_enabled, like.filename, like.lineno
    node.random = any(each.random for each in body.nodes)
    node.fallible = any(each.fallible for each in body.nodes)
    return node


def is_loop(node: Node) -> bool:
    return node.op is LOOP


def slope(number: object, index: Sym) -> Size | None:
    """How much an integer grows with each turn, or None if it is not linear in the index."""
    if index not in sizes.symbols_in(number):
        return 0
    assert isinstance(number, Sym)
    if type(number.hint) is not int:
        return None
    for atoms in sizes.terms(number):
        if [x for x in atoms if index in sizes.symbols_in(x)] not in ([], [index]):
            return None
    return sizes.substitute(number, {index: 1}) - sizes.substitute(number, {index: 0})


class Sweep(NamedTuple):
    """All the rows that a subscript such as `x[:, i]` selects over a loop, as one subscript."""

    keys: tuple[Any, ...]
    axis: int  # The axis of that subscript's result along which the turns lie.
    is_reversed: bool
    keeps_axis: bool  # The turn's own subscript is a slice, as in `x[:, i : i + 1]`.


def sweep_of(node: Node, index: Sym, count: Size, first: Size = 0) -> Sweep | None:
    """The sweep of a `getitem` or `setitem` that moves by one row in each turn, or else None.

    It covers `count` turns, from the one whose index is `first`.
    """
    keys = [*keys_of(node)]
    if not (keys and node.rule_applies):
        return None
    shape = node.inputs[0].meta.shape
    if ... in keys:
        at = keys.index(...)
        keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + 1)
    if not all(isinstance(key, slice) or type(sizes.hint(key)) is int for key in keys):
        return None
    parts = [(x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in keys]
    moving = [k for k, each in enumerate(parts) if any(slope(n, index) != 0 for n in each)]
    if len(moving) != 1:
        return None
    (at,), (start, *rest) = moving, parts[moving[0]]
    axis, step = sum(isinstance(key, slice) for key in keys[:at]), slope(start, index)
    if step not in (1, -1):
        return None
    if rest:
        result = node.outputs[0]
        is_row = rest == [start + 1, None] and result and result.meta.shape[axis] == 1
        if node.writes or not is_row or sizes.hint(start) < 0:
            return None
    # The shape rule has asked for the key's sign, so that is the same in all turns.
    start = start + shape[at] if sizes.hint(start) < 0 else start
    low = sizes.substitute(start, {index: first if step == 1 else first + count - 1})
    keys[at] = slice(low, low + count)
    return Sweep(tuple(keys), axis, step == -1, bool(rest))
