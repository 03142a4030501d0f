"""The ops on arrays of tensors, and assertions. Paddle has these only in static programs."""

from __future__ import annotations

from typing import Any, TypeAlias

import paddle

TensorArray: TypeAlias = tuple[Any, ...]
FAILED_CHECK = "an assertion of the model fails"


def _number(position: Any) -> int:
    """An array index as an int, from a number, a tensor or a list of one."""
    item = position[0] if isinstance(position, list) else position
    return item.item() if isinstance(item, paddle.Tensor) else item


def create_array() -> TensorArray:
    return ()


def array_write(array: TensorArray, x: Any, position: Any) -> TensorArray:
    at = _number(position)
    return (*array[:at], *(None,) * (at - len(array)), x, *array[at + 1 :])


def array_read(array: TensorArray, position: Any) -> Any:
    return array[_number(position)]


def array_length(array: TensorArray) -> Any:
    return paddle.full([1], len(array), "int64")


def array_without(array: TensorArray, position: int) -> TensorArray:
    at = range(len(array))[position]
    return array[:at] + array[at + 1 :]


def slice_array(array: TensorArray, starts: Any, ends: Any) -> TensorArray:
    return array[_number(starts) : _number(ends)]


def slice_array_dense(array: TensorArray, starts: Any) -> Any:
    return array[_number(starts)]


def array_to_tensor(array: TensorArray, axis: int, stacks: bool) -> Any:
    return (paddle.stack if stacks else paddle.concat)(list(array), axis)


def array_sizes(array: TensorArray, axis: int, stacks: bool) -> Any:
    return paddle.to_tensor([1 if stacks else x.shape[axis] for x in array], "int32")


def check(condition: Any) -> None:
    if not condition:
        raise ValueError(FAILED_CHECK)
