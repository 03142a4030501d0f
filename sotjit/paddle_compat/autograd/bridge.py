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
from sotjit.paddle_compat.versions import twin_of
from sotjit.paddle_compat.zero_copy import owner_of

Places: TypeAlias = tuple[int, ...]  # Positions among the tensors of one call.

_NUMPY = {paddle.float32: "float32", paddle.float64: "float64"}
_UNCHANGED = [None, None]  # Paddle never releases what a node's hook returns.
_FLAGS, _CHECKS = core.globals(), "FLAGS_check_nan_inf"
_in_flight = threading.local()
_spent: list[Any] = []
_register_hook = paddle.Tensor._register_grad_hook  # Before the tracer follows users' calls of it.


@functools.cache
def _tiny(dtype: Any, rank: int = 2) -> Any:
    return owner_of(np.zeros((1,) * rank, _NUMPY[dtype]))


@functools.cache
def _tiny_leaf(dtype: Any, rank: int) -> Any:
    leaf = _tiny(dtype, rank).detach()
    leaf.stop_gradient = False
    return leaf


def as_spent(data: Any) -> Any:
    """Like a result whose history a backward pass has used up."""
    try:
        result = _spent.pop()
    except IndexError:  # One op makes many of them.
        leaf = owner_of(np.ones(64, "float32"))
        leaf.stop_gradient = False
        with paddle.enable_grad():
            result, *others = _C_ops.unbind(leaf, 0)
        core.eager.run_backward([result], [], False, None)
        _spent.extend(others)
    data._share_underline_tensor_to(result)
    return result


class Backward(NamedTuple):
    """`function` takes the result's gradient, the tensors at `reads`, and the symbols.

    It gives the wanted gradients. Under `create_graph`, the tensors upstream have the history that
    they had in the forward pass, and those that are not held have nothing else.
    """

    function: Callable[..., Sequence[Any]]
    reads: Sequence[int]


class Bridge(NamedTuple):
    """One differentiable result. The numbers are places among the tensors of a call."""

    result: int
    upstream: Sequence[int]  # What it has gradients for. Eager would reach the last one first.
    held: Collection[int]  # What a backward pass may read, and what is `watched`.
    # The pass for the wanted part of `upstream`, with or without `create_graph`.
    backward: Callable[[Places, bool], Backward]
    # What eager would refuse to see overwritten, if it were asked for these gradients.
    watched: Callable[[Places], Collection[int]] = lambda wanted: ()
    copied: Collection[int] = ()  # Eager would hold a copy of these if they are strided.


def select(backward: Backward, upstream: Sequence[int], wanted: Places) -> Backward:
    """Makes a pass that gives all gradients give the wanted ones."""
    picks = [upstream.index(place) for place in wanted]

    def function(*args: Any) -> list[Any]:
        gradients = backward.function(*args)
        return [gradients[k] for k in picks]

    return Backward(function, backward.reads)


class _Saved(NamedTuple):
    """Like what an op saves, it follows a tensor's memory but not the Python object."""

    data: Any
    version: int
    dtype: Any


class _Tape(np.ndarray):
    """What one call leaves for its backward pass. It is an array so that a tensor can own it."""

    bridge: Bridge
    symbols: Sequence[Any]
    saved: dict[int, _Saved]
    histories: dict[int, Any]  # A stand-in for each live tensor upstream, in the order of edges.
    result: Callable[[], Any]  # A weak reference, as the result owns the tape.
    shape_of_result: Sequence[int]
    keeper: Any  # Of the result's `.grad`, if eager's op would keep its result.
    fuse: Any  # An operand that Paddle has saved. Changing its version makes Paddle refuse.


def attach(
    bridges: Sequence[Bridge], tensors: list[Any] | MutableMapping[int, Any], symbols: Sequence[Any]
) -> None:
    """Replace each bridge's result by a tensor whose gradient flows upstream."""
    for bridge in bridges:
        if live := [k for k in bridge.upstream if not tensors[k].stop_gradient]:
            tape = _Tape((1, 1), "int32")
            tape.fill(0)
            tape.bridge, tape.symbols = bridge, symbols
            tape.saved = {k: _save(tensors[k], k in bridge.copied) for k in bridge.held}
            tensors[bridge.result] = _join(tape, tensors, _in_order(live, tensors))


def _in_order(upstream: Sequence[int], tensors: Sequence[Any] | Mapping[int, Any]) -> list[int]:
    """Of a node's inputs, Paddle goes to the leaves from the last, and to others from the first."""
    inner = [k for k in reversed(upstream) if not tensors[k].is_leaf]
    return [*inner, *(k for k in upstream if k not in inner)] if inner else [*upstream]


def _save(tensor: Any, copies: bool) -> _Saved:
    data = tensor.detach()
    if copies and not data.is_contiguous():
        data = _C_ops.assign(data)
    return _Saved(data, data._inplace_version(), data.dtype)


def with_data(history: Any, data: Any) -> Any:
    """A tensor with one's place in the autograd graph and the other's memory."""
    alias = twin_of(history)
    data._share_underline_tensor_to(alias)
    return alias


def _join(tape: _Tape, tensors: Sequence[Any] | Mapping[int, Any], upstream: Sequence[int]) -> Any:
    data = tensors[tape.bridge.result]
    tiny = _tiny(data.dtype)
    stand_ins = {k: with_data(tensors[k], tiny) for k in upstream}
    # An in-place op would give a stand-in the tensor's new history, which may lead back here.
    inner = {k: _C_ops.assign(x) for k, x in stand_ins.items() if not x.is_leaf}
    tape.histories, tape.fuse = stand_ins | inner, _C_ops.assign(tiny)
    # Paddle holds the index, and with it the tape, as long as it would hold saved tensors.
    references = sys.getrefcount(tape)
    joined = _C_ops.multiplex([*stand_ins.values(), tape.fuse], owner_of(tape))
    is_held = sys.getrefcount(tape) > references  # Unless the user's hooks pack saved tensors.
    owner = weakref.ref(tape) if is_held else lambda: tape
    # Paddle frees its nodes by recursion, and a hook just before the nodes upstream of it.
    _register_hook(joined, functools.partial(call_held, _receive, owner, Deferred(inner)))
    grad_nodes.add_post_hook(joined, _HAND_OVER)
    _tiny(data.dtype, data.ndim + 1)._share_underline_tensor_to(joined)
    (result,) = _C_ops.unbind(_C_ops.transpose(joined, [*range(data.ndim + 1)]), 0)
    if tape.bridge.result in tape.saved:
        # After `retain_grads`, Paddle ignores what hooks return unless something keeps the tensor.
        # A label is kept with no edge to its node, so this makes no cycle.
        tape.keeper = _C_ops.bce_loss(_tiny_leaf(data.dtype, data.ndim), result)
    data._share_underline_tensor_to(result)
    tape.result, tape.shape_of_result = weakref.ref(result), data.shape
    return result


class _GradSwitch(np.ndarray):
    """`multiplex` refuses `create_graph` unless gradients are off, and no hook follows its last.

    So the gradient that it is given turns them on again, when the node ends and frees it.
    """

    # No Python runs, so no signal handler can stop it.
    __del__ = staticmethod(functools.partial(core._set_has_grad, True))


def _receive(owner: Callable[[], _Tape | None], _: object, seed: Any) -> Any:
    """This runs just before `_hand_over`. Where eager refuses, Paddle raises its own error."""
    tape = owner()
    assert tape is not None  # Paddle runs no node whose saved tensors it has freed.
    if overwritten := _overwritten(tape):
        _reset_version(tape.fuse)  # This pass may not need what an earlier one was refused.
        wanted = grad_nodes.wanted(sys._getframe(1), tape.histories)
        if wanted and not overwritten.isdisjoint(tape.bridge.watched(wanted)):
            tape.fuse._bump_inplace_version()
            return _tiny(seed.dtype).detach()
    _in_flight.call = tape, seed, overwritten, core._has_grad()
    if seed.is_leaf:
        return _tiny(seed.dtype).detach()
    switch = _GradSwitch((1, 1), _NUMPY[seed.dtype])
    switch.fill(0)
    core._set_has_grad(False)
    return owner_of(switch)


def _reset_version(tensor: Any) -> None:
    """Paddle does that only for a gradient."""
    owner = _C_ops.assign(tensor)
    owner.stop_gradient = False
    owner._copy_gradient_from(tensor)
    owner._reset_grad_inplace_version(True)


def _overwritten(tape: _Tape) -> set[int]:
    return {
        place
        for place, (data, version, dtype) in tape.saved.items()
        if data._inplace_version() != version or data.dtype != dtype
    }


def _hand_over(outgoing: Any, _: Any) -> list[None]:
    """A hook cannot return a list of gradients, so this one fills the op's own."""
    tape, seed, overwritten, grad_enabled = vars(_in_flight).pop("call")
    try:
        # Paddle leaves a tensor undefined where it wants no gradient.
        slots = {k: x for k, x in zip(tape.histories, outgoing[0]) if _is_defined(x)}
        wanted = tuple(sorted(slots))
        if overwritten and not overwritten.isdisjoint(tape.bridge.watched(wanted)):
            raise RuntimeError("a tensor that a gradient needs was changed by an inplace operation")
        for place, gradient in zip(wanted, _gradients(tape, seed, wanted) if wanted else ()):
            _fill(slots[place], gradient)
    except BaseException:
        core._set_has_grad(grad_enabled)  # Paddle turns it off for this hook, and would leave it.
        raise
    return _UNCHANGED


# Paddle would make an `OSError` of a `KeyboardInterrupt` in a hook, so signals wait.
_HAND_OVER = functools.partial(call_held, _hand_over)


def _is_defined(tensor: Any) -> bool:
    return tensor is not None and tensor._is_dense_tensor_hold_allocation()


def _gradients(tape: _Tape, seed: Any, wanted: Places) -> Sequence[Any]:
    function, reads = tape.bridge.backward(wanted, not seed.is_leaf)
    if _FLAGS[_CHECKS]:
        function = functools.partial(_checked, function)
    if seed.is_leaf:
        return function(_shaped(seed, tape), *[tape.saved[k].data for k in reads], *tape.symbols)
    # As in eager, it makes no difference that a leaf has been frozen since the forward pass.
    frozen = [x for x in tape.histories.values() if x.stop_gradient]
    try:
        for leaf in frozen:
            leaf.stop_gradient = False
        tensors = [_with_history(tape, k) for k in reads]
        with paddle.enable_grad():
            return function(_shaped(seed, tape), *tensors, *tape.symbols)
    finally:
        for leaf in frozen:
            leaf.stop_gradient = True


def _shaped(seed: Any, tape: _Tape) -> Any:
    """`unbind` has added an axis, or made one zero of a missing gradient."""
    if seed.shape[1:] != tape.shape_of_result:
        seed = _C_ops.expand(seed, [1, *tape.shape_of_result])
    return _C_ops.reshape(seed, tape.shape_of_result)


def _with_history(tape: _Tape, place: int) -> Any:
    history, saved = tape.histories.get(place), tape.saved.get(place)
    if place == tape.bridge.result and (result := tape.result()) is not None:
        history = None if result.is_leaf else result
    if saved is None:
        return _tiny(paddle.float32).detach() if history is None else history
    return saved.data if history is None else with_data(history, saved.data)


def _checked(function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
    """Paddle looks for NaN in the gradients, and not in their memory while it is uninitialised."""
    _FLAGS[_CHECKS] = False
    try:
        gradients = function(*arguments)
    finally:
        _FLAGS[_CHECKS] = True
    return [gradient * 1 for gradient in gradients]


def _fill(slot: Any, gradient: Any) -> None:
    """Makes a tensor that is on its way upstream equal to the gradient, history and all."""
    if gradient.stop_gradient:
        slot.get_tensor()._share_data_with(gradient.get_tensor())
        return
    zeros = paddle.zeros_like(gradient)
    slot.get_tensor()._share_data_with(zeros.get_tensor())
    slot.stop_gradient = True
    with paddle.enable_grad():
        slot.add_(gradient)
