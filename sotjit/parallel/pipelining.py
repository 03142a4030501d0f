"""Streams micro-batches through the stages of a graph, forward and then backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends import selection
from sotjit.config import Options
from sotjit.graph import aliases
from sotjit.graph.ir import Graph, Var
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.tensors import Parameter
from sotjit.parallel import ranks, stages
from sotjit.parallel.capture import Captured, PlanError, among, batch_of, dependents, where
from sotjit.parallel.stages import Stage


def pipeline(
    fn: Callable[..., Any], *, micro_batches: int, reduction: str = "mean", backend: str = "auto"
) -> Any:
    """Run each stage of `fn` on its rank. Every rank passes the whole batch and gets the results.

    Args:
        fn: A function or Layer that traces as one graph, with stages marked by `shard_guard`.
        micro_batches: How many equal parts the tensor arguments are cut into, on dimension 0.
        reduction: "mean" or "sum": how the micro-batches' losses combine. Results with a row for
            each sample are concatenated.
        backend: What compiles the stages, as for `symbolic_translate`.
    """
    if type(micro_batches) is not int or micro_batches < 1:
        raise ValueError(
            f"micro_batches cannot be {micro_batches!r}; the valid values are 1, 2, 3..."
        )
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction cannot be {reduction!r}; the valid values are 'mean', 'sum'")
    return _Pipeline(fn, _PipelineSettings(micro_batches, reduction, Options(backend)))


class _PipelineSettings(NamedTuple):
    micro_batches: int
    reduction: str
    options: Options


class _Pipeline(Captured):
    """The callable that `pipeline` returns. It keeps a schedule for each traced graph."""

    def __init__(self, target: Callable[..., Any], settings: _PipelineSettings) -> None:
        super().__init__(target)
        self._settings = settings
        self._schedules: dict[Graph, _PipelineSchedule] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch, count = batch_of(args, kwargs), self._settings.micro_batches
        for x in batch:
            if x.shape[0] % count or not x.shape[0]:
                raise PlanError(f"{count} micro-batches do not divide a batch of {x.shape[0]}")

        def run(graph: Graph, tensors: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
            if graph not in self._schedules:
                self._schedules[graph] = _PipelineSchedule(graph, self._settings)
            return _PipelineRun(
                self._schedules[graph], tensors, among(graph, tensors, batch)
            ).forward()

        shapes = [(x, [x.shape[0] // count, *x.shape[1:]]) for x in batch]
        return self._call(run, shapes, args, kwargs)


class _Event(NamedTuple):
    """One entry of a pipeline's schedule: send `var` to the stage, or run it if `var` is None."""

    micro: int
    stage: Stage
    var: Var | None


class _PipelineSchedule:
    """A graph's stages, and the order in which they run micro-batches and exchange tensors.

    All ranks go through the same list of events, so every send meets its receive.
    """

    def __init__(self, graph: Graph, settings: _PipelineSettings) -> None:
        self.graph, self.settings, self.stages = graph, settings, stages.cut(graph)
        self.rank, self.size = ranks.position()
        for stage in self.stages:
            stage.rank = stage.rank if self.size > 1 else 0
            if stage.rank >= self.size:
                raise PlanError(
                    f"stage {stage.number} ({where(stage.graph.nodes[0])}) is for rank "
                    f"{stage.rank}, but there are {self.size} ranks"
                )
        self.producers = {var: stage for stage in self.stages for var in stage.graph.outputs}
        self.mutable = aliases.mutable(graph)
        self.functions = {
            stage: selection.compile_graph(stage.graph, settings.options).run
            for stage in self.stages
            if stage.rank == self.rank
        }
        self.events: list[_Event] = []
        for tick in range(settings.micro_batches + len(self.stages) - 1):
            busy = [(tick - at, stage) for at, stage in enumerate(self.stages)]
            busy = [(micro, stage) for micro, stage in busy if 0 <= micro < settings.micro_batches]
            for micro, stage in busy:
                crossing = (var for var in stage.graph.inputs if var in self.producers)
                self.events += (_Event(micro, stage, var) for var in crossing)
            self.events += (_Event(micro, stage, None) for micro, stage in busy)

    def move(
        self, var: Var, tensor: paddle.Tensor, source: int, target: int
    ) -> paddle.Tensor | None:
        """Send a tensor between two ranks. Returns it on the `target` rank, and None elsewhere."""
        if self.rank == source and source != target:
            ranks.send(tensor, target)
        if self.rank != target:
            return None
        return tensor if source == target else ranks.receive(_zeros(var), source)


def _zeros(var: Var) -> paddle.Tensor:
    return paddle.zeros(var.meta.shape, var.meta.dtype)


def _leaf(tensor: paddle.Tensor, var: Var) -> paddle.Tensor:
    leaf = tensor.detach()
    leaf.stop_gradient = var.meta.stop_gradient
    return leaf


def _take_gradient(leaf: paddle.Tensor) -> paddle.Tensor:
    gradient = paddle.zeros_like(leaf) if leaf.grad is None else leaf.grad.detach().clone()
    leaf.clear_gradient(False)
    return gradient


class _PipelineRun:
    """The state of one call of a pipeline, for its forward pass and its backward pass.

    Each stage and micro-batch has an autograd graph of its own, which starts from fresh leaves.
    """

    def __init__(
        self, schedule: _PipelineSchedule, tensors: Sequence[paddle.Tensor], batch: frozenset[Var]
    ) -> None:
        self.schedule, self.batch, self.count = schedule, batch, schedule.settings.micro_batches
        self.tensors = dict(zip(schedule.graph.inputs, tensors))
        self.inputs = {var: _leaf(tensor, var) for var, tensor in self.tensors.items()}
        self.varying = dependents(schedule.graph, batch)
        self.made: dict[tuple[int, Var], paddle.Tensor] = {}
        self.received: dict[_Event, paddle.Tensor] = {}

    def forward(self) -> list[paddle.Tensor]:
        schedule = self.schedule
        for event in schedule.events:
            micro, stage, var = event
            if var:
                source = schedule.producers[var].rank
                moved = schedule.move(var, self.made.get((micro, var)), source, stage.rank)
                self.received[event] = None if moved is None else _leaf(moved, var)
            elif stage.rank == schedule.rank:
                arguments = [self._argument(micro, stage, var) for var in stage.graph.inputs]
                results = schedule.functions[stage](*arguments)
                self.made.update(((micro, y), x) for y, x in zip(stage.graph.outputs, results))
        outputs = {var: self._output(var) for var in schedule.graph.outputs}
        if tracked := {var: y for var, y in outputs.items() if not var.meta.stop_gradient}:
            with paddle.set_grad_enabled(True):
                outputs.update(self._attach(tracked))
        return list(outputs.values())

    def _argument(self, micro: int, stage: Stage, var: Var) -> paddle.Tensor:
        if var in self.batch:
            rows = var.meta.shape[0]
            return self.inputs[var][micro * rows : (micro + 1) * rows]
        if var in self.inputs:
            return self.inputs[var]
        leaf = self.received[_Event(micro, stage, var)]
        return leaf.clone() if var in self.schedule.mutable else leaf

    def _has_rows(self, var: Var) -> bool:
        shape = var.meta.shape
        return (
            var in self.varying
            and bool(shape)
            and any(shape[0] % x.meta.shape[0] == 0 for x in self.batch)
        )

    def _is_averaged(self, var: Var) -> bool:
        return self.schedule.settings.reduction == "mean" or var not in self.varying

    def _output(self, var: Var) -> paddle.Tensor:
        """Combine the micro-batches' values of one output, and broadcast it to every rank."""
        schedule, source = self.schedule, self.schedule.producers[var].rank
        parts = [
            self.made[micro, var].detach() if source == schedule.rank else _zeros(var)
            for micro in range(self.count)
        ]
        if self._has_rows(var):
            result = paddle.concat(parts)
        elif var not in self.varying:
            result = parts[0]
        elif parts[0].is_floating_point():
            result = sum(parts[1:], parts[0]) / (self.count if self._is_averaged(var) else 1)
        else:  # A count.
            result = paddle.stack(parts).sum(0).astype(parts[0].dtype)
        return ranks.broadcast(result, source) if schedule.size > 1 else result

    def _attach(self, outputs: dict[Var, paddle.Tensor]) -> dict[Var, paddle.Tensor]:
        """Join all outputs into one autograd node, whose backward pass runs the pipeline's."""
        schedule = self.schedule
        dtype = "float64" if any(var.meta.dtype == "float64" for var in outputs) else "float32"
        flat = paddle.concat([y.reshape([-1]).astype(dtype) for y in outputs.values()])
        sizes = {var: y.size for var, y in outputs.items()}
        mine, shared = [], []
        for var, tensor in self.tensors.items():
            if not var.meta.stop_gradient:
                users = {stage.rank for stage in schedule.stages if var in stage.graph.inputs}
                if schedule.size > 1 and (len(users) > 1 or not isinstance(tensor, Parameter)):
                    shared.append(var)
                elif schedule.rank in users:
                    mine.append(var)
        anchor = paddle.zeros(
            [], dtype
        )  # A rank with nothing to train must still pass gradients on.
        anchor.stop_gradient = False

        def backward(seed: paddle.Tensor) -> list[paddle.Tensor]:
            self._backward(dict(zip(sizes, seed.split(list(sizes.values())))))
            gradients = [_take_gradient(self.inputs[var]) for var in mine]
            gradients += [ranks.total(_take_gradient(self.inputs[var])) for var in shared]
            return [paddle.zeros([], dtype), *gradients]

        upstream = [anchor, *(self.tensors[var] for var in mine + shared)]
        positions, tensors = range(1, len(upstream) + 1), [flat, *upstream]

        def backward_for(wanted: bridge.Indices, create_graph: bool) -> bridge.Backward:
            if create_graph:
                raise PlanError("a pipeline has gradients of the first order only")
            return bridge.select(bridge.Backward(backward, ()), positions, wanted)

        bridge.attach([bridge.Bridge(0, positions, (), backward_for)], tensors, ())
        parts = tensors[0].split(list(sizes.values()))
        return {
            var: part.reshape(y.shape).astype(y.dtype)
            for (var, y), part in zip(outputs.items(), parts)
        }

    def _backward(self, seeds: dict[Var, paddle.Tensor]) -> None:
        schedule, grads = self.schedule, {}
        for var, seed in seeds.items():
            if self._has_rows(var):
                parts = seed.split(self.count)
            else:
                parts = [seed / self.count if self._is_averaged(var) else seed] * self.count
            for micro, part in enumerate(parts):
                grads[micro, var] = part.reshape(var.meta.shape).astype(var.meta.dtype)
        for event in reversed(schedule.events):
            micro, stage, crossing = event
            if crossing and not crossing.meta.stop_gradient:
                leaf, key = self.received[event], (micro, crossing)
                gradient = None if leaf is None else _take_gradient(leaf)
                moved = schedule.move(
                    crossing, gradient, stage.rank, schedule.producers[crossing].rank
                )
                if moved is not None:
                    grads[key] = grads[key] + moved if key in grads else moved
            elif not crossing and stage.rank == schedule.rank:
                if keys := [(micro, y) for y in stage.graph.outputs if (micro, y) in grads]:
                    # The outer backward pass frees all of this, unless it has `retain_graph`.
                    paddle.autograd.backward(
                        [self.made[key] for key in keys], [grads.pop(key) for key in keys], True
                    )
