"""Joins a compiled result and its compiled backward pass to Paddle's autograd.

Paddle's `PyLayer` crashes on a second backward pass, so it cannot serve `retain_graph`. Instead,
three ordinary ops lay the edges, and hooks on the last swap in the real gradients:

    result <- unbind <- transpose <- multiplex of a tiny stand-in for each input

| Op | Why |
| --- | --- |
| `unbind` | It comes between the user's hooks and ours, and makes up a missing gradient. |
| `transpose` | It moves no axis, but gives the gradient a history exactly under `create_graph`. |
| `multiplex` | It takes any number of tensors, and `paddle.grad` prunes its edges. |
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from sotjit.host._signals import call_held
from sotjit.paddle_compat.autograd import grad_nodes
from sotjit.paddle_compat.autograd._deferred import Deferred
from sotjit.paddle_compat.versions import new_handle
from sotjit.paddle_compat.zero_copy import owner_of

Indices: TypeAlias = tuple[int, ...]  # Into the tensors of one call: inputs, outputs, residuals.

_NUMPY = {paddle.float32: "float32", paddle.float64: "float64"}
_COMPLEX = {paddle.complex64: "complex64", paddle.complex128: "complex128"}
_NUMPY |= _COMPLEX
_UNCHANGED = [None, None]  # Paddle never releases what a node's hook returns.
_FLAGS, _CHECKS = core.globals(), "FLAGS_check_nan_inf"
_in_flight = threading.local()
_freed: list[Any] = []
_register_hook = paddle.Tensor._register_grad_hook  # Before the tracer follows users' calls of it.


@functools.cache
def _tiny(dtype: Any, rank: int = 2) -> Any:
    if dtype not in _NUMPY:
        return _C_ops.cast(_tiny(paddle.float32, rank), dtype)
    return owner_of(np.zeros((1,) * rank, _NUMPY[dtype]))


@functools.cache
def _tiny_leaf(dtype: Any, rank: int) -> Any:
    leaf = _tiny(dtype, rank).detach()
    leaf.stop_gradient = False
    return leaf


def with_freed_history(data: Any) -> Any:
    """Return a tensor with this data and a freed history, so `backward` raises as in eager."""
    try:
        result = _freed.pop()
    except IndexError:  # One op makes many of them.
        leaf = owner_of(np.ones(64, "float32"))
        leaf.stop_gradient = False
        with paddle.enable_grad():
            result, *others = _C_ops.unbind(leaf, 0)
        core.eager.run_backward([result], [], False, None)
        _freed.extend(others)
    data._share_underline_tensor_to(result)
    return result


class Backward(NamedTuple):
    """A compiled backward pass. `function(seed, *tensors, *symbols)` returns the wanted gradients.

    `reads` has the indices of those tensors. Under `create_graph`, an upstream tensor has the
    history that it had in the forward pass, but its data only if it is among `Bridge.residuals`.
    """

    function: Callable[..., Sequence[Any]]
    reads: Sequence[int]
    # Its gradients' bridges keep the call's indices. It gets the keyword `inherited` for `attach`.
    inherits: bool = False


class Bridge(NamedTuple):
    """Describes one differentiable result to `attach`. Each number indexes a call's tensors."""

    result: int
    upstream: Sequence[int]  # What it has gradients for. Eager would reach the last one first.
    residuals: Collection[int]  # What a backward pass may read, or check the version of.
    # The backward pass for a part of `upstream`, with or without `create_graph`.
    backward: Callable[[Indices, bool], Backward]
    # The tensors that must be unchanged for these gradients, or eager raises.
    version_checked: Callable[[Indices], Collection[int]] = lambda wanted: ()
    copied: Collection[int] = ()  # Eager would save a copy of these if they are strided.


def select(backward: Backward, upstream: Sequence[int], wanted: Indices) -> Backward:
    """Wrap a backward pass for all of `upstream` so that it returns only the `wanted` gradients."""
    picks = [upstream.index(index) for index in wanted]

    def function(*args: Any, **keywords: SavedTensors) -> list[Any]:
        gradients = backward.function(*args, **keywords)
        return [gradients[k] for k in picks]

    return backward._replace(function=function)


class _Saved(NamedTuple):
    """A saved tensor. As in eager, it follows the tensor's memory and not its Python object."""

    data: Any
    version: int
    dtype: Any


SavedTensors: TypeAlias = Mapping[int, _Saved]


class _CallState(np.ndarray):
    """The state that one call leaves for its backward pass.

    It is an array, so that a tensor can own it.
    """

    bridge: Bridge
    symbols: Sequence[Any]
    saved: dict[int, _Saved]
    histories: dict[int, Any]  # A stand-in for each live tensor upstream, in the order of edges.
    result: Callable[[], Any]  # A weak reference, as the result owns this object.
    shape_of_result: Sequence[int]
    keeper: Any  # Of the result's `.grad`, if eager's op would save its result.
    fuse: Any  # An operand that Paddle has saved. Changing its version makes Paddle refuse.


def attach(
    bridges: Sequence[Bridge],
    tensors: list[Any] | MutableMapping[int, Any],
    symbols: Sequence[Any],
    inherited: SavedTensors | None = None,
) -> None:
    """Replace each bridge's result by a tensor whose gradient flows upstream.

    The `inherited` tensors, which an earlier pass saved, keep the versions that they had then.
    Saving them anew would hide a write that came between the two passes.
    """
    known = inherited or {}
    for bridge in bridges:
        if live := [k for k in bridge.upstream if not tensors[k].stop_gradient]:
            call = _CallState((1, 1), "int32")
            call.fill(0)
            call.bridge, call.symbols = bridge, symbols
            call.saved = {
                k: known.get(k) or _save(tensors[k], k in bridge.copied) for k in bridge.residuals
            }
            tensors[bridge.result] = _join(call, tensors, _in_order(live, tensors))


def _in_order(upstream: Sequence[int], tensors: Sequence[Any] | Mapping[int, Any]) -> list[int]:
    """Order the edges so that Paddle reaches the upstream tensors as it would in eager.

    It visits a node's leaf inputs from the last one, and its other inputs from the first.
    """
    inner = [k for k in reversed(upstream) if not tensors[k].is_leaf]
    return [*inner, *(k for k in upstream if k not in inner)] if inner else [*upstream]


def _save(tensor: Any, copies: bool) -> _Saved:
    data = tensor.detach()
    if copies and not data.is_contiguous():
        data = _C_ops.assign(data)
    return _Saved(data, data._inplace_version(), data.dtype)


def with_data(history: Any, data: Any) -> Any:
    """Return a tensor with the autograd node of `history` and the memory of `data`."""
    alias = new_handle(history)
    data._share_underline_tensor_to(alias)
    return alias


def _join(
    call: _CallState, tensors: Sequence[Any] | Mapping[int, Any], upstream: Sequence[int]
) -> Any:
    """Return the call's result with an autograd node that has an edge to each upstream tensor."""
    data = tensors[call.bridge.result]
    tiny = _tiny(data.dtype)
    stand_ins = {k: with_data(tensors[k], _tiny(tensors[k].dtype)) for k in upstream}
    converted = {k: with_data(x, tiny) for k, x in stand_ins.items() if x.dtype != data.dtype}
    # An in-place op would give a stand-in the tensor's new history, which may lead back here.
    # The gradient of `assign` would crash if the tensor is among a pass's `no_grad_vars`.
    inner = {k: _C_ops.add_n([x]) for k, x in stand_ins.items() if not x.is_leaf}
    call.histories, call.fuse = stand_ins | inner, _C_ops.assign(tiny)
    # Paddle holds the index, and with it the call, as long as it would hold saved tensors.
    references = sys.getrefcount(call)
    joined = _C_ops.multiplex([*(stand_ins | converted).values(), call.fuse], owner_of(call))
    for k in converted:  # Paddle casts a leaf's gradient to the dtype that its latest op saw.
        _C_ops.assign(stand_ins[k])
    paddle_owns_it = (
        sys.getrefcount(call) > references
    )  # Unless the user's hooks pack saved tensors.
    owner = weakref.ref(call) if paddle_owns_it else lambda: call
    # Paddle frees its nodes by recursion, and a hook just before the nodes upstream of it.
    _register_hook(joined, functools.partial(call_held, _receive, owner, Deferred(inner)))
    grad_nodes.add_post_hook(joined, _HAND_OVER)
    _tiny(data.dtype, data.ndim + 1)._share_underline_tensor_to(joined)
    (result,) = _C_ops.unbind(_C_ops.transpose(joined, [*range(data.ndim + 1)]), 0)
    if call.bridge.result in call.saved and data.dtype not in _COMPLEX:
        # After `retain_grads`, Paddle ignores what hooks return unless an op saves the tensor.
        # A label is saved with no edge to its node, so this makes no cycle.
        call.keeper = _C_ops.bce_loss(_tiny_leaf(data.dtype, data.ndim), result)
    data._share_underline_tensor_to(result)
    call.result, call.shape_of_result = weakref.ref(result), data.shape
    return result


class _GradSwitch(np.ndarray):
    """An array that turns grad mode back on when it is freed.

    `multiplex` refuses `create_graph` unless grad mode is off, and no hook runs after its node. So
    the node gets this array as its gradient, and frees it when it ends.
    """

    # No Python runs, so no signal handler can stop it.
    __del__ = staticmethod(functools.partial(core._set_has_grad, True))


def _receive(owner: Callable[[], _CallState | None], _: object, seed: Any) -> Any:
    """The hook before the `multiplex` node: set the seed aside for `_hand_over`, and pass a dummy.

    If a needed tensor was overwritten, it makes Paddle raise its own error.
    """
    call = owner()
    assert call is not None  # Paddle runs no node whose saved tensors it has freed.
    if overwritten := _overwritten(call):
        _reset_version(call.fuse)  # This pass may not need what an earlier one was refused.
        wanted = grad_nodes.wanted(sys._getframe(1), call.histories)
        if wanted and not overwritten.isdisjoint(call.bridge.version_checked(wanted)):
            call.fuse._bump_inplace_version()
            return _tiny(seed.dtype).detach()
    _in_flight.backward = call, seed, overwritten, core._has_grad()
    if seed.is_leaf:
        return _tiny(seed.dtype).detach()
    switch = _GradSwitch((1, 1), _NUMPY[seed.dtype])
    switch.fill(0)
    core._set_has_grad(False)
    return owner_of(switch)


def _reset_version(tensor: Any) -> None:
    """Set a tensor's in-place version to 0.

    Paddle can do that only for a gradient, so the tensor is made the gradient of a temporary.
    """
    owner = _C_ops.assign(tensor)
    owner.stop_gradient = False
    owner._copy_gradient_from(tensor)
    owner._reset_grad_inplace_version(True)


def _overwritten(call: _CallState) -> set[int]:
    return {
        index
        for index, (data, version, dtype) in call.saved.items()
        if data._inplace_version() != version or data.dtype != dtype
    }


def _hand_over(outgoing: Any, _: Any) -> list[None]:
    """The hook after the `multiplex` node: run the backward pass, and fill in its gradients."""
    call, seed, overwritten, grad_enabled = vars(_in_flight).pop("backward")
    try:
        # Paddle leaves a tensor undefined where it wants no gradient.
        slots = {k: x for k, x in zip(call.histories, outgoing[0]) if _is_defined(x)}
        wanted = tuple(sorted(slots))
        if overwritten and not overwritten.isdisjoint(call.bridge.version_checked(wanted)):
            raise RuntimeError("a tensor that a gradient needs was changed by an inplace operation")
        for index, gradient in zip(wanted, _gradients(call, seed, wanted) if wanted else ()):
            is_complex = call.histories[index].dtype in _COMPLEX
            _fill(slots[index], _as_complex(gradient) if is_complex else gradient)
    except BaseException:
        core._set_has_grad(grad_enabled)  # Paddle turns it off for this hook, and would leave it.
        raise
    return _UNCHANGED


# Paddle would make an `OSError` of a `KeyboardInterrupt` in a hook, so signals wait.
_HAND_OVER = functools.partial(call_held, _hand_over)


def _as_complex(pairs: Any) -> Any:
    """View a compiled gradient, which is pairs of floats, as complex."""
    with paddle.enable_grad():
        return _C_ops.as_complex(pairs)


def _is_defined(tensor: Any) -> bool:
    return tensor is not None and tensor._is_dense_tensor_hold_allocation()


def _gradients(call: _CallState, seed: Any, wanted: Indices) -> Sequence[Any]:
    function, reads, inherits = call.bridge.backward(wanted, not seed.is_leaf)
    if inherits:
        function = functools.partial(function, inherited=call.saved)
    if _FLAGS[_CHECKS]:
        function = functools.partial(_checked, function)
    if seed.is_leaf:
        return function(_shaped(seed, call), *[call.saved[k].data for k in reads], *call.symbols)
    # As in eager, it makes no difference that a leaf has been frozen since the forward pass.
    frozen = [x for x in call.histories.values() if x.stop_gradient]
    try:
        for leaf in frozen:
            leaf.stop_gradient = False
        tensors = [_with_history(call, k) for k in reads]
        with paddle.enable_grad():
            return function(_shaped(seed, call), *tensors, *call.symbols)
    finally:
        for leaf in frozen:
            leaf.stop_gradient = True


def _shaped(seed: Any, call: _CallState) -> Any:
    """Reshape the gradient that reaches the bridge to the shape of the call's result.

    The backward op of `unbind` adds a leading axis, and gives a single 0 for a missing gradient.
    """
    if seed.shape[1:] != call.shape_of_result:
        seed = _C_ops.expand(seed, [1, *call.shape_of_result])
    return _C_ops.reshape(seed, call.shape_of_result)


def _with_history(call: _CallState, index: int) -> Any:
    history, saved = call.histories.get(index), call.saved.get(index)
    if index == call.bridge.result and (result := call.result()) is not None:
        history = None if result.is_leaf else result
    if saved is None:
        return _tiny(paddle.float32).detach() if history is None else history
    return saved.data if history is None else with_data(history, saved.data)


def _checked(function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
    """Run a compiled backward pass under `FLAGS_check_nan_inf`, checking only its results.

    The flag is off meanwhile, or Paddle would also check buffers that are still uninitialised.
    """
    _FLAGS[_CHECKS] = False
    try:
        gradients = function(*arguments)
    finally:
        _FLAGS[_CHECKS] = True
    return [gradient * 1 for gradient in gradients]


def _fill(slot: Any, gradient: Any) -> None:
    """Give `slot`, a gradient that Paddle is about to send upstream, this data and history."""
    if gradient.stop_gradient:
        slot.get_tensor()._share_data_with(gradient.get_tensor())
        return
    zeros = paddle.zeros_like(gradient)
    slot.get_tensor()._share_data_with(zeros.get_tensor())
    slot.stop_gradient = True
    with paddle.enable_grad():
        slot.add_(gradient)
