"""Puts stages, each a parallel loop over the tasks of one closure, together into a step."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.kernels.arrays import ABSOLUTE, SCRATCH, Array, Strided, line
from sotjit.backends.native.kernels.kernel import (
    LINE_BYTES,
    Closure,
    Kernel,
    Table,
    itemsize,
    kernel,
    round_up,
)
from sotjit.backends.native.llvm.irbuilder import BYTE, INT, PTR, Pointer, Register, Type
from sotjit.backends.native.runtime import threads


class Step(NamedTuple):
    """`address` is an `int32 (desc, operands, scratch)`, which needs `scratch` bytes."""

    address: int
    desc: np.ndarray
    scratch: int
    closure: Closure
    packed: list[np.ndarray]

    def run(self, *operands: int) -> None:
        """Call the step from Python, with the addresses of its operands."""
        scratch = aligned(self.scratch)
        pointers = np.array(operands, np.int64)
        function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(self.address)
        function(self.desc.ctypes.data, pointers.ctypes.data, scratch.ctypes.data)


def aligned(size: int) -> np.ndarray:
    """Bytes that start at a cache line."""
    memory = np.empty(size + LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % LINE_BYTES :]


@dataclass
class Frozen:
    """A weight that never changes, and the packed forms that were made of it."""

    address: int
    forms: dict[Hashable, np.ndarray] = field(default_factory=dict)


@kernel
def run_task(f: Kernel) -> None:
    """The body of `parallel_for`. Its context, a descriptor here, is filled in by `run_stages`."""
    task, thread = f.integers(2)
    scratch = f["scratch"].pointer(BYTE) + thread * f["scratch_bytes"]
    f.invoke(f["body"], f["operands"].pointer(PTR), scratch, task)


@kernel
def run_stages(f: Kernel) -> None:
    (operands,), (scratch,) = f.pointers(1, INT), f.pointers(1, INT)
    f.support, f.result = threads.PARALLEL_FOR, f.constant(Type("i32"), 0)
    base, context = scratch.value.cast("ptrtoint", "i64"), f.array(INT, 5)
    scratch[0] = 0
    for index in f.range(0, f["stage_words"], 6):
        body, tasks, team, scratch_bytes, count, places = (
            f.table("stages")[index + column] for column in range(6)
        )
        chosen = scratch + 1
        for i in f.range(0, count):
            operand, offset = places.pointer(INT)[2 * i], places.pointer(INT)[2 * i + 1]
            other = operand.equals(SCRATCH).select(base, 0)
            chosen[i] = (operand >= 0).select(operands[operand.at_least(0)], other) + offset
        context[1], context[2] = base + f["shared_bytes"], scratch_bytes
        context[3], context[4] = body, base + 8
        f.call_void("@parallel_for", f.table("run_task").to(PTR)[0], context, tasks, team)
    with f.when(scratch[0].differs(0)):
        f.invoke(f["fallback"], operands, scratch)


class Plan:
    """Collects the stages of one op.

    Scratch holds a flag, the running stage's operands, the temporaries, then each thread's own.
    """

    def __init__(self, dtype: str, operands: Sequence[Strided], extras: int = 0) -> None:
        self.dtype, self.itemsize = dtype, itemsize(dtype)
        self.operands = [Array(index, 0, layout) for index, layout in enumerate(operands)]
        self.extras = [Array(len(operands) + index, 0, line(1)) for index in range(extras)]
        self.failed = Array(SCRATCH, 0, line(1))  # A stage sets it to ask for the fallback.
        self._stages: list[int | Table] = []
        self._keep: list[np.ndarray] = []
        self._shared_bytes = round_up(8 * (16 + extras), LINE_BYTES)
        self._private_bytes = 0

    def temporary(self, layout: Strided) -> Array:
        array = Array(SCRATCH, self._shared_bytes // self.itemsize, layout)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(*layout))
        self._shared_bytes += round_up(extent * self.itemsize, LINE_BYTES)
        return array

    def packed(
        self, weight: Frozen, form: Hashable, size: int, fill: Callable[[Plan, Array, Array], None]
    ) -> Array:
        """`size` elements, made once by the stages that `fill(plan, weight, packed)` adds."""
        if form not in weight.forms:
            memory, once = aligned(size * self.itemsize), Plan(self.dtype, [line(1), line(size)])
            fill(once, *once.operands)
            once.step().run(weight.address, memory.ctypes.data)
            weight.forms.setdefault(form, memory)
        self._keep.append(weight.forms[form])
        return Array(ABSOLUTE, weight.forms[form].ctypes.data // self.itemsize, line(size))

    def add(
        self, body: Closure, arrays: Sequence[Array], tasks: int, team: int, scratch: int = 0
    ) -> None:
        """A stage for `team` threads, each with `scratch` elements of its own."""
        places = Table([n for x in arrays for n in (x.operand, x.start * self.itemsize)])
        scratch = round_up(scratch * self.itemsize, LINE_BYTES)
        self._stages += [body, tasks, team, scratch, len(arrays), places]
        self._private_bytes = max(self._private_bytes, team * scratch)

    def step(self, fallback: Step | None = None) -> Step:
        closure = run_stages(
            "float32",
            stages=Table(self._stages),
            stage_words=len(self._stages),
            shared_bytes=self._shared_bytes,
            run_task=run_task("float32", scratch=0, scratch_bytes=0, body=0, operands=0),
            fallback=fallback.closure if fallback else None,
        )
        scratch = max(self._shared_bytes + self._private_bytes, fallback.scratch if fallback else 0)
        return Step(
            closure.words[0], np.frombuffer(closure.words, np.int64), scratch, closure, self._keep
        )

    def copy(self, source: Array | None, target: Array) -> None:
        """Copy an array of the same shape, or zeros."""
        if not target.layout.size:
            return
        strides = source.layout.strides if source else target.layout.strides
        axes: list[tuple[int, int, int]] = []
        for stride, size, step in sorted(
            zip(target.layout.strides, target.layout.shape, strides), reverse=True
        ):
            if axes and axes[-1][1:] == (size * step, size * stride):
                size *= axes.pop()[0]
            if size > 1:
                axes.append((size, step, stride))
        shape, steps, strides = zip(*[(1, 1, 1)] * 3, *axes)
        team = threads.worth(target.layout.size / 2)
        body = copy_planes(
            self.dtype,
            source is None,
            sources=Strided(shape[:-2], steps[:-2]).offsets(),
            targets=Strided(shape[:-2], strides[:-2]).offsets(),
            planes=(planes := target.layout.size // (shape[-2] * shape[-1])),
            tasks=min(team, planes),
            rows=shape[-2],
            columns=shape[-1],
            source_row=steps[-2],
            source_column=steps[-1],
            target_row=strides[-2],
            target_column=strides[-1],
        )
        self.add(body, [source or target, target], min(team, planes), team)

    def require_finite(self, array: Array) -> None:
        """Ask for the fallback if a contiguous array holds a NaN or an infinity."""
        self.add(check_finite(self.dtype, size=array.layout.size), [array, self.failed], 1, 1)

    def readable(self, array: Array, suits: bool, layout: Strided) -> Array:
        """The array if it suits a kernel, and else a copy with the given layout."""
        if suits:
            return array
        self.copy(array, copy := self.temporary(layout))
        return copy

    @contextmanager
    def writable(self, array: Array, suits: bool, layout: Strided) -> Iterator[Array]:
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
    for i, mask in f.vectors(0, f["size"]):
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
