"""Draws dropout's masks from Paddle's own generator, with the numbers that eager would use."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core, libpaddle

from sotjit.backends.native.runtime import _runner, output_pool

_FUNCTIONS = "_ZN3phi19DefaultCPUGeneratorEv", "_ZN3phi9Generator12GetCPUEngineEv"
_STATE_WORDS = 313


@functools.cache
def paddles_functions() -> tuple[int, int] | None:
    """Those that lead to the generator's state, unless this Paddle keeps it in another way."""
    library = ctypes.CDLL(libpaddle.__file__)
    if not all(hasattr(library, name) for name in _FUNCTIONS):
        return None
    first, second = (ctypes.cast(library[x], ctypes.c_void_p).value or 0 for x in _FUNCTIONS)
    text = bytes(core.default_cpu_generator().get_state().__getstate__()[-1])
    words = (ctypes.c_uint64 * _STATE_WORDS).from_address(_runner.twister_address(first, second))
    return (first, second) if list(map(int, text.split())) == list(words) else None


def draw(shape: list[int], rate: float, mode: str, seed: int, fix_seed: bool) -> Any:
    """True for the elements that are kept."""
    if fix_seed or not 0 <= np.float32(rate) < 1 or (functions := paddles_functions()) is None:
        ones = _C_ops.full(shape, 1.0, paddle.float32, paddle.CPUPlace())
        kept: Any = _C_ops.dropout(ones, None, rate, False, mode, seed, fix_seed)
        return kept.astype("bool")
    make, *arguments = output_pool.maker(shape, "bool")
    mask = make(*arguments)
    _runner.fill_mask(*functions, mask.data_ptr(), math.prod(shape), rate)
    return mask
