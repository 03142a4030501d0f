"""Matrix products, attention, convolution and pooling, in float32 and float64.

Each op takes the layouts of its operands, none of them empty, and returns a `Step`. The step takes
their addresses in the same order, followed by those of the epilogue's extras. Any strides work, but
a result with an epilogue needs adjacent columns or channels, and results overlap nothing.
"""

from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.attention import attention, attention_grad
from sotjit.backends.native.kernels.channelwise import pool, pool_grad
from sotjit.backends.native.kernels.conv import conv, conv_input_grad, conv_weight_grad
from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.matmul import matmul
from sotjit.backends.native.kernels.plan import Frozen, Step
from sotjit.backends.native.kernels.windows import Window

__all__ = [
    "Epilogue",
    "Frozen",
    "Step",
    "Strided",
    "Window",
    "attention",
    "attention_grad",
    "conv",
    "conv_input_grad",
    "conv_weight_grad",
    "matmul",
    "pool",
    "pool_grad",
]
