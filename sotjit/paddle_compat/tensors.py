"""Private methods of tensors, as functions whose first argument is the tensor.

Most are Paddle's own method objects, so calling one adds no Python frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

Parameter: Any = framework.EagerParamBase
DenseTensor: Any = core.DenseTensor  # A tensor's memory, shape and LoD, without autograd's state.

is_initialized = paddle.Tensor._is_initialized
allocation_bytes = paddle.Tensor._holder_size  # A view has the whole allocation of its base.
byte_offset = paddle.Tensor._offset  # From the start of the allocation.
shares_allocation = paddle.Tensor._is_shared_buffer_with
share_allocation_to = paddle.Tensor._share_buffer_to
# The second tensor gets the first's memory and shape, and keeps its place in the autograd graph.
share_data_to = paddle.Tensor._share_underline_tensor_to
release_memory = paddle.Tensor._clear
version_of = paddle.Tensor._inplace_version  # How often it has been written in place.
bump_version = paddle.Tensor._bump_inplace_version  # As an in-place op does.
stored_gradient = paddle.Tensor._grad_ivar  # `.grad`, without its warning for a non-leaf.
only_element = paddle.Tensor._getitem_from_offset  # As an array. It is quicker than `item()`.
get_item = paddle.Tensor._getitem_dygraph
dense_of = paddle.Tensor.get_tensor

PLACE_ATTRIBUTE = "_place_str"  # As in "Place(gpu:0)". It is quicker to read than `place`.


def device_of(tensor: paddle.Tensor) -> str:
    """The name of a tensor's device, such as "cpu" or "gpu:0"."""
    return str(tensor._place_str).removeprefix("Place(").removesuffix(")")


def set_item(x: paddle.Tensor, index: Any, value: Any) -> paddle.Tensor:
    """`x[index] = value`. It returns `x`, as each in-place op of a graph must."""
    paddle.Tensor._setitem_dygraph(x, index, value)
    return x


def share_gradient(tensor: paddle.Tensor, gradient: paddle.Tensor) -> None:
    """Makes `gradient` itself the tensor's `.grad`. Assigning to `.grad` would copy it."""
    tensor.grad_ = gradient


def point_at(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Gives the tensor the array's own memory, in place of the memory that it had."""
    tensor.get_tensor().set(array, paddle.CPUPlace(), True)


def tensor_sharing(dense: DenseTensor) -> paddle.Tensor:
    """A new tensor on the same memory."""
    shared = paddle.Tensor()
    shared.get_tensor()._share_data_with(dense)
    return shared


def lod_of(tensor: paddle.Tensor) -> list[list[int]]:
    """A tensor's LoD: the offsets that say which of its rows belong to which sample."""
    return tensor.get_tensor().lod()


def set_lod(tensor: paddle.Tensor, lod: Sequence[Sequence[int]]) -> None:
    tensor.get_tensor().set_lod(lod)
