"""Plans a kernel's launch as a sequence of stages, each a parallel loop over a closure's tasks.

A padded convolution, for example, has stages that zero the border of a temporary image, one that
copies the image into it, and one for the GEMM. A stage can also ask for the plan's *fallback*,
another plan that then runs instead, as when Winograd's method meets data that does not suit it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import (
    Address,
    Table,
    length_prefixed,
    select_address,
)
from sotjit.backends.native.executable.planning import (
    Condition,
    largest,
    round_up,
    select,
    smallest,
)
from sotjit.backends.native.kernels.arrays import SCRATCH, ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.tasks import Bands, num_threads_for
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.backends.native.tuning import CACHE_LINE_BYTES
from sotjit.graph.sizes import Size, Sym, hint


class PlannedLaunch(NamedTuple):
    """A planned kernel call: the descriptor that the C runner reads, and its scratch bytes.

    The descriptor has the layout of `Plan` in `runtime/launches.c`.
    """

    descriptor: Address
    scratch: Size
    packing: Packing | None = None
    reads_weight: bool = True  # Whether it reads the weight itself, besides any packed copy.


class Packing(NamedTuple):
    """A packed copy of a frozen weight, which a launch takes as its last operand.

    `launch` makes its `size` elements once, before the first call. Kernels that give the same `key`
    for the same weight share one copy.
    """

    key: Hashable
    size: Size
    launch: PlannedLaunch


def select_launch(
    condition: Condition,
    if_true: Callable[[bool], PlannedLaunch],
    if_false: Callable[[bool], PlannedLaunch],
) -> PlannedLaunch:
    """The launch that `if_true` or `if_false` plans, by a condition on the sizes.

    For a symbolic condition both are planned, and each call chooses. Each function is told whether
    the traced sizes take its branch. Only that one may pack a weight, so that no weight is kept
    twice.
    """
    if not isinstance(condition, Sym):
        return (if_true if condition else if_false)(True)
    first, second = if_true(condition.hint), if_false(not condition.hint)
    return PlannedLaunch(
        select_address(condition, first.descriptor, second.descriptor),
        select(condition, first.scratch, second.scratch),
        first.packing or second.packing,
        first.reads_weight or second.reads_weight,
    )


class StagePlan:
    """Collects the stages and temporaries of one launch, until `finish` makes its descriptor.

    `operands` are the layouts of the launch's tensors. `extras` is the number of the epilogue's
    further operands.
    """

    bands: Bands | None = None  # If the plan is one of a chain, its tasks must be these.

    def __init__(self, vectors: Vectors, operands: Sequence[Strided], extras: int = 0) -> None:
        self.vectors, self.itemsize = vectors, vectors.itemsize
        self.operands = [ArrayRef(index, 0, layout) for index, layout in enumerate(operands)]
        self.extras = [ArrayRef(len(operands) + index, 0, one_axis(1)) for index in range(extras)]
        self.failed = ArrayRef(SCRATCH, 0, one_axis(1))  # A stage sets it to ask for the fallback.
        self._loops: list[tuple[Size, list[Table]]] = [(1, [])]  # Their iterations and stages.
        self._packing: Packing | None = None
        self._reads_weight = False
        self._line = CACHE_LINE_BYTES // self.itemsize
        self._shared: Size = self._line  # In elements.
        self._private: Size = 0

    def num_threads(self, cycles: Size) -> Size:
        return num_threads_for(cycles)

    def temporary(self, layout: Strided) -> ArrayRef:
        """Reserve an array in the launch's scratch memory, which all threads share."""
        array = ArrayRef(SCRATCH, self._shared, layout)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(*layout))
        self._shared += round_up(extent, self._line)
        return array

    def packed(
        self, key: Hashable, size: Size, fill: Callable[[StagePlan, ArrayRef, ArrayRef], None]
    ) -> ArrayRef:
        """An array of `size` elements that is made once from the frozen weight, the second operand.

        `fill(plan, weight, packed)` adds the stages that make it, to a plan of their own.
        """
        once = StagePlan(self.vectors, [one_axis(1), one_axis(size)])
        fill(once, *once.operands)
        self._packing = Packing(key, size, once.finish())
        return ArrayRef(len(self.operands) + len(self.extras), 0, one_axis(size))

    def add(
        self,
        body: Table,
        arrays: Sequence[ArrayRef],
        tasks: Size,
        num_threads: Size,
        scratch: Size = 0,
        rounds: Size = 1,
    ) -> None:
        """Add a stage that calls the closure `body` for `tasks` tasks, with `arrays` as operands.

        Each of `num_threads` threads gets `scratch` elements of its own. With several `rounds`,
        each runs `tasks` further tasks once the round before has ended.
        """
        size, scratch = self.itemsize, round_up(scratch, self._line)
        places = [n for x in arrays for n in (x.operand, x.start * size, x.advance * size)]
        words = body, rounds, tasks, num_threads, scratch * size, len(arrays), *places
        self._loops[-1][1].append(Table(words))
        self._reads_weight |= any(x.operand == 1 for x in arrays)
        self._private = largest(self._private, num_threads * scratch)

    @contextmanager
    def loop(self, iterations: Size) -> Iterator[None]:
        """Repeat the stages that are added in this `with` block, as for a recurrence's time steps.

        With each iteration, their arrays move on by their `advance`.
        """
        self._loops.append((iterations, []))
        yield
        self._loops.append((1, []))

    def finish(self, fallback: PlannedLaunch | None = None) -> PlannedLaunch:
        """The launch that runs the stages, and runs `fallback` if a stage sets `failed`."""
        other, room, _, reads_weight = fallback or PlannedLaunch(None, 0, None, False)
        loops = [
            Table([iterations, length_prefixed(stages)])
            for iterations, stages in self._loops
            if stages
        ]
        descriptor = Table([other, self._shared * self.itemsize, length_prefixed(loops)])
        scratch = largest((self._shared + self._private) * self.itemsize, room)
        return PlannedLaunch(descriptor, scratch, self._packing, self._reads_weight or reads_weight)

    def copy(self, source: ArrayRef | None, target: ArrayRef) -> None:
        """Add a stage that copies `source` to `target`, or fills that with zeros for None."""
        if target.layout.size == 0:
            return
        strides = source.layout.strides if source else target.layout.strides
        axes: list[tuple[Size, Size, Size]] = []
        unordered = zip(target.layout.strides, target.layout.shape, strides)
        for stride, size, source_stride in sorted(unordered, key=lambda x: [-hint(n) for n in x]):
            if axes and axes[-1][1:] == (size * source_stride, size * stride):
                size *= axes.pop()[0]
            if size != 1:
                axes.append((size, source_stride, stride))
        shape, source_strides, strides = zip(*[(1, 1, 1)] * 3, *axes)
        num_threads, planes = self.num_threads(target.layout.size // 2), math.prod(shape[:-2])
        body = copy_planes(
            self.vectors.for_rows_of(shape[-1]),
            source is None,
            sources=Strided(shape[:-2], source_strides[:-2]).offsets(),
            targets=Strided(shape[:-2], strides[:-2]).offsets(),
            planes=planes,
            tasks=smallest(num_threads, planes),
            rows=shape[-2],
            columns=shape[-1],
            source_row=source_strides[-2],
            source_column=source_strides[-1],
            target_row=strides[-2],
            target_column=strides[-1],
        )
        self.add(body, [source or target, target], smallest(num_threads, planes), num_threads)

    def require_finite(self, array: ArrayRef) -> None:
        """Add a stage that asks for the fallback if a contiguous array has a NaN or infinity."""
        self.add(check_finite(self.vectors, size=array.layout.size), [array, self.failed], 1, 1)

    def readable(self, array: ArrayRef, is_usable: bool, layout: Strided) -> ArrayRef:
        """An input array if it `is_usable` as it is, or else a temporary copy of it in `layout`."""
        if is_usable:
            return array
        self.copy(array, copy := self.temporary(layout))
        return copy

    @contextmanager
    def writable(self, array: ArrayRef, is_usable: bool, layout: Strided) -> Iterator[ArrayRef]:
        """Yield an output array if it `is_usable` as it is, or else a temporary in `layout`.

        The temporary is copied to the array after the stages that are added in the `with` block.
        """
        yield (target := array if is_usable else self.temporary(layout))
        if not is_usable:
            self.copy(target, array)


def fail_unless_finite(f: KernelBuilder, failed: Register, vector: Register) -> None:
    """Write code that asks for the plan's fallback if any lane of `vector` is NaN or infinite."""
    with f.when(((abs(vector) < math.inf) ^ 1).any()):
        Pointer(failed, INT)[0] = 1


@kernel
def check_finite(f: KernelBuilder) -> None:
    array, failed = f.operands(f.stage()[0], 2)
    for i, mask in f.vector_range(0, f["size"]):
        fail_unless_finite(f, failed.value, (array + i).load(f.lanes, mask))


@kernel
def copy_planes(f: KernelBuilder, zeros: bool) -> None:
    """The task that copies, or fills with zeros, some matrices of a strided array."""
    operands, _, task = f.stage()
    source, target = f.operands(operands, 2)
    contiguous = f["source_column"].equals(1) & f["target_column"].equals(1)

    def copy_row(source: Pointer, target: Pointer) -> None:
        whole = contiguous.select(f["columns"] & -f.lanes, 0)
        for i in f.range(0, whole, f.lanes):
            (target + i).store(
                f.constant(f.vector_type, 0) if zeros else (source + i).load(f.lanes)
            )
        for i in f.range(whole, f["columns"]):
            target[i * f["target_column"]] = 0 if zeros else source[i * f["source_column"]]

    for plane in f.range(task * f["planes"] // f["tasks"], (task + 1) * f["planes"] // f["tasks"]):
        for row in f.range(0, f["rows"]):
            copy_row(
                source + f.table("sources")[plane] + row * f["source_row"],
                target + f.table("targets")[plane] + row * f["target_row"],
            )
