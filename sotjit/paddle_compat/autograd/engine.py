"""The entry points of Paddle's autograd engine, and whether `saved_tensors_hooks` are in force."""

from __future__ import annotations

import ctypes

from paddle.base import core, libpaddle

run_backward = core.eager.run_backward  # Behind `Tensor.backward`.
run_partial_grad = core.eager.run_partial_grad  # Behind `paddle.grad`.

# Paddle has one pair of hooks for the process, in a C++ object that starts with the pack hook.
_SAVED_HOOKS = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"

try:
    _pack_hook = ctypes.c_void_p.in_dll(ctypes.CDLL(libpaddle.__file__), _SAVED_HOOKS)
except ValueError:  # This build does not show it, so hooks may be in force at any time.
    _pack_hook = ctypes.c_void_p(1)


def has_saved_tensors_hooks() -> bool:
    return _pack_hook.value is not None
