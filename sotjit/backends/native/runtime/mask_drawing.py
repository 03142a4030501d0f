"""Draws dropout's masks from Paddle's own generator, with the numbers that eager would use."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle

from sotjit.backends.native.runtime import output_pool
from sotjit.paddle_compat import generator
from sotjit.paddle_compat.ops import c_ops


def draw(shape: list[int], rate: float, mode: str, seed: int, fix_seed: bool) -> Any:
    """Draw a dropout mask from Paddle's generator. It is True for the elements that are kept."""
    if fix_seed or not 0 <= np.float32(rate) < 1 or not generator.can_fill_masks():
        ones = c_ops.full(shape, 1.0, paddle.float32, paddle.CPUPlace())
        kept: Any = c_ops.dropout(ones, None, rate, False, mode, seed, fix_seed)
        return kept.astype("bool")
    make, *arguments = output_pool.maker(shape, "bool")
    mask = make(*arguments)
    generator.fill_mask(mask.data_ptr(), math.prod(shape), rate)
    return mask
