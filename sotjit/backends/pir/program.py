"""Builds PIR programs for a pure graph and its gradients, and runs them on Paddle's executor."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import pir
from paddle.base import core, framework, libpaddle

from sotjit.graph import sizes
from sotjit.graph.ir import Graph, Node, Var, leaves, map_leaves
from sotjit.graph.ops import products
from sotjit.graph.schema import Splits
from sotjit.host import locks

T = TypeVar("T")
_OPS = libpaddle.pir.ops
_NOTHING = core.eager.Tensor(np.zeros(1, "float32"), core.CPUPlace(), name="sotjit_nothing")
_FLAGS = core.globals()
_IN_ORDER = "FLAGS_enable_pir_in_executor_trace_run"
_lock = locks.fork_safe_lock()  # PIR has one insertion point, and Paddle has one set of flags.


class Inexpressible(RuntimeError):
    """PIR has no op that does what the eager call does."""


def statically(build: Callable[[], T]) -> T:
    """Call it where Paddle's ops add to a program.

    Static mode would leak into every thread. A thread with no tracer affects only itself.
    """
    outcome = Future[T]()

    def work() -> None:
        core._switch_tracer(None)
        before = pir.get_current_insertion_point()
        try:
            outcome.set_result(build())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            pir.set_insertion_point(before)

    # Not a pool's thread: `submit` needs a lock that a fork may take before it waits for ours.
    with _lock:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    return outcome.result()


class StaticProgram:
    """A program that is built inside `statically`, and then called with a tensor for each feed."""

    def __init__(self) -> None:
        self.program = pir.Program()
        self.block = self.program.global_block()
        self.feeds: list[str] = []
        self.fetches = 0
        self.executor: Any = None
        pir.set_insertion_point_to_block_end(self.block)

    def feed(self, shape: Sequence[int], dtype: Any) -> Any:
        self.feeds.append(f"feed{len(self.feeds)}")
        return _OPS.data(self.feeds[-1], list(shape), dtype, core.Place())

    def fetch(self, value: Any) -> None:
        pir.set_insertion_point_to_block_end(self.block)
        _OPS.fetch(value, f"fetch{self.fetches}", self.fetches).persistable = True
        self.fetches += 1

    def __call__(self, *tensors: Any) -> list[Any]:
        with _lock:
            if self.executor is None:
                self._prepare()
            for name, tensor in zip(self.feeds, tensors):
                dense = tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()
                core.set_feed_variable(self.scope, dense.get_tensor(), name, 0)
            # Otherwise each executor starts five threads, which a forked child would wait for.
            before, _FLAGS[_IN_ORDER] = _FLAGS[_IN_ORDER], True
            try:
                results = self.executor.run(self.feeds, False)._move_to_list()
            finally:
                _FLAGS[_IN_ORDER] = before
                for name in self.feeds:  # The scope must not keep the caller's memory.
                    core.set_feed_variable(self.scope, _NOTHING.get_tensor(), name, 0)
            # The next run writes to the same memory.
            return [core.eager.Tensor(result, result._place()).clone() for result in results]

    def _prepare(self) -> None:
        if framework.in_cinn_mode():
            libpaddle.pir.apply_cinn_pass(self.program)
        place, self.scope = core.Place(), core.Scope()
        place.set_place(core.CPUPlace())  # Also where new tensors go to a GPU by default.
        self.plan = core.Plan([core.Job("default")], {"default": self.program})
        self.executor = core.StandaloneExecutor(place, self.plan, self.scope)


class Gradient(NamedTuple):
    """`program` takes a result's gradient and the values `reads`, and gives those of `upstream`."""

    program: StaticProgram
    reads: list[Any]
    upstream: list[Var]


class Forward(StaticProgram):
    """The graph's nodes, with `numbers` for its symbols. Nothing is fetched yet."""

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
        ends = {self.values[var].id: var for var in others}
        fed: dict[int, tuple[Any, Any, str]] = {}

        def read(value: Any) -> Any:
            if value.initialized() and value.id not in fed:
                fed[value.id] = value, program.feed(value.shape, value.dtype), program.feeds[-1]
            return fed[value.id][1] if value.initialized() else value

        seed = program.feed(*self._type(result))
        grads = self._pull_back(self.values[result], seed, ends, (), read)
        upstream = [var for key, var in ends.items() if key in grads]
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
        """Make it give gradients of any order, from its inputs and one seed for each order.

        Each step of `path` picks a result, and the new results are its gradients for the inputs
        that have one and for the earlier seeds.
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
        ends: Container[int],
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
            return _among(value, grads) and _among(value, tracked) and value.id not in ends

        for op in reversed(ops):
            outputs, slots = _results(op), _differentiable(op)
            if not any(map(flows, leaves(outputs))) or not slots:
                continue
            if not core.has_vjp(op):
                raise Inexpressible(f"Paddle has no gradient for {op.name()}")
            incoming = map_leaves(lambda v: grads[v.id] if flows(v) else _zeros(v), outputs)
            # An omitted gradient crashes the executor at the next order, so there none is omitted.
            stops = map_leaves(
                lambda v: not (_is_floating(v) if sources else _among(v, tracked)), slots
            )
            found = core.call_vjp(op, *map_leaves(read, [_operands(op), outputs]), incoming, stops)
            for value, grad in zip(leaves(slots), leaves(found)):
                # A gradient op has None for an operand of which it reads only the shape.
                if not _among(value, tracked) or (grad is None and op.name().endswith("_grad")):
                    continue
                if grad is None:
                    raise Inexpressible(f"Paddle has no gradient for {op.name()}")
                grad = _with_gradient(grad) if sources else grad
                grads[value.id] = _OPS.add(grads[value.id], grad) if value.id in grads else grad
        return grads


def _among(value: Any, keys: Container[int]) -> bool:
    return value.initialized() and value.id in keys


def _is_floating(value: Any) -> bool:
    return value.initialized() and value.dtype in (paddle.float32, paddle.float64)


def _with_gradient(grad: Any) -> Any:
    """The same value from primitives, if the op that made it cannot be differentiated."""
    op = grad.get_defining_op()
    if core.has_vjp(op) or not core.has_decomp_vjp(op):
        return grad
    return core.call_decomp_vjp(op)[grad.index()][0]


def _zeros(value: Any) -> Any:
    return _OPS.full(value.shape, 0.0, value.dtype, core.Place()) if value.initialized() else value


def _differentiable(op: Any) -> list[list[Any]]:
    """The operands that a gradient flows to. Without a rule, that may be any."""
    if op.name() in ("pd_op.full_like", "pd_op.shape64"):
        return []
    if not core.has_vjp(op):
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
    """A static op may abort the process on arguments that it cannot parse, so none is guessed."""
    operands = map_leaves(convert, list((node.params or {}).values()))
    if node.op.splits is Splits.PRODUCT:
        x, y, *bias = (each for each in operands if isinstance(each, pir.Value))
        product = _OPS.matmul(x, y, *products.transposes(node))
        return _binary("add", product, *bias) if bias else product
    if node.op.binary:
        return _binary(node.name, *operands)
    if node.target is not getattr(_OPS, node.name, None):
        raise Inexpressible(node.name)
    args, kwargs = map_leaves(convert, (node.args, node.kwargs))
    return node.target(*args, **kwargs)


def _binary(name: str, *operands: Any) -> Any:
    """Eager promotes mixed types by rules of its own, so only plain cases are taken."""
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
        return _OPS.pow(*operands)
    x, y = operands
    if not isinstance(x, pir.Value):  # Paddle's second derivatives go wrong if x broadcasts.
        x = _OPS.full(y.shape, x, dtype, core.Place())
    if not isinstance(y, pir.Value):
        y = _OPS.full([], y, dtype, core.Place())
    return getattr(_OPS, name)(x, y)
