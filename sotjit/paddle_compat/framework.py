"""Paddle's process-wide state, and its classes for places and dtypes."""

from __future__ import annotations

import contextlib
from typing import Any

import paddle
from paddle.base import core, data_feeder, framework
from paddle.profiler import utils as profiler_utils

Place: Any = core.Place  # The base class of `paddle.CPUPlace` and the others.
DataType: Any = core.DataType
VarType: Any = core.VarDesc.VarType  # The dtypes of the old IR, and the kinds of tensor.
AmpLevel: Any = core.AmpLevel
INFO_TYPES = core.finfo, core.iinfo  # Of what `paddle.finfo` and `paddle.iinfo` return.

DATA_TYPES: dict[Any, Any] = paddle.pir.core.vartype_to_datatype  # For each `VarType`.
item_size = core.size_of_dtype
numpy_name = data_feeder.convert_dtype  # It takes any spelling of a dtype. bfloat16 is "uint16".

FLAGS = core.globals()  # A live view, which is quicker than `paddle.get_flags`.
is_grad_enabled = core._has_grad
set_grad_enabled = core._set_has_grad
in_dygraph_mode = framework.in_dygraph_mode
current_place = framework._current_expected_place_
parse_place = framework._get_paddle_place

CPU_ONLY = not (
    core.is_compiled_with_cuda()
    or core.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)

# A module's namespace, and the key in it that is true while a `paddle.profiler.Profiler` runs.
PROFILER_SWITCH = vars(profiler_utils), "_is_profiler_used"


def amp_level() -> int:
    return int(core._get_amp_attrs()._amp_level)


def dynamic_mode() -> contextlib.AbstractContextManager[None]:
    """Makes ops run at once on this thread. In static mode, some methods of tensors crash."""
    if in_dygraph_mode():
        return contextlib.nullcontext()
    tracer = paddle.base.dygraph.Tracer()
    tracer._expected_place = core.CPUPlace()
    # The public guard also swaps the default programs, which all threads share.
    return framework._dygraph_guard(tracer)
