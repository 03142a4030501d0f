"""Tells a model's tables from its weights. Only weights may be rounded to a smaller format.

A table is a mask, a list of positions or ids, a Fourier basis or the like. It was computed and not
learned, so nothing has made the model tolerate errors in it.
"""

from __future__ import annotations

import functools
import re
import weakref

import numpy as np
import paddle

from sotjit.paddle_compat.zero_copy import array_on

_SAMPLE = 4096  # Elements.
_CHUNK = 1 << 16  # Elements, which stay in the cache between two passes.
_FEW_VALUES = 8  # Weights that were once rounded to four bits still have more.
_LARGEST = float(np.finfo("float16").max)
# How a Layer names what it creates with `create_parameter`. A buffer has a tensor's name.
_PARAMETER_NAME = re.compile(r"\.[wb]_\d")

_verdicts: dict[int, tuple[bool, weakref.ref[paddle.Tensor]]] = {}  # By the parameter's id.


def is_buffer(name: str, is_trainable: bool) -> bool:
    """Whether a weight is a buffer, judged by its name, as a saved model has no other sign."""
    return not is_trainable and not _PARAMETER_NAME.search(name)


def holds_a_table(tensor: paddle.Tensor) -> bool:
    """Whether a matrix looks computed, not learned: its values are few, whole, huge or infinite."""
    if tensor.ndim < 2 or not tensor.size or not tensor.is_floating_point():
        return False
    flat = array_on(tensor).reshape(-1)
    if not all(_is_in_range(flat[at : at + _CHUNK]) for at in range(0, flat.size, _CHUNK)):
        return True
    places = _sampled_places(flat.size)
    # A few elements are enough to show that most matrices are no tables.
    return all(_are_few_or_whole(_floats(flat[some])) for some in (places[:32], places))


def _floats(array: np.ndarray) -> np.ndarray:
    """The array's values. NumPy holds bfloat16 as uint16."""
    return (array.astype("uint32") << 16).view("float32") if array.dtype == "uint16" else array


def _is_in_range(array: np.ndarray) -> bool:
    if array.itemsize == 2:  # NumPy compares integers far faster, and these sort like magnitudes.
        array = (array.view("uint16") & 0x7FFF).max(keepdims=True).view(array.dtype)
    array = _floats(array)
    return bool(-_LARGEST <= array.min() and array.max() <= _LARGEST)


@functools.lru_cache(maxsize=16)
def _sampled_places(size: int) -> np.ndarray:
    """Random places, as a fixed step could stay in one column."""
    return np.random.default_rng(0).integers(size, size=_SAMPLE)


def _are_few_or_whole(sample: np.ndarray) -> bool:
    return len(set(sample.tolist())) <= _FEW_VALUES or np.array_equal(sample, np.round(sample))


def is_table(parameter: paddle.Tensor) -> bool:
    """Whether a Layer's frozen parameter is a table. Its values are read once, until `forget`.

    After `paddle.jit.load`, buffers are parameters too.
    """
    if is_buffer(parameter.name, not parameter.stop_gradient):
        return True
    if not (known := _verdicts.get(key := id(parameter))):
        watcher = weakref.ref(parameter, functools.partial(_verdicts.pop, key))
        known = _verdicts[key] = holds_a_table(parameter), watcher
    return known[0]


def forget(parameter_id: int) -> None:
    _verdicts.pop(parameter_id, None)


def forget_all() -> None:
    _verdicts.clear()
