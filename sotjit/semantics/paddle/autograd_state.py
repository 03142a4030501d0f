"""Reads the parts of autograd's state for which Paddle has no getter.

A leaf's accumulation node has its hooks, and the *fake-empty* mark that `clear_gradient` sets: the
next backward pass then replaces the gradient instead of adding to it. Reference counts tell whether
anything else holds a gradient. All of these are read from the memory of Paddle's C++ objects, so
nothing is patched, and what happened before sotjit was imported counts too.

Each field is located once, by switching it on and off through Paddle's own methods on a scratch
tensor. If one is not found, `is_readable()` is False, and backward passes are left to Paddle.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

FAKE_EMPTY, HOOKED = 1, 2

_BYTES = memoryview((ctypes.c_char * 2**62).from_address(0)).cast("B")  # The address space.
_INTS, _WORDS = _BYTES.cast("i"), _BYTES.cast("Q")
# A Tensor starts with two `shared_ptr`s: to its DenseTensor, and to its AutogradMeta.
_IMPL = object.__basicsize__ // 8
_META = _IMPL + 2
_USE_COUNT = 2  # In a `shared_ptr`'s control block, after the pointer to its virtual table.
_LARGEST_OBJECT = 2048  # Bytes.

# It puts a tensor into several states. In each, it gives an object's address, and whether the
# wanted field of that object must then be other than zero.
_Experiment = Callable[[Any], Iterator[tuple[int, bool]]]

# The offsets. That of the mark is in bytes, and the others are in words.
_mark = _grad_hooks = _reduce_hooks = _holder = _node = 0


@functools.cache
def is_readable() -> bool:
    """Call this before any other function here."""
    global _mark, _grad_hooks, _reduce_hooks, _holder, _node
    try:
        _mark = _locate(_BYTES, _toggle_mark)
        _grad_hooks = _locate(_WORDS, _toggle_grad_hook)
        _reduce_hooks = _locate(_WORDS, _add_reduce_hook)
        _holder = _locate(_WORDS, _release_memory)
        _node = _locate(_WORDS, _make_node)
    except (LookupError, AttributeError):
        return False
    tensor = _scratch()
    meta = _WORDS[(id(tensor) >> 3) + _META]
    holds = (lambda x: None), paddle.Tensor.detach, lambda x: x[:1]
    found = [is_shared(tensor.grad) for _held in (hold(tensor.grad) for hold in holds)]
    is_node = _WORDS[(meta >> 3) + _node] == tensor.grad_fn.node_ptr()
    return is_node and found == [False, True, True]


def node_flags(leaf: Any) -> int:
    """`FAKE_EMPTY` and `HOOKED`, as they hold of its accumulation node."""
    meta = _WORDS[(id(leaf) >> 3) + _META]
    if not (node := meta and _WORDS[(meta >> 3) + _node]):
        return 0
    at = node >> 3
    hooked = HOOKED if _WORDS[at + _grad_hooks] or _WORDS[at + _reduce_hooks] else 0
    return hooked + FAKE_EMPTY if _BYTES[node + _mark] else hooked


def set_fake_empty(leaf: Any, marked: bool) -> None:
    """Paddle sets the mark only while it zeroes the gradient."""
    meta = _WORDS[(id(leaf) >> 3) + _META]
    if (node := meta and _WORDS[(meta >> 3) + _node]) and leaf.is_leaf:
        _BYTES[node + _mark] = marked


def is_shared(gradient: Any) -> bool:
    """Whether a tensor other than this result of `.grad` is on the dense gradient's memory."""
    impl = (id(gradient) >> 3) + _IMPL
    if _INTS[(_WORDS[impl + 1] >> 2) + _USE_COUNT] > 2:  # The leaf has the other reference.
        return True
    holder = _WORDS[(_WORDS[impl] >> 3) + _holder + 1]
    return not holder or _INTS[(holder >> 2) + _USE_COUNT] > 1


def _locate(memory: memoryview, experiment: _Experiment) -> int:
    """The first offset that behaves so. Nothing beyond it is read."""
    size = memory.itemsize
    for offset in range(_LARGEST_OBJECT // size):
        states = experiment(_scratch())
        if all(bool(memory[address // size + offset]) == is_set for address, is_set in states):
            return offset
    raise LookupError(experiment.__name__)


def _scratch() -> Any:
    tensor, gradient = (
        paddle._C_ops.full([2], 1.0, paddle.float32, paddle.CPUPlace()) for _ in range(2)
    )
    tensor.stop_gradient, tensor.grad_ = False, gradient
    return tensor


def _toggle_mark(leaf: Any) -> Iterator[tuple[int, bool]]:
    yield leaf.grad_fn.node_ptr(), False
    leaf.clear_gradient()
    yield leaf.grad_fn.node_ptr(), True
    leaf._unset_fake_empty()
    yield leaf.grad_fn.node_ptr(), False


def _toggle_grad_hook(leaf: Any) -> Iterator[tuple[int, bool]]:
    yield leaf.grad_fn.node_ptr(), False
    number = leaf._register_grad_hook(id)
    yield leaf.grad_fn.node_ptr(), True
    leaf._remove_grad_hook(number)
    yield leaf.grad_fn.node_ptr(), False


def _add_reduce_hook(leaf: Any) -> Iterator[tuple[int, bool]]:
    yield leaf.grad_fn.node_ptr(), False
    leaf._register_backward_hook(object)
    yield leaf.grad_fn.node_ptr(), True


def _release_memory(tensor: Any) -> Iterator[tuple[int, bool]]:
    alias = tensor.detach()
    impl, control = (_WORDS[(id(tensor) >> 3) + _IMPL + k] for k in range(2))
    if impl != _WORDS[(id(alias) >> 3) + _IMPL] or not 0 < impl - control <= 64:
        raise LookupError("a tensor does not start with a pointer from `make_shared`")
    yield impl, True
    tensor.grad_ = alias
    tensor.clear_gradient(False)
    yield impl, False


def _make_node(tensor: Any) -> Iterator[tuple[int, bool]]:
    at = (id(tensor) >> 3) + _META
    before = _WORDS[at]
    tensor.detach_()
    if (meta := _WORDS[at]) == before:
        raise LookupError("a tensor's second pointer is not that to its AutogradMeta")
    yield meta, False
    tensor.stop_gradient = False
    yield meta, True
