"""Flat vectors and scalars in NumPy, and their conversion from and to tensors."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle

from sotjit.paddle_compat import lbfgs, tensors, versions
from sotjit.paddle_compat.framework import CPU_ONLY
from sotjit.paddle_compat.ops import c_ops

Vector: TypeAlias = np.ndarray
# A NumPy scalar where Paddle has a 0-d tensor, and a Python number where it has one. So each
# operation rounds to the same precision as there.
Scalar: TypeAlias = Any

_CPU = paddle.CPUPlace()


def dot(x: Vector, y: Vector) -> Scalar:
    return np.add.reduce(x * y)  # `np.dot` would wake the threads of NumPy's BLAS.


def largest(x: Vector) -> Scalar:
    """The largest magnitude, or NaN if there is one."""
    return np.maximum.reduce(abs(x))


def is_plain_tensor(value: Any, shape: list[int], dtype: Any) -> bool:
    """Whether a value is a dense, contiguous tensor on the CPU, of this shape and dtype."""
    return (
        isinstance(value, paddle.Tensor)
        and value.is_dense()
        and value.shape == shape
        and ((found := value.dtype) is dtype or found == dtype)
        and value.is_contiguous()
        and tensors.is_initialized(value)
        and (CPU_ONLY or value.place.is_cpu_place())
    )


def scalar_tensor(value: Scalar, dtype: Any) -> paddle.Tensor:
    return c_ops.full([], float(value), dtype, _CPU)


class FlatParameters:
    """An optimizer's parameters, read and written as one vector."""

    def __init__(self, optimizer: paddle.optimizer.LBFGS, members: Sequence[paddle.Tensor]) -> None:
        self.optimizer, self.members, self.dtype = optimizer, members, members[0].dtype
        self.real = np.dtype(versions.name_of(self.dtype)).type
        self.shapes = [x.shape for x in members]
        self.sizes = list(map(math.prod, self.shapes))
        self.starts = [0, *itertools.accumulate(self.sizes)]
        self.size = self.starts[-1]
        self.memory = list(map(_memory, members))

    @classmethod
    def of(cls, optimizer: paddle.optimizer.LBFGS) -> FlatParameters | None:
        """The optimizer's parameters, if they are plain, apart in memory and of one float dtype."""
        members = lbfgs.parameters_of(optimizer)
        if not members or not all(isinstance(x, paddle.Tensor) for x in members):
            return None
        dtype = members[0].dtype
        if versions.name_of(dtype) not in ("float32", "float64"):
            return None
        if not all(is_plain_tensor(x, x.shape, dtype) and 0 not in x.shape for x in members):
            return None
        flat = cls(optimizer, members)
        width = flat.real().itemsize
        spans = sorted((at, at + size * width) for (at, _), size in zip(flat.memory, flat.sizes))
        return None if any(a[1] > b[0] for a, b in itertools.pairwise(spans)) else flat

    def read(self) -> Vector:
        return np.concatenate([x.numpy() for x in self.members], None, dtype=self.real)

    def write(self, vector: Vector) -> None:
        """Overwrite the parameters in place, as `paddle.assign` does."""
        address, width = vector.ctypes.data, vector.itemsize
        for k, member in enumerate(self.members):
            start, size, memory = self.starts[k], self.sizes[k], self.memory[k]
            if _memory(member) == memory:
                ctypes.memmove(memory[0], address + start * width, size * width)
                tensors.bump_version(member)
            else:  # The closure has given it other memory.
                part = vector[start : start + size].reshape(self.shapes[k])
                paddle.assign(paddle.to_tensor(part), member)

    def gradient(self) -> Vector:
        found = [x.grad for x in self.members]
        if not all(x is None or x.is_dense() for x in found):
            return lbfgs.flat_gradient(self.optimizer).numpy()
        parts = [
            np.zeros(size, self.real) if x is None else x.numpy()
            for x, size in zip(found, self.sizes)
        ]
        return np.concatenate(parts, None, dtype=self.real)


def _memory(tensor: paddle.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensors.allocation_bytes(tensor)
