"""Builds PIR programs for a pure graph and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph import sizes
from sotjit.graph.ir import Graph, Node, Var, leaves, map_leaves
from sotjit.graph.ops import products
from sotjit.graph.schema import Splits
from sotjit.paddle_compat import pir
from sotjit.paddle_compat.framework import Place
from sotjit.paddle_compat.pir import StaticProgram, static_ops


class Inexpressible(RuntimeError):
    """PIR has no op that does what the eager call does."""


class Gradient(NamedTuple):
    """A backward program, from a seed and the values `reads` to the gradients of `upstream`."""

    program: StaticProgram
    reads: list[Any]
    upstream: list[Var]


class Forward(StaticProgram):
    """A graph as a PIR program, with `numbers` for its symbols. The caller fetches its results."""

    def __init__(self, graph: Graph, numbers: Mapping[sizes.Sym, Any]) -> None:
        super().__init__()
        self.graph, self.numbers = graph, numbers
        self.values = {x: self.feed(*self._type(x)) for x in graph.inputs}
        for node in graph.nodes:
            self._add(node)

    def _type(self, var: Var) -> tuple[list[int], Any]:
        shape = [sizes.substitute(size, self.numbers) for size in var.meta.shape]
        return shape, getattr(paddle, var.meta.dtype)

    def _add(self, node: Node) -> None:
        def convert(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, Var)
            return self.values[leaf] if is_tensor else sizes.substitute(leaf, self.numbers)

        results = list(leaves(_call(node, convert)))
        if len(results) != len(node.outputs):
            raise Inexpressible(node.name)
        for var, value in zip(node.outputs, results):
            if var and (list(value.shape), value.dtype) != self._type(var):
                raise Inexpressible(node.name)
            if var:
                self.values[var] = value

    def gradient(self, result: Var) -> Gradient:
        """The backward pass from one output to the graph's inputs and other outputs."""
        program = StaticProgram()
        others = (var for var in (*self.graph.inputs, *self.graph.outputs) if var is not result)
        stops = {self.values[var].id: var for var in others}
        fed: dict[int, tuple[Any, Any, str]] = {}

        def read(value: Any) -> Any:
            if value.initialized() and value.id not in fed:
                fed[value.id] = value, program.feed(value.shape, value.dtype), program.feeds[-1]
            return fed[value.id][1] if value.initialized() else value

        seed = program.feed(*self._type(result))
        grads = self._pull_back(self.values[result], seed, stops, (), read)
        upstream = [var for key, var in stops.items() if key in grads]
        for var in upstream:
            program.fetch(grads[self.values[var].id])
        reads = []
        for value, feed, name in fed.values():
            if feed.use_empty():
                program.block.remove_op(feed.get_defining_op())
                program.feeds.remove(name)
            else:
                reads.append(value)
        return Gradient(program, reads, upstream)

    def differentiate(self, path: Sequence[int]) -> None:
        """Extend the program to return gradients of any order, given one more seed for each order.

        Each index in `path` picks a result. The new results are its gradients with respect to the
        differentiable inputs and the earlier seeds.
        """
        sources = [self.values[x] for x in self.graph.inputs if not x.meta.stop_gradient]
        results = [self.values[var] for var in self.graph.outputs]
        for at in path:
            seed = self.feed(results[at].shape, results[at].dtype)
            grads = self._pull_back(results[at], seed, (), sources, lambda value: value)
            results = [grads[x.id] if x.id in grads else _zeros(x) for x in sources]
            sources.append(seed)
        for value in results:
            self.fetch(value)

    def _pull_back(
        self,
        result: Any,
        seed: Any,
        stops: Container[int],
        sources: Sequence[Any],
        read: Callable[[Any], Any],
    ) -> dict[int, Any]:
        """Add the gradient ops at the insertion point. `read` gives a forward value there."""
        ops = [op for op in self.block.ops if not op.name().startswith("builtin.")]
        # Eager has said which tensors have a gradient, except inside one node.
        known = {value.id: not var.meta.stop_gradient for var, value in self.values.items()}
        tracked = {key for key in known if known[key]} | {value.id for value in sources}
        for op in ops:
            if any(_among(value, tracked) for value in leaves(_differentiable(op))):
                made = filter(_is_floating, leaves(_results(op)))
                tracked.update(value.id for value in made if value.id not in known)
        grads = {result.id: seed}

        def flows(value: Any) -> bool:
            return _among(value, grads) and _among(value, tracked) and value.id not in stops

        for op in reversed(ops):
            outputs, slots = _results(op), _differentiable(op)
            if not any(map(flows, leaves(outputs))) or not slots:
                continue
            if not pir.has_vjp(op):
                raise Inexpressible(f"Paddle has no gradient for {op.name()}")
            incoming = map_leaves(lambda v: grads[v.id] if flows(v) else _zeros(v), outputs)
            # An omitted gradient crashes the executor at the next order, so there none is omitted.
            omitted = map_leaves(
                lambda v: not (_is_floating(v) if sources else _among(v, tracked)), slots
            )
            found = pir.call_vjp(op, *map_leaves(read, [_operands(op), outputs]), incoming, omitted)
            for value, grad in zip(leaves(slots), leaves(found)):
                # A gradient op has None for an operand of which it reads only the shape.
                if not _among(value, tracked) or (grad is None and op.name().endswith("_grad")):
                    continue
                if grad is None:
                    raise Inexpressible(f"Paddle has no gradient for {op.name()}")
                grad = _with_gradient(grad) if sources else grad
                grads[value.id] = (
                    static_ops.add(grads[value.id], grad) if value.id in grads else grad
                )
        return grads


def _among(value: Any, keys: Container[int]) -> bool:
    return value.initialized() and value.id in keys


def _is_floating(value: Any) -> bool:
    return value.initialized() and value.dtype in (paddle.float32, paddle.float64)


def _with_gradient(grad: Any) -> Any:
    """Return `grad`, rebuilt from simpler ops if Paddle cannot differentiate its own op."""
    op = grad.get_defining_op()
    if pir.has_vjp(op) or not pir.has_decomposed_vjp(op):
        return grad
    return pir.call_decomposed_vjp(op)[grad.index()][0]


def _zeros(value: Any) -> Any:
    return static_ops.full(value.shape, 0.0, value.dtype, Place()) if value.initialized() else value


def _differentiable(op: Any) -> list[list[Any]]:
    """The operands of a PIR op that get a gradient. If it has no rule, assume that all do."""
    if op.name() in ("pd_op.full_like", "pd_op.shape64"):
        return []
    if not pir.has_vjp(op):
        return _operands(op)
    return [slot for slot, wanted in zip(_operands(op), op.get_input_grad_semantics()) if wanted]


def _operands(op: Any) -> list[list[Any]]:
    return [
        value.get_defining_op().operands_source()
        if value.initialized() and value.is_combine()
        else [value]
        for value in op.operands_source()
    ]


def _results(op: Any) -> list[list[Any]]:
    return [
        value.first_use().owner().results()
        if value.initialized() and value.is_combine()
        else [value]
        for value in op.results()
    ]


def _call(node: Node, convert: Callable[[Any], Any]) -> Any:
    """Add the static op for a node, or raise `Inexpressible`.

    A static op may abort the process on arguments that it cannot parse, so none is guessed.
    """
    operands = map_leaves(convert, list((node.params or {}).values()))
    if node.op.splits is Splits.PRODUCT:
        x, y, *bias = (each for each in operands if isinstance(each, pir.Value))
        product = static_ops.matmul(x, y, *products.transposes(node))
        return _binary("add", product, *bias) if bias else product
    if node.op.binary:
        return _binary(node.name, *operands)
    if node.target is not getattr(static_ops, node.name, None):
        raise Inexpressible(node.name)
    args, kwargs = map_leaves(convert, (node.args, node.kwargs))
    return node.target(*args, **kwargs)


def _binary(name: str, *operands: Any) -> Any:
    """Add a binary op. Mixed types are refused, as eager promotes them by rules of its own."""
    dtype, *others = {operand.dtype for operand in operands if isinstance(operand, pir.Value)}
    kinds = {type(operand) for operand in operands} - {pir.Value}
    floating = dtype in (paddle.float32, paddle.float64)
    if (
        others
        or not kinds <= ({int, float} if floating else {int})
        or (kinds and dtype == paddle.bool)
    ):
        raise Inexpressible(name)
    if name == "elementwise_pow" and not isinstance(operands[1], pir.Value):
        return static_ops.pow(*operands)
    x, y = operands
    if not isinstance(x, pir.Value):  # Paddle's second derivatives go wrong if x broadcasts.
        x = static_ops.full(y.shape, x, dtype, Place())
    if not isinstance(y, pir.Value):
        y = static_ops.full([], y, dtype, Place())
    return getattr(static_ops, name)(x, y)
