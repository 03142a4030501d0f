"""Products, attention, convolution, pooling and recurrences in floats, and scans and sorting.

Each op takes the layouts of its operands, which may be symbolic but not empty, and gives a
`PlannedLaunch`. The step takes their addresses in the same order, then those of the epilogue's
extras, and then that of its packing. Any strides work, but a result with an epilogue needs adjacent
columns or channels, and results overlap nothing.
"""

from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.attention import attention, attention_grad
from sotjit.backends.native.kernels.channelwise import pool, pool_grad
from sotjit.backends.native.kernels.conv import conv, conv_input_grad, conv_weight_grad
from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.matmul import matmul
from sotjit.backends.native.kernels.packed import lookup, pack, packed_matmul
from sotjit.backends.native.kernels.plan import Packing, PlannedLaunch
from sotjit.backends.native.kernels.recurrent import packed_recur, recur, recur_grad
from sotjit.backends.native.kernels.scans import scan
from sotjit.backends.native.kernels.sorting import order
from sotjit.backends.native.kernels.windows import Window

__all__ = [
    "Epilogue",
    "Packing",
    "PlannedLaunch",
    "Strided",
    "Vectors",
    "Window",
    "attention",
    "attention_grad",
    "conv",
    "conv_input_grad",
    "conv_weight_grad",
    "lookup",
    "matmul",
    "order",
    "pack",
    "packed_matmul",
    "packed_recur",
    "pool",
    "pool_grad",
    "recur",
    "recur_grad",
    "scan",
]
