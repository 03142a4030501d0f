"""The private functions of Paddle that traced code runs into, so that the tracer needs their rules.

The rules are in `semantics/paddle/`. Where a polyfill must itself use Paddle's private state, it is
written here.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from types import FunctionType
from typing import Any

import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core, framework, unique_name
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.distributed.fleet.recompute import recompute as fleet_recompute
from paddle.tensor import creation

_TENSOR = vars(paddle.Tensor)
_PSDB = "paddle.jit.sot.psdb"

# Process-wide state.

STATE_SETTERS = framework._set_expected_place, type(framework.global_var).__setattr__
in_to_static_mode = paddle.base.dygraph.base.in_to_static_mode
in_profiler_mode = paddle.profiler.utils.in_profiler_mode
in_dynamic_or_pir_mode = framework.in_dynamic_or_pir_mode
BUILD_QUERIES = [
    function
    for name, function in vars(core).items()
    if name.startswith("is_compiled_with") or name == "get_all_custom_device_type"
]
PLAIN_PROPERTIES = {
    "random_seed": vars(paddle.pir.Program)["random_seed"].fget,
    "id": vars(core.BlockDesc)["id"].fget,
    "nranks": vars(core.ParallelStrategy)["nranks"].fget,
}
name_scope = framework.name_struct
generate_name = unique_name.generate
auto_cast = paddle.amp.amp_guard
amp_state = amp_global_state
broadcast_shape = core.broadcast_shape

# Tensors.

new_tensor = creation.tensor
copy_to = _TENSOR["_copy_to"]
set_item = _TENSOR["_setitem_dygraph"]
choose_cudnn = _TENSOR["_tensor_use_gpudnn"]
move = _TENSOR["_to"]
shared_gradient = _TENSOR["grad_"]
unset_fake_empty = _TENSOR["_unset_fake_empty"]

# Training.

STATE_CREATORS = paddle.optimizer.Optimizer._add_accumulator, LayerHelperBase.create_global_variable
SAVED_HOOK_SETTERS = core.eager.register_saved_tensors_hooks, core.eager.reset_saved_tensors_hooks
get_all_grads = core.eager.get_all_grads
get_grads_types = core.eager.get_grads_types
set_warmup = core._set_warmup
dygraph_guard_if_declarative = framework.dygraph_guard_if_declarative
lr_schedule_guard = framework.Program._lr_schedule_guard
apply_pylayer = vars(core.eager.PyLayer)["apply"]
recompute = fleet_recompute
prepare_for_backward = vars(core.EagerReducer)["prepare_for_backward"]  # Of `DataParallel`.
tracer_has_grad = vars(core.Tracer)["_has_grad"].fget

# Markers.

fp16_guard = paddle.static.amp.fp16_guard


def psdb_name(function: object) -> str | None:
    """The name of a function of Paddle's `psdb`, or None for any other object.

    These are known by name, as importing `paddle.jit.sot` would add 0.1 s to every program.
    """
    if type(function) is FunctionType and function.__globals__.get("__name__") == _PSDB:
        return function.__code__.co_qualname
    return None


# Polyfills.


def in_dynamic_or_pir_mode_polyfill() -> bool:
    return framework.in_dygraph_mode() or framework.global_var._use_pir_api_


def get_all_grads_polyfill(parameters: list[Any]) -> list[Any]:
    return [None if each.stop_gradient else each._grad_ivar() for each in parameters]


def get_grads_types_polyfill(parameters: list[Any]) -> list[Any]:
    """As in Paddle, a gradient that is sparse or float64 gets no entry."""
    types = []
    for grad in get_all_grads_polyfill(parameters):
        if grad is None:
            types.append(core.DataType.UNDEFINED)
        elif grad.is_dense() and grad.dtype in (paddle.float32, paddle.float16, paddle.bfloat16):
            types.append(grad.dtype)
    return types


_AMP: Any = sys.modules[amp_global_state.__module__]


class InertAutoCast(contextlib.ContextDecorator):
    """A stand-in for `auto_cast` on a CPU, where it changes Paddle's state but casts nothing.

    It is a class and not a generator, so that it can stay open across a graph break.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings  # What `amp_state()` gives inside.
        self.outer: list[object] = []

    def __enter__(self) -> None:
        self.outer.append(_AMP._g_amp_state_)
        _AMP._g_amp_state_ = self.settings
        amp_global_state().amp_dtype = self.settings["dtype"]
        if self.settings["enable"]:
            warnings.warn(
                "amp_guard can only be enabled on CUDAPlace, XPUPlace, and CustomPlace, "
                "current place is Place(cpu), so it makes no effect.",
                stacklevel=1,
            )

    def __exit__(self, *exception: object) -> None:
        _AMP._g_amp_state_ = self.outer.pop()
