"""Plans a function's sharding, and runs a plan: each rank calls the ops eagerly on its shards."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.backends import eager
from sotjit.graph import aliases
from sotjit.graph.ir import Graph, Node, Var, leaves, map_leaves
from sotjit.graph.ops.products import transposes
from sotjit.graph.schema import Splits
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import Parameter, share_data_to
from sotjit.parallel import axes, layouts, ranks, resharding
from sotjit.parallel.capture import Captured, among, batch_of
from sotjit.parallel.layouts import Layout
from sotjit.parallel.planning import DATASETS, MODES, Plan, Planner
from sotjit.parallel.strategies import OpSharding

# The layout of each parameter that a plan has sharded or replicated, by id. It never changes.
_parameter_layouts: dict[int, tuple[weakref.ref[paddle.Tensor], Layout]] = {}


def plan(
    fn: Callable[..., Any],
    *args: Any,
    devices: int,
    mode: str = "semi_auto",
    dataset: str = "data_parallel",
) -> Plan:
    """Return the sharding plan of `fn` for `devices`. It calls `fn` once, in this process alone.

    Args:
        fn: A function or Layer that traces as one graph.
        args: Its arguments, with the whole batch of all the devices.
        devices: The number of devices to plan for.
        mode: "semi_auto" makes the ops with no strategy data parallel. "auto" chooses for them by
            the cost model.
        dataset: "data_parallel" if each device has its rows of the arguments and the results, or
            "full_batch" if each has them whole.
    """
    _require_options(mode, dataset)
    if type(devices) is not int or devices < 1:
        raise ValueError(f"devices cannot be {devices!r}; the valid values are 1, 2, 3...")
    made: list[Plan] = []
    results: dict[int, tuple[paddle.Tensor, Layout]] = {}

    def run(graph: Graph, tensors: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
        batch = among(graph, tensors, batch_of(args, {}))
        made.append(_plan(graph, tensors, batch, devices, mode, dataset))
        outputs = eager.compile_graph(graph).run(*tensors)
        results.update(
            (id(y), (y, made[0].output_layouts[var])) for y, var in zip(outputs, graph.outputs)
        )
        return outputs

    returned = _flatten(Captured(fn)._call(run, (), args, {}))
    made[0].outputs = [results[id(y)][1].splits for y in returned if id(y) in results and y.ndim]
    return made[0]


def parallelize(
    fn: Callable[..., Any], *, mode: str = "semi_auto", dataset: str = "data_parallel"
) -> Any:
    """Run `fn` by its plan on all the ranks, each of which must make the same calls.

    Under "data_parallel" a rank passes and gets its own rows. Under "full_batch" it passes and
    gets them all. At the first call, a parameter takes rank 0's value, and a sharded one shrinks
    to this rank's slice.
    """
    _require_options(mode, dataset)
    return _Parallel(fn, mode, dataset)


def gather(parameter: paddle.Tensor, piece: paddle.Tensor | None = None) -> paddle.Tensor:
    """The whole value of a parameter that may be sharded. Every rank must call this.

    `piece` is a tensor to gather instead, with the same layout, such as its gradient.
    """
    piece = (parameter if piece is None else piece).detach()
    known = _parameter_layouts.get(id(parameter))
    return resharding.assemble(piece, known[1]) if known else piece


def _require_options(mode: str, dataset: str) -> None:
    for name, value, valid in (("mode", mode, MODES), ("dataset", dataset, DATASETS)):
        if value not in valid:
            choices = ", ".join(map(repr, valid))
            raise ValueError(f"{name} cannot be {value!r}; the valid values are {choices}")


def _flatten(result: Any) -> list[Any]:
    """The leaves of a function's result, including those in the fields of a dataclass or object."""
    found: list[Any] = []
    for leaf in leaves(result):
        has_fields = hasattr(leaf, "__dict__") and not isinstance(leaf, paddle.Tensor)
        found += leaves(vars(leaf)) if has_fields else [leaf]
    return found


def _plan(
    graph: Graph,
    tensors: Sequence[paddle.Tensor],
    batch: frozenset[Var],
    devices: int,
    mode: str,
    dataset: str,
) -> Plan:
    given = {}
    for var, tensor in zip(graph.inputs, tensors):
        if id(tensor) in _parameter_layouts and tuple(tensor.shape) != var.meta.shape:
            given[var] = _parameter_layouts[id(tensor)][1]
        elif id(tensor) in _parameter_layouts or not isinstance(tensor, Parameter):
            is_split = var in batch and dataset == "data_parallel"
            given[var] = layouts.by_rows(var.meta.shape, devices if is_split else 1)
    return Planner(graph, batch, given, devices).plan(mode, dataset)


class _Parallel(Captured):
    """The callable that `parallelize` returns. It keeps a plan for each traced graph."""

    def __init__(self, target: Callable[..., Any], mode: str, dataset: str) -> None:
        super().__init__(target)
        self._mode, self._dataset = mode, dataset
        self._programs: dict[tuple[Graph, frozenset[Var]], _ShardedGraph] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        devices, batch = ranks.position()[1], batch_of(args, kwargs)

        def run(graph: Graph, tensors: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
            key = graph, among(graph, tensors, batch)
            if key not in self._programs or not self._programs[key].fits(tensors):
                chosen = _plan(graph, tensors, key[1], devices, self._mode, self._dataset)
                self._programs[key] = _ShardedGraph(graph, chosen)
            return self._programs[key].run(tensors)

        shapes = [
            (parameter, layout.whole_shape(parameter.shape))
            for reference, layout in list(_parameter_layouts.values())
            if layout.pieces > 1 and (parameter := reference()) is not None
        ]
        if self._dataset == "data_parallel":
            shapes += [(x, [x.shape[0] * devices, *x.shape[1:]]) for x in batch]
        return self._call(run, shapes, args, kwargs)


def _shard_parameter(parameter: paddle.Tensor, layout: Layout) -> None:
    """Replace a parameter's data by this rank's shard of rank 0's value, and note its layout."""
    key, everywhere = id(parameter), layouts.whole(parameter.ndim)
    if ranks.position()[1] > 1:
        gradient = parameter.grad
        piece = resharding.cut(ranks.broadcast(parameter, 0), everywhere, layout)
        share_data_to(piece, parameter)
        if gradient is not None:
            parameter.grad = resharding.cut(gradient, everywhere, layout)
    _parameter_layouts[key] = (
        weakref.ref(parameter, lambda _: _parameter_layouts.pop(key, None)),
        layout,
    )


class _ShardedGraph:
    """A graph with its plan, which runs this rank's share of each op and reshards between ops."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.mutable, self.dead = aliases.mutable(graph), eager.last_uses(graph)

    def fits(self, tensors: Sequence[paddle.Tensor]) -> bool:
        """Whether the parameters among `tensors` have the layouts that this plan expects.

        Parameters that another plan has sharded differently may pass the same guards.
        """
        known = ((var, _parameter_layouts.get(id(x))) for var, x in zip(self.graph.inputs, tensors))
        return all(found[1] == self.plan.stored_layouts[var] for var, found in known if found)

    def run(self, tensors: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        graph, plan = self.graph, self.plan
        held: dict[
            Var, dict[Layout, paddle.Tensor]
        ] = {}  # Each tensor in every layout that was needed.

        def get(var: Var, wanted: Layout) -> paddle.Tensor:
            forms = held[var]
            if wanted not in forms:
                source = next((layout for layout in forms if layout.contains(wanted)), None)
                if source is None:
                    source, stored = layouts.whole(len(wanted.dims)), plan.stored_layouts[var]
                    forms[source] = resharding.make_whole(forms[stored], stored)
                piece = resharding.cut(forms[source], source, wanted)
                if var in self.mutable:
                    return piece
                forms[wanted] = piece
            return forms[wanted]

        for var, tensor in zip(graph.inputs, tensors):
            if isinstance(tensor, Parameter) and id(tensor) not in _parameter_layouts:
                _shard_parameter(tensor, plan.stored_layouts[var])
            held[var] = {
                plan.stored_layouts[var]: resharding.enter(tensor, plan.stored_layouts[var])
            }
        with paddle.set_grad_enabled(True):  # A piece may be reused by a node with gradients.
            for node, choice in plan.choices.items():
                pieces = list(map(get, axes.operands(node), choice.inputs))
                with paddle.set_grad_enabled(node.grad_enabled):
                    results = leaves(call_on_pieces(node, choice, pieces))
                for result, piece in zip(node.outputs, results):
                    if result:
                        held[result] = {plan.stored_layouts[result]: piece}
                    if result and result in self.mutable:
                        everywhere = layouts.whole(piece.ndim)
                        held[result] = {everywhere: get(result, everywhere)}
                for var in self.dead[node]:
                    del held[var]
            return [
                resharding.leave(get(y, plan.output_layouts[y]), plan.output_layouts[y])
                for y in graph.outputs
            ]


def call_on_pieces(node: Node, choice: OpSharding, pieces: Sequence[paddle.Tensor]) -> Any:
    """Run this rank's share of a node on its shards of the operands."""
    if choice.ways > 1:
        layout, result = choice.outputs[0], node.outputs[0]
        assert layout and result
        addends = math.prod(split.ways for split in layout.summed)
        if node.op.splits is Splits.RESHAPE:
            return pieces[0].reshape(layout.local_shape(result.meta.shape))
        if node.op.splits is Splits.PRODUCT:
            product = c_ops.matmul(pieces[0], pieces[1], *transposes(node))
            return product + pieces[2] / addends if len(pieces) > 2 else product
        if node.op.reduce_kind == "mean" and addends > 1:
            return _call(node, pieces) / addends
    return _call(node, pieces)


def _call(node: Node, pieces: Sequence[paddle.Tensor]) -> Any:
    local = dict(zip(axes.operands(node), pieces))
    args, kwargs = map_leaves(
        lambda leaf: local[leaf] if isinstance(leaf, Var) else leaf, (node.args, node.kwargs)
    )
    return node.target(*args, **kwargs)
