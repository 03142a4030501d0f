"""What a program's `Plain` calls, such as those on arrays of tensors, do to abstract values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sotjit.errors import ExportError
from sotjit.exporting.probes import Abstract
from sotjit.graph.ir import map_leaves
from sotjit.graph.ops import suppression
from sotjit.saved import tensor_arrays
from sotjit.saved.legacy import importer as legacy
from sotjit.saved.legacy import lod
from sotjit.saved.program import OpCall, Slot


def results_of(call: OpCall, state: Mapping[Slot, Any]) -> list[Any]:
    """What the call may give: each an `Abstract`, a tuple of them, or None. Nothing if it fails."""
    try:
        args = map_leaves(lambda x: state[x] if isinstance(x, Slot) else x, call.args)
        if call.target is lod.detections:
            found, _, _, nothing = args
            return [found, nothing]
        return [_result_of(call, args)]
    except LookupError:
        return []


def _result_of(call: OpCall, args: Any) -> Any:
    match call.target, args:
        case suppression.first_rows, [padded, _]:
            return padded._replace(shape=(None, *padded.shape[1:]))
        case lod.with_lod_of, [_, tensor]:
            return tensor
        case tensor_arrays.check | legacy.require_value, _:
            return None
        case tensor_arrays.create_array, _:
            return ()
        case target, [array] if target is tuple:
            return array
        case tensor_arrays.array_length, [array]:
            return Abstract("int64", (1,), (len(array),))
        case tensor_arrays.array_write, [array, x, position]:
            at = min(_number(position, len(array)), len(array))
            return tensor_arrays.array_write(array, x, at)
        case tensor_arrays.array_read | tensor_arrays.slice_array_dense, [array, position]:
            return array[_number(position, -1)]
        case tensor_arrays.array_without, [array, position]:
            return tensor_arrays.array_without(array, position)
        case tensor_arrays.slice_array, [array, start, stop]:
            return array[_number(start, 0) : _number(stop, len(array))]
        case tensor_arrays.array_to_tensor, [array, axis, stacks]:
            return _joined(array, axis, stacks)
        case tensor_arrays.array_sizes, [array, *_]:
            return Abstract("int32", (len(array),))
    raise ExportError(f"the op {call.name} runs only in Python")


def _number(position: Any, guess: int) -> int:
    item = position[0] if isinstance(position, list) else position
    if isinstance(item, Abstract):
        return item.contents[0] if item.contents else guess
    return item


def _joined(array: tuple[Abstract, ...], axis: int, stacks: bool) -> Abstract:
    dtype, shape, _ = array[0]
    if stacks:
        axis = range(len(shape) + 1)[axis]
        return Abstract(dtype, (*shape[:axis], len(array), *shape[axis:]))
    axis = range(len(shape))[axis]
    return Abstract(dtype, (*shape[:axis], sum(x.shape[axis] for x in array), *shape[axis + 1 :]))
