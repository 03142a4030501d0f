"""The inputs and outputs of a predictor, with the interface of `paddle.inference.Tensor`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.backends.native.runtime import output_pool
from sotjit.paddle_compat import inference
from sotjit.paddle_compat.tensors import DenseTensor, dense_of, tensor_sharing
from sotjit.saved import inputs, model
from sotjit.saved.fallback import Data, LoD
from sotjit.saved.program import Spec

# Paddle takes a contiguous array of one of these as it is, and widens any other to the first fit.
_DTYPES = [np.dtype(x) for x in "int8 uint8 int32 int64 float32 float64 float16 bool".split()]


class IOHandle:
    """An input or output of a predictor.

    It keeps its data until the user or a run replaces that.
    """

    def __init__(self, name: str, spec: Spec, shape: Sequence[int] = (0,)) -> None:
        self._name, self._dtype = name, spec.dtype
        self._data: Data | None = None
        self._shape = list(shape)
        self._lod: LoD = []

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Paddle's handle class, so that `isinstance` holds. A subclass would need a C++ object."""
        return inference.Handle

    def reshape(self, shape: Sequence[int]) -> None:
        self._shape = [operator.index(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def type(self) -> Any:
        dtype = self._dtype if self._data is None else inputs.dtype_of(self._data, self._dtype)
        return getattr(inference.HandleDType, dtype.upper())

    def copy_from_cpu(self, data: np.ndarray) -> None:
        if not isinstance(data, np.ndarray):
            raise TypeError(
                f"the input {self._name!r} must be a NumPy array, not {type(data).__name__}"
            )
        data = self._converted(np.asarray(data))
        self._data = None  # Its memory can serve the copy.
        self._set(output_pool.copy_of(data))

    def _converted(self, data: np.ndarray) -> np.ndarray:
        if data.dtype in _DTYPES and data.flags.c_contiguous:
            return data
        if inputs.dtype_of(data, self._dtype) == self._dtype:
            return data.astype(data.dtype.newbyteorder("="), copy=False)
        for dtype in _DTYPES:
            if np.can_cast(data.dtype, dtype):
                return data.astype(dtype, copy=False)
        raise TypeError(f"the input {self._name!r} cannot hold an array of {data.dtype}")

    def share_external_data(self, data: paddle.Tensor | DenseTensor) -> None:
        dense = dense_of(data) if isinstance(data, paddle.Tensor) else data
        if not isinstance(dense, DenseTensor):
            raise TypeError(
                f"the input {self._name!r} can share a tensor, not {type(data).__name__}"
            )
        with model.eager_inference():
            shared = tensor_sharing(dense)  # The user's tensor may get other memory later.
        self._set(shared)

    def share_external_data_by_ptr_name(self, *arguments: Any) -> None:
        raise NotImplementedError("only tensors on a GPU can be shared by name")

    def copy_to_cpu(self) -> np.ndarray:
        if (data := self._value()) is None:
            raise RuntimeError(f"{self._name!r} has no data yet")
        return output_pool.copy_of(data if isinstance(data, np.ndarray) else model.as_array(data))

    def lod(self) -> LoD:
        return [list(level) for level in self._lod]

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        self._lod = [[operator.index(offset) for offset in level] for level in lod]

    def _set(self, data: Data) -> None:
        self._data, self._shape = data, list(data.shape)

    def _value(self) -> Data | None:
        """The data in the handle's shape. As in Paddle, a smaller one takes the first elements."""
        if self._data is None or list(self._data.shape) == self._shape:
            return self._data
        count = math.prod(self._shape)
        if count > self._data.size or min(self._shape, default=0) < 0:
            shapes = f"{self._shape}, but has data of shape {list(self._data.shape)}"
            raise ValueError(f"the input {self._name!r} was reshaped to {shapes}")
        with model.eager_inference():
            return self._data.reshape([-1])[:count].reshape(self._shape)
