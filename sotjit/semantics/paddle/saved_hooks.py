"""Follows whether `saved_tensors_hooks` are in force, which Paddle does not say.

Such hooks must see just the tensors that eager saves, so no op that needs gradients is traced or
run in a graph then. Paddle has one pair for the whole process, which two functions set and clear.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import MethodType

from paddle.autograd import saved_tensors_hooks
from paddle.base import core

from sotjit.semantics.paddle import eager_modes
from sotjit.semantics.python.builtin_rules import always_breaks
from sotjit.semantics.tracer import Tracer
from sotjit.steering import breaks

_register, _reset = core.eager.register_saved_tensors_hooks, core.eager.reset_saved_tensors_hooks
# This module may be imported inside a `with` statement, which holds the bound `__exit__`.
_in_force = MethodType in map(type, gc.get_referrers(saved_tensors_hooks.__exit__))


def hooks_in_force() -> bool:
    return _in_force


def require_no_hooks(t: Tracer) -> None:
    """For an op that may save tensors for its gradient, before it is run or recorded."""
    eager_modes.require_off(t, hooks_in_force, breaks.SAVED_HOOKS)


def register_saved_tensors_hooks(
    pack: Callable[..., object], unpack: Callable[..., object]
) -> None:
    global _in_force
    _register(pack, unpack)
    _in_force = _in_force or core._has_grad()  # Paddle ignores the call under `no_grad`.


def reset_saved_tensors_hooks() -> None:
    global _in_force
    _reset()
    _in_force = False


core.eager.register_saved_tensors_hooks = register_saved_tensors_hooks
core.eager.reset_saved_tensors_hooks = reset_saved_tensors_hooks
always_breaks(breaks.AUTOGRAD, register_saved_tensors_hooks, reset_saved_tensors_hooks)
