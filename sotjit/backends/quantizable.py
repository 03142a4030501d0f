"""Tells a model's tables from its weights. Only weights may be rounded to a smaller format.

A table is a mask, a list of positions or ids, a Fourier basis or the like. It was computed and not
learned, so nothing has made the model tolerate errors in it.
"""

from __future__ import annotations

import re

import numpy as np
import paddle

from sotjit.paddle_compat.zero_copy import array_on

_SAMPLE = 4096  # Elements.
_FEW_VALUES = 8  # Weights that were once rounded to four bits still have more.
_LARGEST = float(np.finfo("float16").max)
# How a Layer names what it creates with `create_parameter`. A buffer has a tensor's name.
_PARAMETER_NAME = re.compile(r"\.[wb]_\d")


def is_buffer(name: str, is_trainable: bool) -> bool:
    """Whether a weight is a buffer, judged by its name, as a saved model has no other sign."""
    return not is_trainable and not _PARAMETER_NAME.search(name)


def holds_a_table(tensor: paddle.Tensor) -> bool:
    """Whether a matrix looks computed, not learned: its values are few, whole, huge or infinite."""
    if tensor.ndim < 2 or not tensor.size or not tensor.is_floating_point():
        return False
    array = array_on(tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor)
    # Random places, as a fixed step could stay in one column.
    sample = array.flat[np.random.default_rng(0).integers(array.size, size=_SAMPLE)]
    if len(set(sample.tolist())) <= _FEW_VALUES or np.array_equal(sample, np.round(sample)):
        return True
    return not (-_LARGEST <= array.min() and array.max() <= _LARGEST)


def is_table(parameter: paddle.Tensor) -> bool:
    """Whether a Layer's parameter is a table.

    After `paddle.jit.load`, buffers are parameters too.
    """
    return is_buffer(parameter.name, not parameter.stop_gradient) or holds_a_table(parameter)
