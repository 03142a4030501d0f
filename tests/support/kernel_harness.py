"""Runs one kernel on NumPy arrays, through an executable of its own."""

import dataclasses
import math

import numpy as np

from sotjit.backends.native.codegen.assemble import (
    BufferInterface,
    LaunchDescriptor,
    LaunchKind,
    build_routine,
)
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.runtime import threads
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import Tuning
from sotjit.graph import sizes

HOST = Target.host()


def _fixed_axes(op, position, array):
    """The axes whose sizes are numbers even in a symbolic graph: a window's and the channels."""
    if op.__name__.startswith(("matmul", "attention")):
        return ()
    weight = {"conv": 1, "conv_input_grad": 1, "conv_weight_grad": 2}.get(op.__name__)
    return range(array.ndim) if position == weight else (1,)


@dataclasses.dataclass(frozen=True)
class Machine:
    """With `traced`, sizes are symbols, and it gives the size that the plan takes for typical."""

    dtype: str = "float32"
    target: Target = HOST
    traced: object = None
    threads: int = 1

    @property
    def vectors(self):
        return Vectors(self.dtype, self.target)

    def _layout(self, array, fixed, symbols):
        strides = [stride // array.itemsize for stride in array.strides]
        order = np.argsort(strides, stable=True)[::-1]
        if self.traced is None or not array.transpose(order).flags.c_contiguous:
            return Strided(array.shape, tuple(strides))
        shape = [
            size
            if size == 1 or axis in fixed
            else symbols.setdefault(size, sizes.symbol(f"s{size}", self.traced(size), low=2))
            for axis, size in enumerate(array.shape)
        ]
        for k, axis in enumerate(order):
            strides[axis] = math.prod(shape[inner] for inner in order[k + 1 :])
        return Strided(tuple(shape), tuple(strides))

    def _execute(self, launch, arrays, symbols):
        places = [Access(None, array.ctypes.data, ()) for array in arrays]
        described = LaunchDescriptor(
            "kernel", LaunchKind.PLAN, launch.descriptor, places, launch.scratch
        )
        interface = BufferInterface([], symbols=list(symbols.values()))
        run = load(build_routine([described], interface, [], (), self.target).executable)
        threads.run_with(self.threads, lambda: run(*symbols))

    def run(self, op, *arguments, extras=(), **keywords):
        arrays, layouts, symbols = [], [], {}
        for item in arguments:
            if isinstance(item, np.ndarray):
                is_frozen = keywords.get("frozen") and len(arrays) == 1
                fixed = range(item.ndim) if is_frozen else _fixed_axes(op, len(arrays), item)
                arrays.append(item)
                item = self._layout(item, fixed, symbols)
            layouts.append(item)
        launch = op(self.vectors, *layouts, **keywords)
        arrays += extras
        if launch.packing:
            arrays.append(np.full(launch.packing.size, np.nan, self.dtype))
            self._execute(launch.packing.launch, [arrays[1], arrays[-1]], {})
        self._execute(launch, arrays, symbols)


def _with_vectors(vector_bytes):
    """LLVM splits or widens vectors, so the tiles of other CPUs run on this one."""
    return dataclasses.replace(HOST, vector_bytes=vector_bytes, vector_registers=32)


MACHINES = {
    "float32": Machine(),
    "float64": Machine("float64"),
    "threads": Machine(threads=3),
    "fast math": Machine(target=dataclasses.replace(HOST, fast_math=True)),
    "AVX-512 tiles": Machine(target=_with_vectors(64)),
    "NEON tiles": Machine(target=_with_vectors(16)),
    "small caches": Machine(target=dataclasses.replace(HOST, tuning=Tuning.for_caches(1, 1))),
    "large caches": Machine(
        target=dataclasses.replace(HOST, tuning=Tuning.for_caches(2**30, 2**30))
    ),
    "symbolic": Machine(traced=lambda size: size),
    "traced small": Machine(traced=lambda size: 2),
    "traced large": Machine(threads=2, traced=lambda size: 16 * size),
}
