"""How a kernel is written: the `@kernel` decorator and the builder that it passes in.

A kernel is an LLVM function that reads its sizes from a descriptor at run time, so a new size costs
no compile. A kernel with its descriptor is a *closure*. A descriptor can hold other closures, so a
few small kernels combine into every op.

    @kernel
    def double(f: KernelBuilder) -> None:       # Runs at compile time, and writes IR.
        x, out = f.operands(f.stage()[0], 2)
        for i in f.range(0, f["count"]):        # Read from the descriptor at run time.
            out[i] = x[i] * 2

    closure = double(vectors, count=n)          # `n` may be symbolic.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Code, Table, Word
from sotjit.backends.native.executable.planning import ceil_div
from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.arithmetic import ELEMENTS
from sotjit.backends.native.llvm.irbuilder import (
    INT,
    PTR,
    FunctionBuilder,
    Pointer,
    Register,
    Type,
)
from sotjit.backends.native.llvm.storage import WideningPointer
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import CACHE_LINE_BYTES, Tuning
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.sizes import Size


class Vectors(NamedTuple):
    """The vector type that a kernel computes with: a dtype, at a target's register width."""

    dtype: str
    target: Target

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.itemsize)

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def for_rows_of(self, count: Size) -> Vectors:
        """These vectors, or narrower ones that a short row of `count` elements fills exactly."""
        if not isinstance(count, int) or count > 2 * self.lanes:
            return self
        if (size := math.gcd(count, self.lanes) * self.itemsize) < 16:
            return self
        return Vectors(self.dtype, dataclasses.replace(self.target, vector_bytes=size))

    def padded_stride(self, count: Size) -> Size:
        """`count` elements rounded up to an odd number of cache lines.

        Rows that lie this far apart use all sets of the cache, and so do not evict each other.
        """
        line = CACHE_LINE_BYTES // self.itemsize
        return (ceil_div(count, line) // 2 * 2 + 1) * line


class KernelBuilder(FunctionBuilder):
    """Writes the LLVM function of one kernel.

    The function's first parameter is its descriptor, which holds the function's address and then
    the fields in `names`. Methods such as `integers` and `stage` declare the further parameters.
    """

    def __init__(self, vectors: Vectors, names: Sequence[str]) -> None:
        super().__init__()
        self.vectors, self.lanes = vectors, vectors.lanes
        self.element = Type(ELEMENTS[vectors.dtype])
        self.vector_type = self.element.vector(self.lanes)
        self.descriptor = self.parameter(PTR)
        self.names, self.fields = names, dict[str, Register]()
        self.support = ""  # Definitions that the function calls.

    def __getitem__(self, name: str) -> Register:
        """Read the integer field `name` of the kernel's descriptor."""
        if name not in self.fields:
            self.fields[name] = Register(self, INT, f"%{name}")
            position = 1 + self.names.index(name)
            self.entry += [
                f"%{name}.at = getelementptr i64, {self.descriptor}, i64 {position}",
                f"%{name} = load i64, ptr %{name}.at",
            ]
        return self.fields[name]

    def table(self, name: str) -> Pointer:
        """Read a field of the kernel's descriptor that points to an array of integers."""
        return self[name].pointer(INT)

    def integers(self, count: int) -> list[Register]:
        """Declare `count` more parameters of the function, as integers."""
        return [self.parameter(INT) for _ in range(count)]

    def pointers(self, count: int, element: Type | None = None) -> list[Pointer]:
        """Declare `count` more parameters: pointers to `element`, or to the kernel's dtype."""
        return [Pointer(self.parameter(PTR), element or self.element) for _ in range(count)]

    def stage(self) -> tuple[Pointer, Pointer, Register]:
        """Declare the parameters with which the runner calls a task of a stage.

        They are the array of the operands' addresses, the thread's scratch, and the task's number.
        """
        return self.pointers(1, PTR)[0], self.pointers(1)[0], self.parameter(INT)

    def operands(self, operands: Pointer, count: int) -> list[Pointer]:
        """Load the first `count` addresses from an array of operands."""
        return [Pointer(operands[index], self.element) for index in range(count)]

    def widening(self, pointer: Pointer, b_dtype: str | None) -> Pointer:
        """A pointer whose loads widen `b_dtype` to float32. With None, `pointer` itself."""
        return (
            WideningPointer.of(pointer, b_dtype, self.vectors.target.converts_halves)
            if b_dtype
            else pointer
        )

    def invoke(self, closure: Register, *arguments: Register | Pointer | int) -> None:
        """Write a call of another closure, whose address was read from this kernel's descriptor."""
        words = closure.pointer(PTR)
        typed = [self.constant(INT, item) if isinstance(item, int) else item for item in arguments]
        self.call_void(words[0].name, words, *typed)

    def load_strided(self, start: Pointer, stride: Register, count: Register) -> Register:
        """Load up to `count` elements that lie `stride` apart into a vector. The rest are 0."""
        vector = self.variable(self.vector_type)
        lanes = self.constant(Type("i32", self.lanes), range(self.lanes))
        for is_contiguous in self.either(stride.equals(1)):
            if is_contiguous:
                vector.set(start.load(self.lanes, self.first_lanes(count, self.lanes)))
                continue
            for lane in self.range(0, count.at_most(self.lanes)):
                is_here = lanes.equals(lane.cast("trunc", "i32"))
                vector.set(is_here.select(start[lane * stride].splat(self.lanes), vector))
        return vector.get()

    def store_first(
        self, places: Sequence[Pointer], values: Sequence[Register], count: Register
    ) -> None:
        """Store the first `count` lanes of each vector, where `count` is less than a whole one.

        Before AVX-512 a masked store can take 40 cycles, so there it stores pieces of 1, 2, 4...
        lanes.
        """
        if self.vectors.target.has("avx512f"):
            for place, value in zip(places, values):
                place.store(value, self.first_lanes(count, self.lanes))
            return
        copies = [self.array(self.element, self.lanes) for _ in values]
        for copy, value in zip(copies, values):
            copy.store(value)
        for size in (1 << bit for bit in range(self.lanes.bit_length() - 1)):
            with self.when((count & size).differs(0)):
                start = count & -2 * size
                for place, copy in zip(places, copies):
                    (place + start).store((copy + start).load(size))

    def covering_range(self, count: Register) -> Iterator[Register]:
        """Write a loop over the vectors of `count` elements, which fill at least one.

        The last vector overlaps the one before it, so none needs a mask.
        """
        for start in self.range(0, count, self.lanes):
            yield start.at_most(count - self.lanes)

    def vector_range(
        self, start: Register | int, stop: Register
    ) -> Iterator[tuple[Register, Register | None]]:
        """Write a loop over a range, a vector at a time. It yields the index and a mask.

        The body is written twice: for whole vectors, with the mask None, and for a last partial
        one.
        """
        whole = stop - (stop - start) % self.lanes
        for index in self.range(start, whole, self.lanes):
            yield index, None
        with self.when(whole < stop):
            yield whole, self.first_lanes(stop - whole, self.lanes)


def _module(
    write: Callable[..., None], vectors: Vectors, names: Sequence[str], *variant: Hashable
) -> str:
    function = KernelBuilder(vectors, names)
    write(function, *variant)
    ir = function.define(f"@{write.__name__}") + function.support
    return ir + vmath.definitions(ir)


def kernel(write: Callable[..., None]) -> Callable[..., Table]:
    """Turn a function that writes a kernel's IR into one that makes closures of that kernel.

    The decorated `write(f, *variant)` is called as `write(vectors, *variant, **fields)`. Each
    distinct `variant` is compiled once, whereas `fields` go into the descriptor and are read at run
    time.
    """

    @functools.wraps(write)
    def close(vectors: Vectors, *variant: Hashable, **fields: Word) -> Table:
        names = tuple(sorted(fields))
        code = Code(write.__name__, _module, (write, vectors, names, *variant))
        return Table([code, *(fields[name] for name in names)])

    return close
