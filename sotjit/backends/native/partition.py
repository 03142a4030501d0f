"""Decides which nodes run natively, and gathers them into segments between the eager ones.

A segment is a pure function of its inputs with fresh outputs, apart from batch norm's running
statistics. So a view or a write stays eager wherever its aliasing could be seen.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import _C_ops

from sotjit.graph.ir import Graph, Meta, Node, Var
from sotjit.prims import build, lowerings
from sotjit.prims.dtypes import DTYPES

_DEPEND_ON_STRIDES = ("contiguous", "view_shape")
_KEEP_CONTIGUOUS = ("reshape", "view_shape", "flatten", "squeeze", "unsqueeze", "contiguous")


def _draw_mask(shape: list[int], rate: float, seed: int, fix_seed: bool) -> Any:
    ones = _C_ops.full(shape, 1.0, paddle.float32, paddle.CPUPlace())
    kept: Any = _C_ops.dropout(ones, None, rate, False, "downgrade_in_infer", seed, fix_seed)
    return kept.astype("bool")


def _apply_mask(x: Any, mask: Any, kept: float) -> Any:
    return paddle.where(mask, x / kept, paddle.zeros_like(x))


def used_in(graph: Graph) -> set[Var]:
    return set(graph.outputs).union(*(node.inputs for node in graph.nodes))


def separate_draws(node: Node, used: set[Var]) -> list[Node]:
    """Dropout's mask needs no data, so Paddle can draw it before the segment that applies it."""
    params = node.params
    if node.name != "dropout" or not params or params["is_test"] or params["seed_tensor"]:
        return [node]
    rate, (out, *others) = params["rate"], node.outputs
    drops_some = type(rate) is float and 0 < rate < 1
    if not (drops_some and out and _is_plain(out) and used.isdisjoint(others)):
        return [node]
    mask = Var(f"{out.name}_mask", Meta(out.meta.shape, "bool"))
    kept = 1 - build.single(rate) if params["mode"] == "upscale_in_train" else 1.0
    draw = (list(mask.meta.shape), rate, params["seed"], params["fix_seed"])
    use = {"x": params["x"], "mask": mask, "kept": kept}
    plain = dataclasses.replace(node, kwargs={}, views=False)
    return [
        dataclasses.replace(plain, name="draw_mask", target=_draw_mask, args=draw, outputs=(mask,)),
        dataclasses.replace(
            plain,
            name="apply_mask",
            target=_apply_mask,
            args=tuple(use.values()),
            params=use,
            outputs=(out,),
            random=False,
        ),
    ]


def _is_plain(var: Var) -> bool:
    meta = var.meta
    return meta.dtype in DTYPES and meta.device == "cpu" and not {None, 0} & set(meta.shape)


def _lowers(node: Node, used: set[Var]) -> bool:
    """Whether a rule gives every result that is used, and with a gradient where eager has one."""
    if node.random or not all(map(_is_plain, lowerings.operands(node))):
        return False
    results = [var for var in node.outputs if var and (var in used or var is node.outputs[0])]
    if not all(map(_is_plain, results)):
        return False
    values = {
        x: build.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient)
        for x in lowerings.operands(node)
    }
    try:
        lowered = lowerings.lower(node, values)
    except build.Unsupported:
        return False
    return all(
        var in lowered and lowered[var].tracked != var.meta.stop_gradient
        for var in results
        if var in used
    )


def updates_statistics(node: Node) -> bool:
    return bool(node.writes) and node.name == "batch_norm"


class _Memory(NamedTuple):
    """The nodes that view and that write one piece of memory."""

    views: list[Node]
    writes: list[Node]
    tensors: list[Var]


def _memories(graph: Graph) -> dict[Var, _Memory]:
    """All memory that is viewed or written, by the first tensor to have it."""
    memories: dict[Var, _Memory] = {}
    origin: dict[Var, Var] = {}
    for node in graph.nodes:
        for var in node.writes or node.inputs[: node.views]:
            base = origin.get(var, var)
            memory = memories.setdefault(base, _Memory([], [], [base]))
            (memory.writes if node.writes else memory.views).append(node)
            if not updates_statistics(node):
                results = [result for result in node.outputs if result]
                memory.tensors.extend(results)
                origin.update(dict.fromkeys(results, base))
    return memories


def _observable(graph: Graph, native: set[Node]) -> Iterator[Node]:
    """The views and writes for which a fresh copy would not do."""
    inputs, outputs, memories = set(graph.inputs), set(graph.outputs), _memories(graph)
    kept = {var for node in graph.nodes for var in lowerings.kept_by(node)}
    # Any two inputs may overlap, so a write to one may show in a view of another.
    to_inputs = (node for base in inputs & memories.keys() for node in memories[base].writes)
    inputs_change = not all(map(updates_statistics, to_inputs))
    for base, (views, writes, tensors) in memories.items():
        if base in inputs:
            if views or not all(map(updates_statistics, writes)):
                yield from writes
            yield from (x for x in views if inputs_change or x.name in _DEPEND_ON_STRIDES)
        else:
            yield from (x for x in writes if views or updates_statistics(x) or x.writes[0] in kept)
        path = list(_leading_to(outputs, views))
        alone = base not in inputs and sum(var in outputs for var in tensors) == 1
        if writes:
            yield from views
        elif not (alone and all(x in native and x.name in _KEEP_CONTIGUOUS for x in path)):
            yield from path


def native_nodes(graph: Graph) -> set[Node]:
    used = used_in(graph)
    native = {node for node in graph.nodes if _lowers(node, used)}
    return native - set(_observable(graph, native))


def _leading_to(targets: set[Var], views: Sequence[Node]) -> Iterator[Node]:
    wanted: set[Var] = set()
    for node in reversed(views):
        if any(var in targets or var in wanted for var in node.outputs):
            wanted.add(node.inputs[0])
            yield node


def segments(graph: Graph) -> Iterator[Node | list[Node]]:
    """The eager nodes and the segments, in an order that does what the graph does.

    An eager node goes before the open segment or after it where it can, and only otherwise ends it.
    """
    native = native_nodes(graph)
    statistics = {var for node in native if updates_statistics(node) for var in node.writes}
    segment: list[Node] = []
    after: list[Node] = []
    inside: set[Var | None] = set()
    later: set[Var | None] = set()
    for node in graph.nodes:
        needs = node.inputs
        waits = not later.isdisjoint(needs)
        if node not in native:
            waits = waits or not inside.isdisjoint(needs)
            barrier = bool(node.writes) or not statistics.isdisjoint(needs)
            if waits and not (barrier or node.random or node.fallible):
                after.append(node)
                later.update(node.outputs)
                continue
            waits = waits or barrier
        if waits and segment:
            yield segment
            yield from after
            segment, after, inside, later = [], [], set(), set()
        if node in native:
            segment.append(node)
            inside.update(node.outputs)
        else:
            yield node
    if segment:
        yield segment
        yield from after
