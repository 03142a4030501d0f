"""Tells whether `saved_tensors_hooks` are in force, for which Paddle has no getter.

Such hooks must see just the tensors that eager saves, so no op that needs gradients is traced or
run in a graph then. Paddle has one pair for the whole process, in a C++ object that starts with the
pointer to the pack hook.
"""

from __future__ import annotations

import ctypes

from paddle.base import core, libpaddle

from sotjit.directives import graph_breaks
from sotjit.semantics.paddle import eager_modes
from sotjit.semantics.python.builtin_rules import always_breaks
from sotjit.semantics.tracer import Tracer

_INSTANCE = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"

try:
    _pack_hook = ctypes.c_void_p.in_dll(ctypes.CDLL(libpaddle.__file__), _INSTANCE)
except ValueError:  # This build does not show it, so hooks may be in force at any time.
    _pack_hook = ctypes.c_void_p(1)


def hooks_in_force() -> bool:
    return _pack_hook.value is not None


def require_no_hooks(t: Tracer) -> None:
    """For an op that may save tensors for its gradient, before it is run or recorded."""
    eager_modes.require_off(t, hooks_in_force, graph_breaks.SAVED_HOOKS)


always_breaks(
    graph_breaks.AUTOGRAD,
    core.eager.register_saved_tensors_hooks,
    core.eager.reset_saved_tensors_hooks,
)
