"""Turns primitive values into a list of launches over buffers: loops, and calls of kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sotjit.backends.native.kernels.registry import KERNELS
from sotjit.backends.native.schedule import concatenation, fusion, layout, loops
from sotjit.backends.native.schedule.layout import Access, AxisOrder, Buffer
from sotjit.backends.native.schedule.loops import Loop, LoopOp
from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Contents, IndexUpdate, Parts, ResultNumber, Symbolic
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.primitives import Kind, Primitive
from sotjit.prims.traversal import reachable


class StoredTensor(NamedTuple):
    shape: ExprShape
    access: Access

    @property
    def dtype(self) -> str:
        assert self.access.buffer
        return self.access.buffer.dtype


class FusedLoop(NamedTuple):
    """The body of a pointwise loop that a kernel applies to its result, as its epilogue."""

    body: tuple[LoopOp, ...]
    loads: tuple[int, ...]  # The loop's operands that are read: the kernel's result, then extras.
    result: int  # The instruction whose value is stored.
    extra_kinds: tuple[str, ...]  # How each extra is laid out; see `kernels.epilogue.Epilogue`.


@dataclass(eq=False)
class KernelCall:
    """A launch that runs a compound primitive's kernel, or tests a check, on stored tensors."""

    prim: Primitive
    dtype: str  # What it computes in.
    attrs: object  # Of the type `prim.attrs`.
    inputs: list[StoredTensor]
    outputs: list[StoredTensor]
    epilogue: FusedLoop | None = None
    extras: Sequence[Access] = ()  # What the epilogue reads besides the kernel's result.

    @property
    def takes_epilogue(self) -> bool:
        return self.prim.kind is Kind.COMPOUND and KERNELS[self.prim].takes_epilogue

    @property
    def written(self) -> list[Buffer]:
        return [each.access.buffer for each in self.outputs if each.access.buffer]

    @property
    def buffers(self) -> list[Buffer]:
        places = [*(each.access for each in self.inputs + self.outputs), *self.extras]
        return [place.buffer for place in places if place.buffer]

    def moved(self, replacements: Mapping[Buffer, Buffer]) -> KernelCall:
        """This call with its buffers exchanged as `replacements` says."""
        inputs, outputs = (
            [StoredTensor(x.shape, x.access.moved(replacements)) for x in each]
            for each in (self.inputs, self.outputs)
        )
        return replace(
            self,
            inputs=inputs,
            outputs=outputs,
            extras=[x.moved(replacements) for x in self.extras],
        )


def allocate(space: str, value: Expr) -> Buffer:
    return Buffer(space, math.prod(value.shape), value.dtype)


def _constant_buffer(value: Expr) -> Buffer | None:
    match value.attrs:
        case Contents(data):
            return Buffer("array", value.count, value.dtype, data)
        case Symbolic(number):
            return Buffer("scalar", value.count, value.dtype, number)
    return None


def _as_late_as_useful(
    values: list[Expr], stored: Collection[Expr], main_inputs: Collection[Expr]
) -> list[Expr]:
    """The values in an order that saves memory, with some put off until their first reader.

    Those are the values that depend on none of `main_inputs`, such as a transformed weight, and the
    ones that are rematerialized.
    """
    in_order = set(main_inputs)
    for value in values:
        if value not in stored and not value.recomputed and not in_order.isdisjoint(value.args):
            in_order.add(value)
    return put_off(values, in_order, stored)


def put_off(
    values: list[Expr], in_order: Container[Expr], stored: Container[Expr] = ()
) -> list[Expr]:
    """The values, with each that is not `in_order` moved to just before its first reader."""
    due: dict[Expr, int] = {}
    for value in reversed(values):
        if value in in_order or value not in due:
            due[value] = value.serial
        for arg in () if value in stored else value.args:
            due[arg] = min(due.get(arg, due[value]), due[value])
    return sorted(values, key=lambda value: (due[value], value.serial))


def _patched(value: Expr) -> Expr | None:
    """If `value` is another tensor with some parts overwritten, that tensor. Otherwise None."""
    is_patch = isinstance(value.attrs, Parts) and value.attrs.overlap == "over"
    return p.under_reshapes(value.args[0]) if is_patch or value.prim is prims.INDEX_UPDATE else None


def _new_contents(
    place: Access, value: Expr, stored: Mapping[Expr, Access], targets: dict[Expr, Buffer]
) -> Expr:
    """The value to copy into the input at `place` last of all, so that it holds `value`.

    It adds the buffers for that to `targets`. If `value` only overwrites parts of the input, each
    version gets a buffer that `donation` can later replace by the input itself.
    """
    versions, earlier = [], p.under_reshapes(value)
    while earlier not in targets and earlier not in stored and (base := _patched(earlier)):
        versions.append(earlier)
        earlier = base
    if not versions or stored.get(earlier) != place:
        copy = p.copy(value)
        targets[copy] = allocate("update", copy)
        return copy
    for version in versions:
        targets[version] = allocate("update", version)
        targets[version].replaces = place.buffer
        if (part := version.args[1]).args:  # It may read the elements that it replaces.
            targets.setdefault(part, allocate("arena", part))
    return versions[0]


class Schedule:
    """The `launches` that compute each of `targets` into its buffer, from the `stored` values.

    They also run `checks` and write `updates` into inputs. A residual takes whichever layout is
    cheapest to produce; `storage` tells where and how every root lies.
    """

    def __init__(
        self,
        targets: Mapping[Expr, Buffer],
        checks: Sequence[Expr],
        stored: Mapping[Expr, Access],
        main_inputs: Collection[Expr],
        updates: Mapping[Access, Expr],
    ) -> None:
        # An input is overwritten last of all, unless `donation` finds that it may be sooner.
        targets = dict(targets)
        news = {place: _new_contents(place, x, stored, targets) for place, x in updates.items()}
        self.targets, self.storage = targets, dict(stored)
        self.orders: dict[Expr, AxisOrder] = {}
        self.aliases: dict[Expr, Expr] = {}  # Merges that need no copy, and the root they read.
        values = _as_late_as_useful(reachable([*targets, *checks], stored), stored, main_inputs)
        roots = fusion.choose_roots(values, targets, stored)
        computed = [value for value in values if self._place(value, value in roots)]
        concatenation.place_parts(computed, self.storage, {*targets, *self.aliases.values()})
        self.extra_results = {
            (x.args[0], x.attrs): x for x in computed if x.kind is Kind.EXTRA_RESULT
        }
        groups = fusion.group_roots(computed, roots, self.aliases, self._loop_order)
        self.loops = [group.roots for group in groups]
        self.needed = set(targets).union(*(group.reads for group in groups))
        self.launches: list[Loop | KernelCall] = [
            launch for group in groups for launch in self._launches(group.roots)
        ]
        for place, value in news.items():
            builder = loops.LoopBuilder(value.shape, self.storage)
            assert place.buffer
            builder.store(value, layout.dense(place.buffer, value.shape))
            self.launches.append(builder.finish(self.orders[value]))

    def _place(self, value: Expr, is_root: bool) -> bool:
        """Choose a value's axis order and any buffer. Returns whether a launch must compute it."""
        storage = self.storage
        if constant := _constant_buffer(value):
            storage[value] = layout.dense(constant, value.shape)
        elif value.prim is prims.MERGE and value not in self.targets and value not in storage:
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

    def _loop_order(self, root: Expr) -> AxisOrder:
        if root.prim is prims.MERGE:
            return layout.row_major(root.args[0].shape)
        return self.orders[root.args[0] if root.kind is Kind.REDUCTION else root]

    def _tensor(self, value: Expr) -> StoredTensor:
        return StoredTensor(value.shape, layout.locate(value, self.storage))

    def _launches(self, roots: list[Expr]) -> Iterator[Loop | KernelCall]:
        root = roots[0]
        if root.prim is prims.ASSEMBLE:
            yield from self._assemble(root)
        elif root.prim is prims.SCATTER:
            yield from self._scatter(root)
        elif root.prim is prims.INDEX_UPDATE:
            yield from self._put(root)
        elif root.kind is Kind.CHECK:
            yield KernelCall(root.prim, root.dtype, None, [self._tensor(root.args[0])], [])
        elif root.kind is Kind.COMPOUND:
            yield self._call(root)
        elif root.kind is not Kind.EXTRA_RESULT:
            yield self._loop(roots)

    def _call(self, root: Expr) -> KernelCall:
        outputs = [self._tensor(root)]
        for number, like in enumerate(root.args[at] for at in root.prim.extra_results):
            extra = self.extra_results.get((root, ResultNumber(number)))
            unused = StoredTensor(like.shape, layout.dense(allocate("arena", like), like.shape))
            outputs.append(self._tensor(extra) if extra else unused)
        inputs = [*map(self._tensor, root.args)]
        dtype = root.dtype if root.dtype in FLOATS else root.args[0].dtype
        return KernelCall(root.prim, dtype, root.attrs, inputs, outputs)

    def _loop(self, roots: list[Expr]) -> Loop:
        builder = loops.LoopBuilder(fusion.domain(roots[0]), self.storage, roots)
        for root in roots:
            place = self.storage[root]
            if combine := root.prim.combine:
                builder.store(root.args[0], place, combine.name, uninitialised=True)
            elif root.prim is prims.MERGE:
                builder.store(root.args[0], layout.unmerged(root, place))
            elif root in self.needed:
                builder.store(root, place)
            else:  # Only later roots need it. Computing it now keeps their recursion shallow.
                builder.compute(root, builder.index)
        return builder.finish(self._loop_order(roots[0]))

    def _assemble(self, root: Expr) -> Iterator[Loop]:
        overlap = root.attrs_as(Parts).overlap
        for number, (part, box) in enumerate(concatenation.parts_of(root)):
            place = concatenation.place_of(part, box, root, self.storage)
            if p.viewed(part) in self.storage and self._tensor(part).access == place:
                continue
            builder = loops.LoopBuilder(part.shape, self.storage)
            builder.store(part, place, "add" if number and overlap == "add" else None)
            yield builder.finish(layout.order_by(self.storage[root].strides, part.shape))

    def _put(self, root: Expr) -> Iterator[Loop]:
        (base, source, position), place = root.args, self.storage[root]
        whole, builder = (loops.LoopBuilder(x.shape, self.storage) for x in (base, source))
        whole.store(base, place)
        axis, combine = root.attrs_as(IndexUpdate)
        builder.scatter(source, place, position, axis, root.shape[axis], combine)
        yield whole.finish(self.orders[root])
        yield builder.finish(layout.row_major(source.shape))

    def _scatter(self, root: Expr) -> Iterator[Loop]:
        (source, position), place = root.args, self.storage[root]
        assert place.buffer
        builder = loops.LoopBuilder(source.shape, self.storage)
        axis = root.attrs_as(Axis).axis
        builder.scatter(source, place, position, axis, root.shape[axis], "add")
        yield loops.fill(place.buffer, 0)
        yield builder.finish(self.orders[source])
