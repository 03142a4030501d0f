"""Conversions between tensors and NumPy arrays that share memory instead of copying."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.paddle_compat import versions

_CPU = paddle.CPUPlace()
# A model's call leaves the caches cold. An op then takes twenty times as long as one of a batch.
# `unstack` also gives each blank the autograd variable that any op's result has.
_BATCH, _blanks = 64, list[Any]()


def owner_of(array: np.ndarray) -> Any:
    """A tensor on the array's own memory. Paddle's constructor for this is slower, and leaks."""
    try:
        tensor = _blanks.pop()
    except IndexError:
        *blanks, tensor = _C_ops.unstack(_C_ops.empty([_BATCH, 1], paddle.float32, _CPU), 0, _BATCH)
        _blanks.extend(blanks)
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def tensor_on(array: np.ndarray) -> Any:
    """A tensor to read the array's data from. It is a copy only if the layout demands one."""
    if not (array.size and array.ndim):
        return paddle.to_tensor(array, place=_CPU)
    return owner_of(array if array.flags.carray else array.copy())


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype:
    """The dtype of an array that holds a tensor's elements, as Paddle would choose it."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


class _Lender:
    """Exposes a tensor's memory through NumPy's array interface, and keeps the tensor alive."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.__array_interface__ = dict(
            shape=tuple(tensor.shape),
            typestr=numpy_dtype(versions.name_of(tensor.dtype)).str,
            data=(tensor.data_ptr(), False),
            version=3,
        )


def array_on(tensor: Any) -> np.ndarray:
    """A writable array on a tensor's memory, if that is dense and on the CPU, or else a copy.

    DLPack would give a read-only one with an older NumPy or Paddle.
    """
    if 0 not in tensor.shape and tensor.is_contiguous() and tensor.place.is_cpu_place():
        return np.asarray(_Lender(tensor.detach()))
    return tensor.numpy()
