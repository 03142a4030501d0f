"""Builds a graph from calls of Paddle's ops, without making those calls.

The tracer and the loader of saved models both hand their op calls to a `GraphBuilder`, with a
`TensorHandle` in place of each tensor. Each call becomes a node, and returns handles for its
results. With `x` of shape [n, 4] and `w` of shape [4, 8], the calls

    y = matmul(x, w)
    y.tanh_()

become

    t1: float32[n, 8] = matmul(x0, x1)
    t2: float32[n, 8] = tanh_(t1)

A `Var` is assigned only once, so the in-place call moves the handle `y` from `t1` to `t2`.

`result_inference` finds the shapes and dtypes of the results. A call that cannot become a node
raises `NotCapturable`, at which the tracer breaks the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph import (
    data_sizes,
    loops,
    shape_inference,
    sizes,
    tapes,
)
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.calls import CallContext, node_for
from sotjit.graph.constant_propagation import constant_of
from sotjit.graph.dtypes import INTEGERS, UNDEFINED
from sotjit.graph.eager_probe import Result
from sotjit.graph.ir import Graph, Meta, Node, Var, leaves, map_leaves, with_vars
from sotjit.graph.ops import no_schema, registry
from sotjit.graph.result_inference import NeedsData, NotCapturable, ResultInference, TensorHandle
from sotjit.graph.sizes import Sym


class RecordedCall(NamedTuple):
    """An op call that became a node, kept so that `GraphBuilder.repeat` can copy it.

    `found` has a `Result` for each result tensor, nested as the op returns them.
    """

    node: Node
    operands: tuple[Var, ...]
    found: Any


class GraphBuilder(ResultInference):
    """Collects op calls into a graph. It takes the arguments of `ResultInference`."""

    def __init__(
        self,
        assumptions: Assumptions,
        observed: dict[int, Any] | None = None,
        allows_unknown_sizes: bool = False,
        checks: bool = False,
    ) -> None:
        super().__init__(assumptions, observed, allows_unknown_sizes, checks)
        self.inputs: list[Var] = []
        self._results = 0
        self._size_values: dict[Sym, Var] = {}
        self.last: RecordedCall | None = None
        self.open_loops = 0  # How many loops will take the nodes now being added as their body.

    def input(self, meta: Meta, data: paddle.Tensor | None = None) -> TensorHandle:
        """Add a graph input. `data` is its real tensor, for dry runs.

        Without `data`, an op that depends on this input is captured only if it needs no dry run.
        """
        self.inputs.append(var := Var(f"x{len(self.inputs)}", meta))
        self.dry_run.inputs[var] = data
        return TensorHandle(var)

    def call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        context: CallContext,
    ) -> Any:
        """Add a node for `target(*args, **kwargs)`, and return the call's results.

        Tensors are `TensorHandle`s, in both the arguments and the results.
        """
        self.calls += 1
        name = registry.name_of(target)
        if not no_schema.is_capturable(name) or kwargs.get("out") is not None:
            raise NotCapturable
        args = tuple(self._argument(name, at, value) for at, value in enumerate(args))
        kwargs = {key: self._argument(name, key, value) for key, value in kwargs.items()}
        operands = {x.var: x for x in leaves((args, kwargs)) if isinstance(x, TensorHandle)}
        for var in operands:
            var.meta = var.meta._replace(
                shape=tuple(map(self.assumptions.simplify, var.meta.shape))
            )
        variables = map_leaves(
            lambda x: x.var if isinstance(x, TensorHandle) else x, (args, kwargs)
        )
        node = node_for(target, variables[0], variables[1], context, self.assumptions)
        real_results: list[paddle.Tensor] = []
        found = self._find_results(node, operands, real_results)
        if self.assumptions.defines_sizes:
            found = self._with_data_sizes(node, operands, found, real_results)
        if not node.op.has_results or any(isinstance(leaf, Result) for leaf in leaves(found)):
            return self._add(node, operands, found, real_results)
        if node.writes or node.random or found not in (NotImplemented, True, False):
            raise NotCapturable
        return found  # An operator that does not know its other operand.

    def repeat(
        self, recorded: RecordedCall, tensors: Sequence[TensorHandle], where: tuple[str, int]
    ) -> Any:
        """Add a copy of a recorded call on other operands, skipping shape inference.

        `tensors` must match the original operands in everything but their data. `where` is the new
        node's file and line.
        """
        old, names = recorded.node, {var: x.var for var, x in zip(recorded.operands, tensors)}
        node = object.__new__(Node)  # Quicker than `replace`.
        node.__dict__ = vars(old).copy()
        node.args, node.params = with_vars(old.args, names), with_vars(old.params, names)
        node.kwargs = with_vars(old.kwargs, names) if old.kwargs else {}
        node.writes = old.writes and with_vars(old.writes, names)
        node.filename, node.lineno = where
        return self._add(node, {x.var: x for x in tensors}, recorded.found, ())

    def gradients(
        self,
        roots: Sequence[tuple[TensorHandle, TensorHandle | None]],
        wrt: Sequence[TensorHandle],
        blocked: Sequence[TensorHandle],
        retain: bool,
        create: bool,
        context: CallContext,
    ) -> list[TensorHandle | None]:
        """Add a node for a backward pass, like `paddle.grad`, and return the gradients of `wrt`.

        `roots` pairs each output with its seed gradient. An unused tensor's gradient is None.
        """
        self.calls += 1
        tensors = *map(list, zip(*roots)), list(wrt), list(blocked)
        outputs, seeds, sources, stops = map_leaves(lambda x: x and x.var, tensors)
        args = tapes.GradientArgs(outputs, seeds, sources, stops, retain, create)
        node = tapes.gradients_node(args)
        node.grad_enabled, (_, node.marks, node.filename, node.lineno) = create, context
        real_results: list[paddle.Tensor] = []
        flags = self._flags_of_gradients(node, real_results)
        metas = [x.var.meta._replace(stop_gradient=bool(flag)) for x, flag in zip(wrt, flags)]
        node.outputs = tuple(
            None if flag is None else self._var(Result(meta)) for flag, meta in zip(flags, metas)
        )
        handles = [TensorHandle(var) if var else None for var in node.outputs]
        self._append(node, handles, real_results)
        return handles

    def truncate(self, count: int) -> None:
        """Remove all but the first `count` nodes."""
        for node in reversed(self.nodes[count:]):
            self.alias_sets.remove(node)
        del self.nodes[count:]

    def loop(
        self, loop: loops.Loop, operands: Sequence[Var], count: sizes.Size
    ) -> list[TensorHandle]:
        """Add a node that runs `loop` for `count` turns, and return its results."""
        self.calls += 1
        body = loop.body
        found = [Result(var.meta) for var in body.carried]
        found += (Result(x.meta).with_shape((count, *x.meta.shape)) for x in body.stacked)
        results = [var for var in map(self._var, found) if var]
        node = loops.loop_node(loop, operands, count, results, body.nodes[0])
        real_results: list[paddle.Tensor] = []
        if self.checks and not node.random:
            self._check(node, shape_inference.Inferred(found, True), real_results)
        self._append(node, handles := [*map(TensorHandle, results)], real_results)
        return handles

    def value_of(self, data_size: Sym) -> Var:
        """A tensor that holds a data size, so that the graph can return it."""
        return self._size_values.setdefault(data_size, Var(f"{data_size}_value", Meta((), "int64")))

    def finish(
        self, outputs: list[Var], grad_enabled: bool = True, parameters: Collection[Var] = ()
    ) -> Graph:
        """Return the finished graph, with its sizes simplified and its unused inputs dropped."""
        used: dict[Var, None] = {}
        numbers: set[Sym] = set()

        def simplify(leaf: Any) -> Any:
            if type(leaf) is Sym:
                numbers.add(leaf := self.assumptions.simplify(leaf))
            return leaf

        @functools.cache
        def simplified(meta: Meta) -> Meta:
            return meta._replace(shape=tuple(map(simplify, meta.shape)))

        nodes = self._without_dead_updates(outputs)
        for node in nodes:
            used.update(dict.fromkeys([*node.inputs, *filter(None, node.outputs)]))
            if Sym in map(type, leaves((node.args, node.kwargs))):
                node.args, node.kwargs, node.params = map_leaves(
                    simplify, (node.args, node.kwargs, node.params)
                )
        for var in used:
            var.meta = simplified(var.meta)
        symbols = set[Sym]().union(*map(sizes.symbols_in, (*numbers, *self.assumptions.checks)))
        if self.assumptions.data_sizes:
            symbols -= self.assumptions.data_sizes.keys()
            nodes = [*data_sizes.with_checks(nodes, self.assumptions, self._size_values)]
        inputs = [var for var in self.inputs if var in used]
        weights = [var for var in inputs if var in parameters]
        graph = Graph(inputs, sorted(symbols, key=repr), nodes, outputs, grad_enabled, weights)
        graph.conditions = repr(self.assumptions.outcomes)
        return graph

    def _without_dead_updates(self, outputs: Sequence[Var]) -> list[Node]:
        """The nodes, without result-less writes to memory that nothing reads afterwards.

        An example is the zeroing of a gradient that is no longer referenced.
        """
        if all(node.op.has_results for node in self.nodes):
            return self.nodes
        alias_sets, needed = self.alias_sets, []
        saved = (var for node in self.nodes for var in node.saved_tensors)
        read = {alias_sets[var] for var in (*self.inputs, *outputs, *saved)}
        for node in reversed(self.nodes):
            if node.op.has_results or any(alias_sets[var] in read for var in node.writes):
                needed.append(node)
                read.update(alias_sets[var] for var in node.inputs)
        return needed[::-1]

    def _argument(self, name: str, position: int | str, value: Any) -> Any:
        """Replace the integer tensors that stand for sizes or axes in an argument by numbers."""
        if not (tensors := [leaf for leaf in leaves(value) if isinstance(leaf, TensorHandle)]):
            return value
        parameter = registry.parameter_at(name, position)
        if parameter and parameter.needs_data and not all(map(self.constant, tensors)):
            raise NeedsData(f"a size or an axis of {name}")
        if not (parameter.takes_tensors if parameter else no_schema.takes_tensors(name, position)):
            numbers = self._numbers(value)
            is_single = isinstance(value, TensorHandle) and value.var.meta.shape == (1,)
            if parameter and is_single and value is not numbers and not parameter.fits(numbers):
                return numbers[0]
            return numbers
        if isinstance(value, tuple):
            return tuple(self._numbers(key) if isinstance(key, slice) else key for key in value)
        return value

    def _numbers(self, value: Any, nested: bool = False) -> Any:
        if isinstance(value, list | tuple | slice):
            return map_leaves(lambda leaf: self._numbers(leaf, nested=True), value)
        if not isinstance(value, TensorHandle) or value.var.meta.dtype not in INTEGERS:
            return value
        if (data := self.contents(value)) is None:
            raise NeedsData("a size or an axis")
        return data.item() if nested and data.size == 1 else data.tolist()

    def _add(
        self,
        node: Node,
        operands: Mapping[Var, TensorHandle],
        found: Any,
        real_results: Sequence[paddle.Tensor],
    ) -> Any:
        self.last = RecordedCall(node, tuple(operands), found)
        node.outputs = tuple(map(self._var, leaves(found)))
        known = {var: self.constant(tensor) for var, tensor in operands.items()}
        constant = constant_of(
            node, known, self.assumptions, lambda var: self.contents(operands[var])
        )
        outputs = iter(node.outputs)

        def handle(leaf: Any) -> Any:
            if (var := next(outputs)) is None:
                return UNDEFINED if isinstance(leaf, Result) else leaf
            if leaf.same_as is None:
                return TensorHandle(var, constant)
            tensor = list(operands.values())[leaf.same_as]
            tensor.var = var
            return tensor

        handles = map_leaves(handle, found)
        self._append(node, handles, real_results)
        return handles

    def _append(self, node: Node, handles: Any, real_results: Sequence[paddle.Tensor]) -> None:
        """Append a node to the graph, the alias analysis and the dry run.

        `real_results` has the node's real tensors if it was run eagerly, and is otherwise empty.
        """
        self.nodes.append(node)
        self.alias_sets.add(node)
        self.dry_run.add(node)
        for handle in leaves(handles):
            if type(handle) is TensorHandle:
                self.dry_run.handles[handle.var] = handle
        for var, data in zip(node.outputs, real_results):
            if var:
                self.dry_run.keep(var, data)

    def _var(self, leaf: object) -> Var | None:
        if not isinstance(leaf, Result) or leaf.meta.dtype == UNDEFINED:
            return None
        self._results += 1
        return Var(f"t{self._results}", leaf.meta)
