"""Stops tracing while `saved_tensors_hooks` are in force.

Such hooks must see just the tensors that eager saves, so no op that needs gradients is traced or
run in a graph then.
"""

from __future__ import annotations

from sotjit.directives import graph_breaks
from sotjit.paddle_compat import traced
from sotjit.paddle_compat.autograd.engine import has_saved_tensors_hooks
from sotjit.semantics.paddle import eager_modes
from sotjit.semantics.python.builtin_rules import always_breaks
from sotjit.semantics.tracer import Tracer


def require_no_hooks(t: Tracer) -> None:
    """Break if `saved_tensors_hooks` are in force. Call this before an op that may save tensors."""
    eager_modes.require_off(t, has_saved_tensors_hooks, graph_breaks.SAVED_HOOKS)


always_breaks(graph_breaks.AUTOGRAD, *traced.SAVED_HOOK_SETTERS)
