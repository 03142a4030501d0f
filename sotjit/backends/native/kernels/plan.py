"""Puts stages, each a parallel loop over the tasks of one closure, together into a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Address, Table, choice, counted
from sotjit.backends.native.executable.planning import (
    Condition,
    largest,
    round_up,
    select,
    smallest,
)
from sotjit.backends.native.kernels.arrays import SCRATCH, ArrayRef, Strided, line
from sotjit.backends.native.kernels.kernel import LINE_BYTES, Kernel, Vectors, kernel
from sotjit.backends.native.kernels.tasks import num_threads_for
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size, Sym, hint


class PlannedLaunch(NamedTuple):
    """The descriptor of a `StagePlan` in `runtime/launches.c`, and its bytes of scratch."""

    descriptor: Address
    scratch: Size
    packing: Packing | None = None
    reads_weight: bool = True  # Its second operand, which a packing may stand in for.


class Packing(NamedTuple):
    """A step's last operand, of `size` elements, which `step` makes once from a frozen weight.

    Equal `form`s of one weight are the same.
    """

    form: Hashable
    size: Size
    step: PlannedLaunch


def either(
    condition: Condition,
    if_true: Callable[[bool], PlannedLaunch],
    if_false: Callable[[bool], PlannedLaunch],
) -> PlannedLaunch:
    """One of two steps, by the sizes of each call.

    Each is told whether the traced sizes take it. Only that one may have a packing, so that a
    weight is not kept in several forms.
    """
    if not isinstance(condition, Sym):
        return (if_true if condition else if_false)(True)
    first, second = if_true(condition.hint), if_false(not condition.hint)
    return PlannedLaunch(
        choice(condition, first.descriptor, second.descriptor),
        select(condition, first.scratch, second.scratch),
        first.packing or second.packing,
        first.reads_weight or second.reads_weight,
    )


class StagePlan:
    """Collects the stages of one op. Its operands are the op's, the extras and any packing."""

    def __init__(self, vectors: Vectors, operands: Sequence[Strided], extras: int = 0) -> None:
        self.vectors, self.itemsize = vectors, vectors.itemsize
        self.operands = [ArrayRef(index, 0, layout) for index, layout in enumerate(operands)]
        self.extras = [ArrayRef(len(operands) + index, 0, line(1)) for index in range(extras)]
        self.failed = ArrayRef(SCRATCH, 0, line(1))  # A stage sets it to ask for the fallback.
        self._loops: list[tuple[Size, list[Table]]] = [(1, [])]  # Their turns and stages.
        self._packing: Packing | None = None
        self._reads_weight = False
        self._line = LINE_BYTES // self.itemsize
        self._shared: Size = self._line  # In elements.
        self._private: Size = 0

    def num_threads(self, cycles: Size) -> Size:
        return num_threads_for(cycles, self.vectors.target)

    def temporary(self, layout: Strided) -> ArrayRef:
        array = ArrayRef(SCRATCH, self._shared, layout)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(*layout))
        self._shared += round_up(extent, self._line)
        return array

    def packed(
        self, form: Hashable, size: Size, fill: Callable[[StagePlan, ArrayRef, ArrayRef], None]
    ) -> ArrayRef:
        """`size` elements, made once by the stages that `fill(plan, weight, packed)` adds."""
        once = StagePlan(self.vectors, [line(1), line(size)])
        fill(once, *once.operands)
        self._packing = Packing(form, size, once.step())
        return ArrayRef(len(self.operands) + len(self.extras), 0, line(size))

    def add(
        self,
        body: Table,
        arrays: Sequence[ArrayRef],
        tasks: Size,
        num_threads: Size,
        scratch: Size = 0,
        rounds: Size = 1,
    ) -> None:
        """A stage for `num_threads` threads, each with `scratch` elements of its own.

        Each round runs `tasks` more, once the round before has ended.
        """
        size, scratch = self.itemsize, round_up(scratch, self._line)
        places = [n for x in arrays for n in (x.operand, x.start * size, x.advance * size)]
        words = body, rounds, tasks, num_threads, scratch * size, len(arrays), *places
        self._loops[-1][1].append(Table(words))
        self._reads_weight |= any(x.operand == 1 for x in arrays)
        self._private = largest(self._private, num_threads * scratch)

    @contextmanager
    def loop(self, turns: Size) -> Iterator[None]:
        """The stages that are added within run so many times, and their arrays `advance`."""
        self._loops.append((turns, []))
        yield
        self._loops.append((1, []))

    def step(self, fallback: PlannedLaunch | None = None) -> PlannedLaunch:
        other, room, _, reads_weight = fallback or PlannedLaunch(None, 0, None, False)
        loops = [Table([turns, counted(stages)]) for turns, stages in self._loops if stages]
        descriptor = Table([other, self._shared * self.itemsize, counted(loops)])
        scratch = largest((self._shared + self._private) * self.itemsize, room)
        return PlannedLaunch(descriptor, scratch, self._packing, self._reads_weight or reads_weight)

    def copy(self, source: ArrayRef | None, target: ArrayRef) -> None:
        """Copy an array of the same shape, or zeros."""
        if target.layout.size == 0:
            return
        strides = source.layout.strides if source else target.layout.strides
        axes: list[tuple[Size, Size, Size]] = []
        unordered = zip(target.layout.strides, target.layout.shape, strides)
        for stride, size, step in sorted(unordered, key=lambda x: [-hint(n) for n in x]):
            if axes and axes[-1][1:] == (size * step, size * stride):
                size *= axes.pop()[0]
            if size != 1:
                axes.append((size, step, stride))
        shape, steps, strides = zip(*[(1, 1, 1)] * 3, *axes)
        num_threads, planes = self.num_threads(target.layout.size // 2), math.prod(shape[:-2])
        body = copy_planes(
            self.vectors,
            source is None,
            sources=Strided(shape[:-2], steps[:-2]).offsets(),
            targets=Strided(shape[:-2], strides[:-2]).offsets(),
            planes=planes,
            tasks=smallest(num_threads, planes),
            rows=shape[-2],
            columns=shape[-1],
            source_row=steps[-2],
            source_column=steps[-1],
            target_row=strides[-2],
            target_column=strides[-1],
        )
        self.add(body, [source or target, target], smallest(num_threads, planes), num_threads)

    def require_finite(self, array: ArrayRef) -> None:
        """Ask for the fallback if a contiguous array holds a NaN or an infinity."""
        self.add(check_finite(self.vectors, size=array.layout.size), [array, self.failed], 1, 1)

    def readable(self, array: ArrayRef, suits: bool, layout: Strided) -> ArrayRef:
        """The array if it suits a kernel, and else a copy with the given layout."""
        if suits:
            return array
        self.copy(array, copy := self.temporary(layout))
        return copy

    @contextmanager
    def writable(self, array: ArrayRef, suits: bool, layout: Strided) -> Iterator[ArrayRef]:
        """The array if it suits a kernel, and else a stand-in, which is copied to it afterwards."""
        yield (target := array if suits else self.temporary(layout))
        if not suits:
            self.copy(target, array)


def fail_unless_finite(f: Kernel, failed: Register, vector: Register) -> None:
    with f.when(((abs(vector) < math.inf) ^ 1).any()):
        Pointer(failed, INT)[0] = 1


@kernel
def check_finite(f: Kernel) -> None:
    array, failed = f.operands(f.stage()[0], 2)
    for i, mask in f.vector_range(0, f["size"]):
        fail_unless_finite(f, failed.value, (array + i).load(f.lanes, mask))


@kernel
def copy_planes(f: Kernel, zeros: bool) -> None:
    operands, _, task = f.stage()
    source, target = f.operands(operands, 2)
    contiguous = f["source_column"].equals(1) & f["target_column"].equals(1)

    def copy_row(source: Pointer, target: Pointer) -> None:
        whole = contiguous.select(f["columns"] & -f.lanes, 0)
        for i in f.range(0, whole, f.lanes):
            (target + i).store(f.constant(f.wide, 0) if zeros else (source + i).load(f.lanes))
        for i in f.range(whole, f["columns"]):
            target[i * f["target_column"]] = 0 if zeros else source[i * f["source_column"]]

    for plane in f.range(task * f["planes"] // f["tasks"], (task + 1) * f["planes"] // f["tasks"]):
        for row in f.range(0, f["rows"]):
            copy_row(
                source + f.table("sources")[plane] + row * f["source_row"],
                target + f.table("targets")[plane] + row * f["target_row"],
            )
