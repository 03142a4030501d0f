"""Turns values into a list of steps over buffers: loops, and calls of ready-made kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sotjit.backends.native.schedule import fusion, layout, loops
from sotjit.backends.native.schedule.layout import Access, Buffer, Order
from sotjit.backends.native.schedule.loops import Loop
from sotjit.prims import build as p
from sotjit.prims.build import Expr, Shape


class Tensor(NamedTuple):
    shape: Shape
    access: Access


@dataclass(eq=False)
class Call:
    """A heavy primitive, or a "check"."""

    op: str
    dtype: str
    attr: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    epilogue: Any = None  # A `heavy.Epilogue`, whose further operands are `extras`.
    extras: Sequence[Access] = ()

    @property
    def written(self) -> list[Buffer]:
        return [each.access.buffer for each in self.outputs if each.access.buffer]

    @property
    def buffers(self) -> list[Buffer]:
        places = [*(each.access for each in self.inputs + self.outputs), *self.extras]
        return [place.buffer for place in places if place.buffer]


def allocate(space: str, value: Expr) -> Buffer:
    return Buffer(space, math.prod(value.shape), value.dtype)


def _as_late_as_useful(
    values: list[Expr], given: Collection[Expr], urgent: Collection[Expr]
) -> list[Expr]:
    """Put off what does not depend on an `urgent` value until it is needed, to save memory."""
    pressing = set(urgent)
    for value in values:
        if value not in given and not pressing.isdisjoint(value.args):
            pressing.add(value)
    due: dict[Expr, int] = {}
    for value in reversed(values):
        if value in pressing or value not in due:
            due[value] = value.serial
        for arg in () if value in given else value.args:
            due[arg] = min(due.get(arg, due[value]), due[value])
    return sorted(values, key=lambda value: (due[value], value.serial))


class Schedule:
    """Computes each of `targets` into its buffer, runs `checks` and writes `updates`, from the
    `given` values.

    A saved target takes the layout that suits it; `storage` then tells which.
    """

    def __init__(
        self,
        targets: Mapping[Expr, Buffer],
        checks: Sequence[Expr],
        given: Mapping[Expr, Access],
        urgent: Collection[Expr],
        updates: Mapping[Access, Expr],
    ) -> None:
        # An input is overwritten last of all, when nothing reads it any more.
        news = {place: p.copy(x) for place, x in updates.items()}
        targets = {**targets, **{value: allocate("arena", value) for value in news.values()}}
        self.targets, self.storage = targets, dict(given)
        self.orders: dict[Expr, Order] = {}
        self.aliases: dict[Expr, Expr] = {}  # Merges that need no copy, and the root they read.
        values = _as_late_as_useful(p.reachable([*targets, *checks], given), given, urgent)
        roots = fusion.choose_roots(values, targets, given)
        computed = [value for value in values if self._place(value, value in roots)]
        self.extras = {(x.args[0], x.attr): x for x in computed if x.op == "extra"}
        groups = fusion.group_roots(computed, roots, self.aliases, self._loop_order)
        self.loops = [group.roots for group in groups]
        self.needed = set(targets).union(*(group.reads for group in groups))
        self.steps: list[Loop | Call] = [
            step for group in groups for step in self._steps(group.roots)
        ]
        for place, value in news.items():
            builder = loops.Builder(value.shape, self.storage)
            builder.store(value, place)
            self.steps.append(builder.finish(self.orders[value]))

    def _place(self, value: Expr, is_root: bool) -> bool:
        """Choose the value's layout and its memory, if any. Tell whether a step must compute it."""
        storage = self.storage
        if value.op in ("array", "scalar"):
            constant = Buffer(value.op, value.count, value.dtype, value.attr)
            storage[value] = layout.dense(constant, value.shape)
        elif value.op == "merge" and value not in self.targets and value not in storage:
            if (base := p.viewed(value.args[0])) in storage:
                if place := layout.merged(value, layout.locate(value.args[0], storage)):
                    storage[value], self.aliases[value] = place, self.aliases.get(base, base)
        if value in storage:
            self.orders[value] = layout.order_by(storage[value].strides, value.shape)
            return False
        buffer = self.targets.get(value) or allocate("arena", value) if is_root else None
        free = buffer is None or buffer.space in ("arena", "saved")
        order = (
            layout.preferred_order(value, self.orders) if free else layout.row_major(value.shape)
        )
        self.orders[value] = order
        if buffer:
            storage[value] = layout.dense(buffer, value.shape, order)
        return is_root

    def _loop_order(self, root: Expr) -> Order:
        if root.op == "merge":
            return layout.row_major(root.args[0].shape)
        return self.orders[root.args[0] if root.op in p.REDUCTIONS else root]

    def _tensor(self, value: Expr) -> Tensor:
        return Tensor(value.shape, layout.locate(value, self.storage))

    def _steps(self, roots: list[Expr]) -> Iterator[Loop | Call]:
        root = roots[0]
        if root.op == "assemble":
            yield from self._assemble(root)
        elif root.op == "scatter":
            yield from self._scatter(root)
        elif root.op == "check":
            yield Call("check", "bool", None, [self._tensor(root.args[0])], [])
        elif root.op in fusion.HEAVY:
            outputs = [self._tensor(root)]
            for number, like in enumerate(root.args[1:3] if root.op == "attention_grad" else ()):
                extra = self.extras.get((root, number))
                unused = Tensor(like.shape, layout.dense(allocate("arena", like), like.shape))
                outputs.append(self._tensor(extra) if extra else unused)
            yield Call(root.op, root.dtype, root.attr, [*map(self._tensor, root.args)], outputs)
        elif root.op != "extra":
            yield self._loop(roots)

    def _loop(self, roots: list[Expr]) -> Loop:
        builder = loops.Builder(fusion.domain(roots[0]), self.storage, roots)
        for root in roots:
            place = self.storage[root]
            if root.op in p.REDUCTIONS:
                builder.store(root.args[0], place, p.REDUCTIONS[root.op], blank=True)
            elif root.op == "merge":
                assert place.buffer
                builder.store(root.args[0], layout.dense(place.buffer, root.args[0].shape))
            elif root in self.needed:
                builder.store(root, place)
            else:  # Only later roots need it. Computing it now keeps their recursion shallow.
                builder.compute(root, builder.index)
        return builder.finish(self._loop_order(roots[0]))

    def _assemble(self, root: Expr) -> Iterator[Loop]:
        boxes, mode = root.attr
        for number, (part, box) in enumerate(zip(root.args, boxes)):
            place = self._tensor(Expr("slice", (root,), part.shape, root.dtype, box)).access
            builder = loops.Builder(part.shape, self.storage)
            builder.store(part, place, "add" if number and mode == "add" else None)
            yield builder.finish(layout.order_by(self.storage[root].strides, part.shape))

    def _scatter(self, root: Expr) -> Iterator[Loop]:
        (source, position), place = root.args, self.storage[root]
        assert place.buffer
        builder = loops.Builder(source.shape, self.storage)
        builder.scatter(source, place, position, root.attr, root.shape[root.attr])
        yield loops.fill(place.buffer, 0)
        yield builder.finish(self.orders[source])
