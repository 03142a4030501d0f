"""Decides which nodes run natively, and gathers them into segments between the eager ones.

A segment is a pure function of its inputs with fresh outputs, apart from batch norm's running
statistics. So a view or a write stays eager wherever its aliasing could be seen.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sotjit.backends.native import prims, rules
from sotjit.graph.ir import Graph, Meta, Node, Var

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
    if not (
        out and _is_plain(out) and type(rate) is float and 0 < rate < 1 and used.isdisjoint(others)
    ):
        return [node]
    mask = Var(f"{out.name}_mask", Meta(out.meta.shape, "bool"))
    kept = 1 - prims.single(rate) if params["mode"] == "upscale_in_train" else 1.0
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
    return meta.dtype in prims.DTYPES and meta.device == "cpu" and not {None, 0} & set(meta.shape)


def _lowers(node: Node, used: set[Var]) -> bool:
    """Whether a rule gives every result that is used, and with a gradient where eager has one."""
    if node.random or not all(map(_is_plain, rules.operands(node))):
        return False
    results = [var for var in node.outputs if var and (var in used or var is node.outputs[0])]
    if not all(map(_is_plain, results)):
        return False
    values = {
        x: prims.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient)
        for x in rules.operands(node)
    }
    try:
        lowered = rules.lower(node, values)
    except prims.Unsupported:
        return False
    return all(
        var in lowered and lowered[var].tracked != var.meta.stop_gradient
        for var in results
        if var in used
    )


def updates_statistics(node: Node) -> bool:
    return bool(node.writes) and node.name == "batch_norm"


def native_nodes(graph: Graph) -> set[Node]:
    inputs, outputs, used = set(graph.inputs), set(graph.outputs), used_in(graph)
    native = {node for node in graph.nodes if _lowers(node, used)}
    kept = {var for node in graph.nodes for var in rules.kept_by(node)}

    origin: dict[Var, Var] = {}  # The first tensor to have a view's memory, or a written one's.
    views, writes = collections.defaultdict(list), collections.defaultdict(list)
    for node in graph.nodes:
        for var in node.writes:
            writes[origin.get(var, var)].append(node)
        if (node.views or node.writes) and node.inputs and not updates_statistics(node):
            source = (node.writes or node.inputs)[0]
            base = origin.get(source, source)
            origin.update((var, base) for var in node.outputs if var)
            if node.views and not node.writes:
                views[base].append(node)

    for base in inputs:  # What these do depends on the strides of the caller's tensor.
        native.difference_update(
            x for x in views.get(base, ()) if x.name in ("contiguous", "view_shape")
        )
    inputs_change = any(
        not updates_statistics(node) for base in inputs for node in writes.get(base, ())
    )
    for base, nodes in writes.items():
        for node in nodes:
            if updates_statistics(node):
                private = base in inputs and all(map(updates_statistics, nodes))
            else:
                private = (
                    base not in inputs and len(node.writes) == 1 and node.writes[0] not in kept
                )
            if base in views or not private:
                native.discard(node)
    returned = collections.Counter(origin.get(var, var) for var in outputs)
    for base, nodes in views.items():
        if base in writes or (inputs_change and base in inputs):
            native.difference_update(nodes)
        elif returned[base]:
            path = list(_leading_to(outputs, nodes))
            alone = returned[base] == 1 and base not in inputs
            if not (
                alone and all(node in native and node.name in _KEEP_CONTIGUOUS for node in path)
            ):
                native.difference_update(path)
    return native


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
