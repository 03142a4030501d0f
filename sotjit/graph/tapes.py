"""Finds autograd's history within a graph, and defines the `gradients` node that differentiates it.

That node is a pure function, like `paddle.grad`, so a backend may simply call it like any other op.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph.aliases import AliasSets
from sotjit.graph.ir import Graph, Node, Var, leaves
from sotjit.graph.schema import OpSchema, Writes
from sotjit.paddle_compat.autograd.engine import run_partial_grad

GRADIENTS = OpSchema(gradient="outputs seeds", saves="", static=False)


class GradientArgs(NamedTuple):
    """The arguments of a `gradients` node, whose results are the gradients of `wrt`."""

    outputs: list[Var]  # The tensors that are differentiated.
    seeds: list[Var | None]  # The gradient of each output. None stands for ones.
    wrt: list[Var]
    blocked: list[Var]  # No gradient flows through these, as with `no_grad_vars`.
    retain_graph: bool
    create_graph: bool


def gradient_args(node: Node) -> GradientArgs:
    return GradientArgs(*node.args)


def gradients_node(args: GradientArgs) -> Node:
    """Return a `gradients` node with these arguments and no results yet."""
    return Node("gradients", gradients, tuple(args), {}, args._asdict(), (), op=GRADIENTS)


def gradients(
    outputs: list[Any],
    seeds: list[Any],
    wrt: list[Any],
    blocked: list[Any],
    retain_graph: bool,
    create_graph: bool,
) -> list[Any]:
    """Run a `gradients` node on Paddle's autograd. `GradientArgs` describes the parameters."""
    return run_partial_grad(
        outputs,
        wrt,
        explicit_seeds(outputs, seeds),
        retain_graph,
        create_graph,
        True,
        True,
        blocked,
        None,
    )


def explicit_seeds(outputs: list[Any], seeds: list[Any]) -> list[Any]:
    """Return the seeds with a tensor of ones for each None."""
    return [paddle.ones_like(y) if seed is None else seed for y, seed in zip(outputs, seeds)]


def new_leaf(x: Any, stop_gradient: bool) -> Any:
    leaf = x.detach()
    leaf.stop_gradient = stop_gradient
    return leaf


def is_gradients(node: Node) -> bool:
    return node.op is GRADIENTS


def frees_its_tape(node: Node) -> bool:
    """Whether the node is a `backward()` with no `retain_graph`. Its `wrt` are then all leaves."""
    return is_gradients(node) and not gradient_args(node).retain_graph


def trains(nodes: Iterable[Node]) -> bool:
    """Whether the nodes include a backward pass, or an update such as an optimizer's."""
    return any(is_gradients(node) or not node.op.has_results for node in nodes)


def changes_variable(node: Node) -> bool:
    """Whether a node changes more of a tensor than its elements."""
    if not node.writes or not (result := next(iter(node.outputs), None)):
        return False
    is_recorded = node.grad_enabled and not result.meta.stop_gradient
    return is_recorded or node.op.writes is Writes.FLAG or result.meta != node.writes[0].meta


def differentiable_inputs(node: Node) -> list[Var]:
    """The operands that a gradient flows to from the node's results."""
    if not node.grad_enabled or node.op.writes is Writes.FLAG:
        return []
    named: object = node.inputs
    if node.op.gradient is not None and node.params is not None:
        named = [node.params[name] for name in node.op.gradient.split()]
    return [x for x in leaves(named) if isinstance(x, Var) and not x.meta.stop_gradient]


def history_of(
    nodes: Sequence[Node], results: Iterable[Var], blocked: Collection[Var] = ()
) -> list[Node]:
    """Return the nodes that a backward pass from `results` goes through, in program order."""
    reached, tape = {var for var in results if not var.meta.stop_gradient}, []
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs) and (found := differentiable_inputs(node)):
            tape.append(node)
            reached.update(var for var in found if var not in blocked)
    return tape[::-1]


def leaves_of(tape: Sequence[Node], results: Iterable[Var]) -> list[Var]:
    """Return the differentiable tensors that a tape reads and does not make: its leaves."""
    made = {var for node in tape for var in node.outputs}
    reached = dict.fromkeys(
        [*(var for node in tape for var in differentiable_inputs(node)), *results]
    )
    return [var for var in reached if var not in made and not var.meta.stop_gradient]


def reaching(tape: Iterable[Node], starts: Iterable[Var]) -> list[Node]:
    """Return the nodes of a tape that a gradient goes through to reach one of `starts`."""
    reached, found = set[Var | None](starts), []
    for node in tape:
        if not reached.isdisjoint(differentiable_inputs(node)):
            found.append(node)
            reached.update(node.outputs)
    return found


def tape_of(nodes: Sequence[Node], node: Node) -> list[Node]:
    """Return the nodes that the `gradients` node `node` differentiates."""
    args = gradient_args(node)
    return reaching(history_of(nodes, args.outputs, set(args.blocked)), args.wrt)


def freed_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes whose saved tensors are freed by a `gradients` node among `nodes`."""
    freeing = filter(frees_its_tape, nodes)
    return {each for node in freeing for each in tape_of(nodes, node)}


def freed_results(nodes: Sequence[Node]) -> set[Var]:
    """Return the differentiable tensors whose history has been freed, so that `backward` would
    raise.
    """
    gone, found = freed_nodes(nodes), set[Var]()
    for node in nodes if gone else ():
        if node in gone or (
            (upstream := differentiable_inputs(node)) and found.issuperset(upstream)
        ):
            found.update(var for var in node.outputs if var and not var.meta.stop_gradient)
    return found


def has_live_outputs(graph: Graph) -> bool:
    """Whether a later backward pass could go through the graph's nodes, from one of its outputs."""
    dead = freed_results(graph.nodes).union(graph.numbers)
    live = {var for var in graph.outputs if not var.meta.stop_gradient and var not in dead}
    return bool(live) and not live.issubset(_new_leaves(graph.nodes))


def live_history(graph: Graph) -> set[Node]:
    """The nodes that a later backward pass from one of the graph's outputs could go through."""
    freed = freed_results(graph.nodes)
    live = set(graph.outputs).difference(freed, graph.numbers)
    return set(history_of(graph.nodes, live, freed))


def reachable_history(graph: Graph) -> list[Node]:
    """The writes and backward passes, and the history behind those and behind the outputs.

    No backward pass can reach the other nodes, such as those of a value that is never used.
    """
    users = [node for node in graph.nodes if node.writes or is_gradients(node)]
    roots = [*graph.outputs, *(var for node in users for var in node.inputs)]
    return users + history_of(graph.nodes, roots)


def _new_leaves(nodes: Sequence[Node]) -> Iterator[Var | None]:
    """Yield the leaves that `stop_gradient = False` makes of tensors that never had a history."""
    flagged = set[Var | None]()
    for node in nodes:
        if node.op.writes is Writes.FLAG:
            if node.writes[0].meta.stop_gradient and node.writes[0] not in flagged:
                yield from node.outputs
            flagged.update(node.outputs)


def is_overwritten(nodes: Sequence[Node], tape: Sequence[Node], alias_sets: AliasSets) -> bool:
    """Whether a tensor that a node of the tape has saved is written by a later node."""
    position = {node: number for number, node in enumerate(nodes)}
    return any(
        position[write] > position[node] and write.op.writes is not Writes.FLAG
        for node in tape
        for var in node.saved_tensors
        if var not in node.writes or node.views  # Running statistics are not read again.
        for write in alias_sets[var].writes
    )
