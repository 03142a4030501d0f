"""Samples of the ops that the quantization ops of saved models are converted to."""

import numpy as np
from ops.drawing import Operand

from sotjit.graph.ops import quantization


def with_scales(d):
    x, axis = d.tensor(d.shape(2), ("float32",)), d.whole(-1, 1)
    scales = d.data.choice([0, 0.7, 1, 2.54, 127], d.about([1 if axis < 0 else x.shape[axis]]))
    return x, Operand(scales.astype("float32")), axis


def whole_weight(d):
    data = d.data.integers(-128, 128, d.shape(2))
    return quantization.whole_weight, Operand(data.astype(np.float32))


def abs_max_scale(d):
    return quantization.abs_max_scale, d.tensor(d.shape(2), ("float32",)), d.whole(-1, 1)


SAMPLES = {
    "abs_max_scale": abs_max_scale,
    "dequantize_symmetric": lambda d: (
        quantization.dequantize_symmetric,
        *with_scales(d),
        d.pick(1, 127, 16129.0),
    ),
    "quantize_symmetric": lambda d: (
        quantization.quantize_symmetric,
        *with_scales(d),
        d.pick(7, 127, 127, 448),
        d.whole(0, 1),
    ),
    "whole_weight": whole_weight,
}
