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
import struct
from collections.abc import Iterator
from typing import Any

import paddle

from sotjit.paddle_compat import fields
from sotjit.paddle_compat._fields import gather
from sotjit.paddle_compat.fields import IMPL, META, WORD, locate, number, path

FAKE_EMPTY, HOOKED = 1, 2

# The mark, and a word for each of the two lists of hooks, which is 0 while that list is empty.
_UNMARKED, MARKED = (struct.pack("=?QQ", mark, 0, 0) for mark in (False, True))
_UNHOOKED = {_UNMARKED: 0, MARKED: FAKE_EMPTY}
# A gradient's DenseTensor belongs to the leaf and to the result of `.grad`, and its memory to it.
_UNSHARED = struct.pack("=ii", 2, 1)

# Paths for `gather`. `dense_fields` has a dense tensor's use counts, shape, strides and dtype.
node_fields = dense_fields = _node_address = _use_counts = b""
_mark = 0  # Its offset in the node.


@functools.cache
def is_readable() -> bool:
    """Locate the fields, and return whether all were found. Call this before anything else here."""
    global node_fields, dense_fields, _node_address, _use_counts, _mark
    try:
        holder = fields.holder_offset()
        node = locate(_make_node, WORD, META)
        _node_address, tensor = path(WORD, META, node), fields.scratch()
        if number(tensor, _node_address) != tensor.grad_fn.node_ptr():
            return False
        _mark = locate(_toggle_mark, 1, META, node)
        hooks = [locate(each, WORD, META, node) for each in (_toggle_hook, _add_reduce_hook)]
    except (LookupError, AttributeError):
        return False
    node_fields = path(1, META, node, _mark)
    node_fields += b"".join(path(WORD, META, node, offset) for offset in hooks)
    _use_counts = fields.use_counts()
    dense_fields = _use_counts + path(holder, IMPL, 0)
    holds = (lambda x: None), paddle.Tensor.detach, lambda x: x[:1]
    found = [is_shared(tensor.grad) for _held in (hold(tensor.grad) for hold in holds)]
    return found == [False, True, True]


@functools.cache
def variable_offset() -> int:
    """Where a Tensor has the pointer to its autograd variable, or 0 if that is not known."""
    try:
        fields.check_pointers()
    except (LookupError, AttributeError):
        return 0
    return META


def variable_of(tensor: Any) -> int:
    """A number that the objects of one autograd variable share, such as `x` and `x[:]`."""
    offset = variable_offset()
    return (offset and number(tensor, path(WORD, offset))) or id(tensor)


def node_flags(leaf: Any) -> int:
    """Return the bits `FAKE_EMPTY` and `HOOKED` of a leaf's accumulation node."""
    found = gather(leaf, node_fields)
    return _UNHOOKED.get(found, HOOKED + found[0] * FAKE_EMPTY)


def has_only_reduce_hooks(tensor: Any) -> bool:
    """Whether it is a leaf with hooks that run after accumulation, and none that run before."""
    if not tensor.is_leaf:
        return False
    _, before, after = struct.unpack("=?QQ", gather(tensor, node_fields))
    return bool(after and not before)


def set_fake_empty(tensor: Any, marked: bool) -> None:
    """Set or clear the fake-empty mark. Paddle sets it only when it zeroes the gradient."""
    if not tensor.is_leaf or gather(tensor, node_fields)[0] == marked:
        return
    if not marked:
        tensor._unset_fake_empty()
    elif node := number(tensor, _node_address):
        ctypes.c_bool.from_address(node + _mark).value = True


def is_shared(gradient: Any) -> bool:
    """Whether another tensor shares the memory of `gradient`, a fresh result of `.grad`."""
    return gather(gradient, _use_counts) != _UNSHARED


def _make_node(tensor: Any) -> Iterator[bool]:
    tensor.detach_()
    yield False
    tensor.stop_gradient = False
    yield True


def _toggle_mark(leaf: Any) -> Iterator[bool]:
    yield False
    leaf.clear_gradient()
    yield True
    leaf._unset_fake_empty()
    yield False


def _toggle_hook(leaf: Any) -> Iterator[bool]:
    yield False
    key = leaf._register_grad_hook(id)
    yield True
    leaf._remove_grad_hook(key)
    yield False


def _add_reduce_hook(leaf: Any) -> Iterator[bool]:
    yield False
    leaf._register_backward_hook(object)
    yield True
