"""The versions of Paddle, and all that differs between them. With one too old, importing fails."""

from __future__ import annotations

import functools
import platform
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

TESTED = "3.2.2", "3.3.0", "3.3.1"

# A build from the source calls itself 0.0.0.
if (0, 0) < tuple(map(int, re.findall(r"\d+", paddle.__version__)[:2])) < (3, 2):
    raise ImportError(
        f"sotjit cannot run on Paddle {paddle.__version__}. Install one of {', '.join(TESTED)}."
    )

_SIZE = getattr(paddle.base.libpaddle, "Size", None)
IS_3_2 = _SIZE is None

# Tensors

# In 3.2 a shape is a list, and nothing is an instance of this `Size`.
Size: Any = _SIZE or type("Size", (list,), {})
Shape: Any = _SIZE or list
# The class of `tensor.size`, which since 3.3 can also be called.
TensorSize: Any = getattr(paddle.base.dygraph.math_op_patch, "TensorSize", int)
GRAD_TAKES_NONE = not IS_3_2


def uses_old_ir() -> bool:
    """Whether PIR is off, as in scripts for old models. A tensor's dtype is then a `VarType`."""
    return not paddle.base.core.globals()["FLAGS_enable_pir_api"]


def shares_dtypes() -> bool:
    """Whether `tensor.dtype` gives the same object at each read, and not a new one."""
    return not (IS_3_2 or uses_old_ir())


@functools.lru_cache(maxsize=128, typed=True)  # Both libraries make the name anew each time.
def name_of(dtype: Any) -> str:
    """The name, such as "float32", of a NumPy dtype or of Paddle's `DataType` or `VarType`."""
    if type(dtype) is paddle.base.core.VarDesc.VarType:
        dtype = paddle.pir.core.vartype_to_datatype.get(dtype, dtype)
    return dtype.name.lower()


def tensor_dtype(name: str) -> Any:
    """The object that `tensor.dtype` gives for the dtype of this name."""
    dtype, core = getattr(paddle, name), paddle.pir.core
    # The flag may have changed since `paddle` got its names.
    kinds = core.datatype_to_vartype if uses_old_ir() else core.vartype_to_datatype
    dtype = kinds.get(dtype, dtype)
    return dtype if shares_dtypes() else type(dtype)(dtype.value)


def _with_no_index(tensor: Any) -> Any:
    return tensor._getitem_dygraph(())


# Another Python object for the same memory and place in the autograd graph. 3.3.1 has a method.
new_handle = getattr(paddle.Tensor, "_new_shared_tensor", _with_no_index)

# Ops

_POSITIONS = "argmax", "argmin"
_RESIZES = {f"{x}_interp" for x in ("nearest", "linear", "bilinear", "bicubic", "trilinear")}
SCALES_IN_FLOAT32 = IS_3_2  # How `interpolate` multiplies a side by its factor.
COORDINATE_DTYPE = "float32" if IS_3_2 else "float64"  # In which it picks the pixels to blend.

HAS_GCC_SORTS = platform.system() != "Windows"  # MSVC's library orders ties in another way.

# Eager's results on ARM differ from those on x86. An export follows the machine that makes it.
IS_ARM = platform.machine() == "aarch64"
SATURATES_CASTS = IS_ARM  # On x86, a NaN or a float out of range becomes the lowest integer.
HAS_AVX_SOFTMAX = not IS_ARM  # That kernel treats a NaN in its own way.
HAS_PLAIN_SUPPRESSION = not IS_ARM  # There, eager rounds the overlaps of boxes in another way.
# On ARM, a cast to float16 truncates. In the others here, eager's vector loop wraps a value that is
# out of range, and its scalar remainder saturates it. They all stay eager.
IRREGULAR_CASTS: set[tuple[str, str]] = set()
if IS_ARM:
    IRREGULAR_CASTS.update(
        [("float32", "float16"), ("float64", "int32"), ("float64", "int8")],
        [(source, "uint8") for source in ("float64", "float32", "float16", "bfloat16")],
    )

# These keep a strided operand for their gradient as it is. Any other op keeps a contiguous copy.
KEEPING_STRIDED = {"conv2d", "meshgrid", "multiply"}
if not IS_3_2:
    KEEPING_STRIDED.update(
        """abs amax amin cos divide elu hardtanh leaky_relu linear linear_v2 log log10 log1p log2
        logsigmoid matmul max maximum min minimum mish prod remainder silu sin softplus softsign
        square tan""".split()
    )


def newest_arguments(op: str, args: Sequence[Any]) -> Sequence[Any]:
    """Convert an op's arguments to those of the newest Paddle, which the schemas describe."""
    if IS_3_2 and op in _POSITIONS and len(args) == 5 and type(args[3]) is bool:
        x, axis, keepdim, flatten, dtype = args
        return x, None if flatten else axis, keepdim, dtype
    if IS_3_2 and op in _RESIZES and len(args) == 12 and isinstance(args[8], list | tuple):
        scale = [float(np.float32(x)) if type(x) is float else x for x in args[8]]
        return *args[:8], scale, *args[9:]
    return args


def position_arguments(axis: Any, keepdim: bool, flatten: bool, dtype: Any) -> Sequence[Any]:
    """The arguments after the tensor that this Paddle's `_C_ops.argmax` and `argmin` take."""
    if IS_3_2:
        return axis, keepdim, flatten, dtype
    return None if flatten else axis, keepdim, dtype
