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
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from sotjit.paddle_compat.autograd._fields import gather

FAKE_EMPTY, HOOKED = 1, 2

# A Tensor starts with two `shared_ptr`s: to its DenseTensor, and to its AutogradMeta.
_WORD = 8
_IMPL = object.__basicsize__
_META = _IMPL + 2 * _WORD
_USE_COUNT = _WORD  # In a `shared_ptr`'s control block, after the pointer to its virtual table.
_LARGEST_OBJECT = 2048  # Bytes.
_LARGEST_HEAD = 480  # Of a DenseTensor, up to its pointer to the memory. `gather` must hold it.

# The mark, and a word for each of the two lists of hooks, which is 0 while that list is empty.
_UNMARKED, MARKED = (struct.pack("=?QQ", mark, 0, 0) for mark in (False, True))
_UNHOOKED = {_UNMARKED: 0, MARKED: FAKE_EMPTY}
# A gradient's DenseTensor belongs to the leaf and to the result of `.grad`, and its memory to it.
_UNSHARED = struct.pack("=ii", 2, 1)

# It puts a tensor into several states. In each, it says whether the wanted field is other than 0.
_Experiment = Callable[[Any], Iterator[bool]]

# Paths for `gather`. `dense_fields` has a dense tensor's use counts, shape, strides and dtype.
node_fields = dense_fields = _node_address = _use_counts = b""
_mark = 0  # Its offset in the node.


@functools.cache
def is_readable() -> bool:
    """Locate the fields, and return whether all were found. Call this before anything else here."""
    global node_fields, dense_fields, _node_address, _use_counts, _mark
    try:
        _check_pointers(_scratch())
        holder = _locate(_release_memory, _WORD, _IMPL)
        node = _locate(_make_node, _WORD, _META)
        _node_address, tensor = _path(_WORD, _META, node), _scratch()
        if _number(tensor, _node_address) != tensor.grad_fn.node_ptr():
            return False
        _mark = _locate(_toggle_mark, 1, _META, node)
        hooks = [_locate(each, _WORD, _META, node) for each in (_toggle_hook, _add_reduce_hook)]
        if holder > _LARGEST_HEAD:
            return False
    except (LookupError, AttributeError):
        return False
    node_fields = _path(1, _META, node, _mark)
    node_fields += b"".join(_path(_WORD, _META, node, offset) for offset in hooks)
    _use_counts = _path(4, _IMPL + _WORD, _USE_COUNT) + _path(4, _IMPL, holder + _WORD, _USE_COUNT)
    dense_fields = _use_counts + _path(holder, _IMPL, 0)
    holds = (lambda x: None), paddle.Tensor.detach, lambda x: x[:1]
    found = [is_shared(tensor.grad) for _held in (hold(tensor.grad) for hold in holds)]
    return found == [False, True, True]


@functools.cache
def variable_offset() -> int:
    """Where a Tensor has the pointer to its autograd variable, or 0 if that is not known."""
    try:
        _check_pointers(_scratch())
    except (LookupError, AttributeError):
        return 0
    return _META


def variable_of(tensor: Any) -> int:
    """A number that the objects of one autograd variable share, such as `x` and `x[:]`."""
    offset = variable_offset()
    return (offset and _number(tensor, _path(_WORD, offset))) or id(tensor)


def node_flags(leaf: Any) -> int:
    """Return the bits `FAKE_EMPTY` and `HOOKED` of a leaf's accumulation node."""
    fields = gather(leaf, node_fields)
    return _UNHOOKED.get(fields, HOOKED + fields[0] * FAKE_EMPTY)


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
    elif node := _number(tensor, _node_address):
        ctypes.c_bool.from_address(node + _mark).value = True


def is_shared(gradient: Any) -> bool:
    """Whether another tensor shares the memory of `gradient`, a fresh result of `.grad`."""
    return gather(gradient, _use_counts) != _UNSHARED


def _path(size: int, *offsets: int) -> bytes:
    return struct.pack(f"{2 + len(offsets)}i", size, len(offsets), *offsets)


def _number(tensor: Any, path: bytes) -> int:
    return int.from_bytes(gather(tensor, path), "little")


def _check_pointers(tensor: Any) -> None:
    """Raise `LookupError` unless a tensor's C++ object starts with the expected pointers.

    This must pass before any of those pointers is followed.
    """
    paths = [_path(_WORD, offset) for offset in (_IMPL, _IMPL + _WORD, _META)]
    impl, control, meta = (_number(tensor, path) for path in paths)
    tensor.detach_()  # It gets another AutogradMeta.
    is_kept = [_number(tensor, path) == old for path, old in zip(paths, (impl, control, meta))]
    if is_kept != [True, True, False] or not 0 < impl - control <= 64:  # As from `make_shared`.
        raise LookupError("the pointers of a tensor")


def _locate(experiment: _Experiment, size: int, *pointers: int) -> int:
    """Find a field's offset in the C++ object that `pointers` lead to.

    `experiment` puts a tensor into several states, and says in each whether the field is non-zero.
    The first offset that agrees in all of them is returned.
    """
    for offset in range(0, _LARGEST_OBJECT, size):
        tensor, path = _scratch(), _path(size, *pointers, offset)
        if all(bool(_number(tensor, path)) == is_set for is_set in experiment(tensor)):
            return offset
    raise LookupError(experiment.__name__)


def _scratch() -> Any:
    tensor, gradient = (
        paddle._C_ops.full([2], 1.0, paddle.float32, paddle.CPUPlace()) for _ in range(2)
    )
    tensor.stop_gradient, tensor.grad_ = False, gradient
    return tensor


def _release_memory(tensor: Any) -> Iterator[bool]:
    yield True
    tensor.grad_ = tensor.detach()
    tensor.clear_gradient(False)
    yield False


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
    number = leaf._register_grad_hook(id)
    yield True
    leaf._remove_grad_hook(number)
    yield False


def _add_reduce_hook(leaf: Any) -> Iterator[bool]:
    yield False
    leaf._register_backward_hook(object)
    yield True
