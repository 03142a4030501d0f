"""The entry points of Paddle's autograd engine, and whether `saved_tensors_hooks` are in force."""

from __future__ import annotations

import ctypes
import gc
import sys

import numpy as np
import paddle
from paddle.base import core, libpaddle

from sotjit.host import system

run_backward = core.eager.run_backward  # Behind `Tensor.backward`.
run_partial_grad = core.eager.run_partial_grad  # Behind `paddle.grad`.

# Paddle has one pair of hooks for the process, in a C++ object that starts with the pack hook.
_SAVED_HOOKS = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"


def _find_pack_hook(library: ctypes.CDLL) -> ctypes.c_void_p:
    if sys.platform == "win32":  # A DLL exports no such variable.
        return _locate_pack_hook(*system.static_variables(library))
    return ctypes.c_void_p.in_dll(library, _SAVED_HOOKS)


def _locate_pack_hook(start: int, size: int) -> ctypes.c_void_p:
    """Find the two `shared_ptr`s among a library's variables, by setting and clearing the hooks."""
    context = paddle.autograd.saved_tensors_hooks
    if not size or any(isinstance(x, context) for x in gc.get_referrers(context)):
        raise ValueError("the program's own hooks may be in force, and could not be restored")
    words = np.ctypeslib.as_array((ctypes.c_uint64 * (size // 8)).from_address(start))
    with paddle.enable_grad(), context(lambda x: x, lambda x: x):
        were_set = np.flatnonzero(words)
    cleared = were_set[words[were_set] == 0].tolist()
    (first,) = (k for k in cleared if k - 1 not in cleared and {*range(k, k + 4)} <= {*cleared})
    return ctypes.c_void_p.from_address(start + 8 * first)


try:
    _pack_hook = _find_pack_hook(ctypes.CDLL(libpaddle.__file__))
except ValueError:  # This build does not show it, so hooks may be in force at any time.
    _pack_hook = ctypes.c_void_p(1)


def has_saved_tensors_hooks() -> bool:
    return _pack_hook.value is not None
