"""Reads the nodes of Paddle's autograd graph, and puts hooks on them."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.paddle_compat.zero_copy import owner_of

_acquire, _release = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    for name in ("Py_IncRef", "Py_DecRef")
)


@functools.cache
def _grad_fn_leaks() -> bool:
    """Whether reading `grad_fn` leaks a reference, which would keep the autograd graph alive."""
    tensor = owner_of(np.ones(1, "float32"))
    tensor.stop_gradient = False
    result = _C_ops.sin(tensor)
    node = result.grad_fn
    before = sys.getrefcount(node)
    return result.grad_fn is node and sys.getrefcount(node) > before


def _grad_fn(tensor: Any) -> Any:
    node = tensor.grad_fn
    if _grad_fn_leaks():
        _release(node)
    return node


def add_post_hook(tensor: Any, hook: Callable[..., Any]) -> None:
    """Run `hook` after the tensor's autograd node.

    Paddle may release the hook without the GIL, so it is never freed, and must hold no state.
    """
    _acquire(hook)
    _grad_fn(tensor)._register_post_hook(hook)


def wanted(caller: FrameType, upstream: Mapping[int, Any]) -> tuple[int, ...]:
    """Return the keys of the `upstream` tensors that the running backward pass will reach.

    `caller` is the frame that started it, and the result is empty if that frame is not recognised.
    Paddle itself tells only after a node has run, when an error would arrive as `OSError`.
    """
    names = caller.f_code.co_names
    if "run_backward" in names:
        return tuple(sorted(upstream))
    if "run_partial_grad" not in names:
        return ()
    targets, blocked = (
        {_node(x).node_ptr() for x in caller.f_locals.get(name) or () if _is_tracked(x)}
        for name in ("inputs", "no_grad_vars")
    )
    tracked = {k: _node(x) for k, x in upstream.items() if _is_tracked(x)}
    reached = {k: node for k, node in tracked.items() if node.node_ptr() not in blocked}
    return tuple(sorted(k for k, node in reached.items() if targets & _behind(node)))


def _is_tracked(tensor: Any) -> bool:
    return not tensor.stop_gradient


def _node(tensor: Any) -> Any:
    """Return a tensor's autograd node. A leaf's is found only through an op that uses the leaf."""
    with paddle.enable_grad():
        return _grad_fn(_C_ops.assign(tensor)).next_functions[0]


def _behind(start: Any) -> set[int]:
    stack, seen = [start], set()
    while stack:
        if (node := stack.pop()) is not None and node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            stack += node.next_functions
    return seen
