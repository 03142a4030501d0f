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

The shapes and dtypes of the results come from the first of these that applies:

1. The op's shape rule is certain. Nothing runs, and sizes stay symbolic.
2. The rule gives sizes but is not certain. The op runs eagerly on operands from a dry run, and the
   rule's symbolic sizes are kept if they agree with the real ones.
3. There is no rule, or it declines. The op runs eagerly, and either the symbols in its arguments
   are specialised or its result sizes are taken to depend on data.

A size that depends on data becomes a symbol that its node defines (data_sizes.py), with a hint from
a dry run. If the assumptions allow no such symbol, it stays unknown, and so do the results of all
ops on that tensor.

A call that cannot become a node raises `NotCapturable`, at which the tracer breaks the graph.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.graph import (
    data_sizes,
    eager_probe,
    loops,
    shape_inference,
    size_definitions,
    sizes,
    tapes,
)
from sotjit.graph.aliases import AliasSets
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.calls import CallContext, node_for
from sotjit.graph.constant_propagation import ConstantTensor, constant_of
from sotjit.graph.dry_run import DryRun, NoData
from sotjit.graph.dtypes import INTEGERS, UNDEFINED
from sotjit.graph.eager_probe import Result
from sotjit.graph.ir import Graph, Meta, Node, Var, leaves, map_leaves
from sotjit.graph.ops import no_schema, registry
from sotjit.graph.sizes import Sym


class NotCapturable(Exception):
    """An op call cannot be represented as a node of the graph."""


class NeedsData(NotCapturable):
    """An op call needs a tensor's data at trace time, as for a size. The message says what for."""


class NeedsSize(NotCapturable):
    """The number or rank of an op's results depends on a size that is unknown until run time."""


class Fails(NotCapturable):
    """An op call raises in eager mode too. The eager exception is `__cause__`."""


@dataclass(eq=False)
class TensorHandle:
    """Stands for one tensor object while a graph is built. In-place ops give it a new `var`."""

    var: Var
    constant: ConstantTensor | None = None


class RecordedCall(NamedTuple):
    """An op call that became a node, kept so that `GraphBuilder.repeat` can copy it.

    `found` has a `Result` for each result tensor, nested as the op returns them.
    """

    node: Node
    operands: tuple[Var, ...]
    found: Any


class GraphBuilder:
    """Collects op calls into a graph, and infers the shape and dtype of each result.

    `observed` caches the results of eager runs by call number, for a later builder that gets the
    same calls. With `allows_unknown_sizes`, an op with no shape rule gets unknown result sizes once
    specialising on them has caused recompiles. With `checks`, every op is also run eagerly and
    compared with its shape rule.
    """

    def __init__(
        self,
        assumptions: Assumptions,
        observed: dict[int, Any] | None = None,
        allows_unknown_sizes: bool = False,
        checks: bool = False,
    ) -> None:
        self.assumptions, self.allows_unknown_sizes, self.checks = (
            assumptions,
            allows_unknown_sizes,
            checks,
        )
        self.observed = {} if observed is None else observed
        self.inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.alias_sets = AliasSets()
        self.dry_run = DryRun(self.nodes, self.alias_sets)
        self.calls = self._results = 0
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
        rename = lambda leaf: names[leaf] if type(leaf) is Var else leaf
        node = object.__new__(Node)  # Quicker than `replace`.
        node.__dict__ = vars(old).copy()
        node.args, node.kwargs, node.params = map_leaves(rename, (old.args, old.kwargs, old.params))
        node.writes, (node.filename, node.lineno) = tuple(map(rename, old.writes)), where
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

    def _flags_of_gradients(
        self, node: Node, real_results: list[paddle.Tensor]
    ) -> list[bool | None]:
        """The `stop_gradient` of each gradient that a node returns, or None if there is none.

        Schemas say where first-order gradients flow. Other cases need an eager run to find out.
        """
        args = tapes.gradient_args(node)
        outputs, wrt, blocked, create = args.outputs, args.wrt, args.blocked, args.create_graph
        tape = tapes.tape_of(self.nodes, node)
        reached = {
            *outputs,
            *(var for each in tape for var in tapes.differentiable_inputs(each)),
        } - {*blocked}
        flags = [True if var in reached else None for var in wrt]
        is_known = all(x.rule_applies and x.op.rule and not tapes.is_gradients(x) for x in tape)
        if any(None in var.meta.shape for each in (*tape, node) for var in each.inputs):
            if (
                create
                or any(map(tapes.is_gradients, tape))
                or any(None in x.meta.shape for x in wrt)
            ):
                raise NeedsSize
        elif create or blocked or not is_known:
            if self.calls not in self.observed:
                with _eager_errors():
                    real_results += eager_probe.call(node, self.dry_run.operands(node), create)
                self.observed[self.calls] = [
                    x if x is None else x.stop_gradient for x in real_results
                ]
            return list(self.observed[self.calls])
        return flags

    def constant(self, tensor: TensorHandle) -> ConstantTensor | None:
        """What constant propagation knows of a tensor. None if its memory has been written."""
        return None if self.alias_sets[tensor.var].is_written else tensor.constant

    def contents(self, tensor: TensorHandle, as_formula: bool = True) -> np.ndarray | None:
        """A constant tensor's elements as an array of numbers and `Sym`s, or None if unknown.

        Without a formula for the elements, the symbols that they depend on are specialised.
        """
        if not (constant := self.constant(tensor)) or tensor.var.meta.dtype == "bfloat16":
            return None
        if as_formula and constant.formula is not None:
            return constant.formula
        for symbol in sorted(constant.symbols, key=repr):
            self.assumptions.specialise(symbol)
        with _eager_errors():
            return self.dry_run.contents(tensor.var).numpy().astype(object)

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

    def _find_results(
        self, node: Node, operands: Mapping[Var, TensorHandle], real_results: list[paddle.Tensor]
    ) -> Any:
        """Infer a node's results as nested `Result`s, from its shape rule or an eager run.

        If the op had to run, its real tensors are appended to `real_results`.
        """
        inferred = shape_inference.infer(
            node, self.assumptions, lambda var: self.contents(operands[var])
        )
        if not node.op.has_results:
            if not (inferred and inferred.certain):
                raise NotCapturable
            return []
        if node.random:
            if inferred is None:
                raise NotCapturable
            node.fallible |= not inferred.certain
            node.rule_applies = inferred.certain
            return inferred.results
        if inferred and inferred.certain:
            if self.checks:
                self._check(node, inferred, real_results)
            return inferred.results
        observed = self._observe(node, real_results)
        if inferred and (merged := shape_inference.with_symbolic_sizes(observed, inferred)):
            shape_inference.specialise_single_elements(node, self.assumptions)
            return merged
        node.rule_applies = False
        return self._without_rule(node, operands, observed)

    def _with_data_sizes(
        self,
        node: Node,
        operands: Mapping[Var, TensorHandle],
        found: Any,
        real_results: list[paddle.Tensor],
    ) -> Any:
        """A node's results, with new symbols for their unknown sizes if those can have hints."""
        if not any(isinstance(x, Result) and None in x.meta.shape for x in leaves(found)):
            return found
        if node.random or any(None in var.meta.shape for var in operands):
            return found
        try:
            observed = self._observe(node, real_results)
        except NotCapturable:
            return found
        constants = [*map(self.constant, operands.values())]
        is_constant = all(x and not x.symbols for x in constants) and not any(
            isinstance(leaf, Sym) for leaf in leaves((node.args, node.kwargs))
        )
        return size_definitions.define(node, found, observed, self.assumptions, is_constant)

    def _check(
        self, node: Node, inferred: shape_inference.Inferred, real_results: list[paddle.Tensor]
    ) -> None:
        """Run a node eagerly, and raise `WrongSchema` if its shape rule disagrees."""
        try:
            shape_inference.check(node, self._observe(node, real_results), inferred)
        except Fails as error:
            if not any(each.fallible for each in (*self.nodes, node)):
                shape_inference.check(node, error.__cause__, inferred)
        except NotCapturable:
            pass  # There is no data to check it on.

    def _observe(self, node: Node, real_results: list[paddle.Tensor]) -> Any:
        """Run a node eagerly on operands from a dry run, and describe its results."""
        if self.calls not in self.observed:
            with _eager_errors():
                operands = self.dry_run.operands(node)
                found = eager_probe.run(node, operands)
            self.observed[self.calls] = eager_probe.describe(found, operands)
            real_results += leaves(found)
        return self.observed[self.calls]

    def _without_rule(self, node: Node, operands: Mapping[Var, TensorHandle], observed: Any) -> Any:
        """The results of a node that no shape rule covers, given those of one eager run.

        The observed sizes hold only for this call. So either the symbols in the arguments are
        specialised, or the result sizes are left unknown.
        """
        unknown = any(None in var.meta.shape for var in operands)
        if unknown and node.op.ranked_by_sizes:
            raise NeedsSize
        if not (unknown or node.op.sized_by_data):
            numbers = [*leaves((node.args, node.kwargs))]
            numbers += [size for var in operands for size in var.meta.shape]
            numbers += [
                s
                for x in operands.values()
                if x.constant and node.op.rule
                for s in x.constant.symbols
            ]
            symbols = [number for number in numbers if isinstance(number, Sym)]
            if any(map(self.assumptions.depends_on_data, symbols)):
                if node.op.ranked_by_sizes:
                    raise NeedsSize
                node.fallible = True
            elif not (symbols and self._leaves_unknown(node, observed)):
                for symbol in symbols:
                    self.assumptions.specialise(symbol)
                return observed
        if node.op.writes and not node.op.view:
            return observed.with_shape(node.writes[0].meta.shape)
        return map_leaves(_of_unknown_size, observed)

    def _leaves_unknown(self, node: Node, observed: Any) -> bool:
        """Whether to leave a node's result sizes unknown instead of specialising its symbols.

        That is so if all results are scalars, if they can be checked to have their operands' sizes,
        or if specialising here would cause recompiles.
        """
        shapes = [leaf.meta.shape for leaf in leaves(observed) if isinstance(leaf, Result)]
        if node.params is not None or node.writes or len(shapes) > 3:
            return False
        if self.assumptions.defines_sizes:
            is_futile = self.allows_unknown_sizes and self.assumptions.symbols_vary
            if is_futile or size_definitions.copies_sizes(node, observed):
                return True
        where = node.filename, node.lineno
        changes = self.allows_unknown_sizes and self.assumptions.keeps_changing(where, str(shapes))
        return changes or not any(shapes)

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
        self.dry_run.handles.update((x.var, x) for x in leaves(handles) if type(x) is TensorHandle)
        for var, data in zip(node.outputs, real_results):
            if var:
                self.dry_run.keep(var, data)

    def _var(self, leaf: object) -> Var | None:
        if not isinstance(leaf, Result) or leaf.meta.dtype == UNDEFINED:
            return None
        self._results += 1
        return Var(f"t{self._results}", leaf.meta)


@contextlib.contextmanager
def _eager_errors() -> Iterator[None]:
    """Turn an exception of an eager run into `Fails`, and missing data into `NotCapturable`."""
    try:
        yield
    except NoData:
        raise NotCapturable from None
    except Exception as error:
        raise Fails from error


def _of_unknown_size(leaf: object) -> object:
    return leaf.with_shape((None,) * len(leaf.meta.shape)) if isinstance(leaf, Result) else leaf
