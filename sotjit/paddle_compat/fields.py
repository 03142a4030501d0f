"""Finds fields in the C++ objects behind a tensor, by experiment on a scratch tensor.

A *path* leads from the Python object to a field, and `gather` reads it. Nothing here assumes more
of Paddle's layout than `check_pointers` has tested. A field that is not found is a `LookupError`.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from sotjit.paddle_compat._fields import gather

# A Tensor starts with two `shared_ptr`s: to its DenseTensor, and to its AutogradMeta.
WORD = 8
IMPL = object.__basicsize__
META = IMPL + 2 * WORD
_USE_COUNT = WORD  # In a `shared_ptr`'s control block, after the pointer to its virtual table.
_LARGEST_OBJECT = 2048  # Bytes.
_LARGEST_HEAD = 480  # Of a DenseTensor, up to its pointer to the memory. `gather` must hold it.
_MOST_AXES = 9

# It puts a tensor into several states. In each, it says whether the wanted field is other than 0.
_Experiment = Callable[[Any], Iterator[bool]]


def path(size: int, *offsets: int) -> bytes:
    """The path to `size` bytes. Each offset but the last is of a pointer, which is followed."""
    return struct.pack(f"{2 + len(offsets)}i", size, len(offsets), *offsets)


def number(tensor: Any, to: bytes) -> int:
    return int.from_bytes(gather(tensor, to), "little")


def scratch() -> Any:
    tensor, gradient = (
        paddle._C_ops.full([2], 1.0, paddle.float32, paddle.CPUPlace()) for _ in range(2)
    )
    tensor.stop_gradient, tensor.grad_ = False, gradient
    return tensor


def check_pointers() -> None:
    """Raise `LookupError` unless a tensor's C++ object starts with the expected pointers.

    This must pass before any of those pointers is followed.
    """
    tensor, paths = scratch(), [path(WORD, offset) for offset in (IMPL, IMPL + WORD, META)]
    impl, control, meta = (number(tensor, each) for each in paths)
    tensor.detach_()  # It gets another AutogradMeta.
    is_kept = [number(tensor, each) == old for each, old in zip(paths, (impl, control, meta))]
    if is_kept != [True, True, False] or not 0 < impl - control <= 64:  # As from `make_shared`.
        raise LookupError("the pointers of a tensor")


def locate(experiment: _Experiment, size: int, *pointers: int) -> int:
    """Find a field's offset in the C++ object that `pointers` lead to.

    `experiment` puts a tensor into several states, and says in each whether the field is non-zero.
    The first offset that agrees in all of them is returned.
    """
    for offset in range(0, _LARGEST_OBJECT, size):
        tensor, to = scratch(), path(size, *pointers, offset)
        if all(bool(number(tensor, to)) == is_set for is_set in experiment(tensor)):
            return offset
    raise LookupError(experiment.__name__)


@functools.cache
def holder_offset() -> int:
    """Where a DenseTensor has the pointer to its memory. Its shape and dtype lie before that."""
    check_pointers()
    if (offset := locate(_release_memory, WORD, IMPL)) > _LARGEST_HEAD:
        raise LookupError("the memory of a tensor")
    return offset


@functools.cache
def use_counts() -> bytes:
    """The paths to two ints: how many hold a tensor's DenseTensor, and how many its memory."""
    return path(4, IMPL + WORD, _USE_COUNT) + path(4, IMPL, holder_offset() + WORD, _USE_COUNT)


def has_memory_to_itself(tensor: Any) -> bool:
    """Whether no other tensor object, view or array shares the tensor's memory."""
    return gather(tensor, use_counts()) == struct.pack("=ii", 1, 1)


@functools.cache
def deciding_words() -> dict[object, bytes]:
    """For some getters of a dense tensor, the paths to the words that decide what each gives.

    Those of `shape` are the rank and then each size. It is empty if any is not found.
    """
    try:
        holder, stop_gradient = holder_offset(), locate(_toggle_stop_gradient, 4, META)
        shapes, dtypes = ([3, 5, 7], [2, 11]), (paddle.float64, paddle.int16)
        samples = [paddle._C_ops.empty(*each, paddle.CPUPlace()) for each in zip(shapes, dtypes)]
        sizes = _find(samples, lambda x: struct.pack(f"{x.ndim}q", *x.shape), 0)
        rank = _find(samples, lambda x: struct.pack("i", x.ndim), sizes + _MOST_AXES * WORD)
        dtype = _find(samples, lambda x: struct.pack("i", int(x.dtype)), rank + 4)
        address = path(WORD, IMPL, holder, WORD)
        if any(number(x, address) != x.data_ptr() for x in samples):
            return {}
    except (LookupError, AttributeError, TypeError):
        return {}
    axes = (path(WORD, IMPL, sizes + axis * WORD) for axis in range(_MOST_AXES))
    words = {
        "is_dense": b"",
        "_is_initialized": address,
        "shape": b"".join([path(WORD, IMPL, rank), *axes]),
        "dtype": path(WORD, IMPL, dtype),
        "stop_gradient": path(WORD, META, stop_gradient),
    }
    # The virtual table comes first, as it shows that the object is still a DenseTensor.
    return {getattr(paddle.Tensor, name): path(WORD, IMPL, 0) + x for name, x in words.items()}


def _find(samples: list[Any], contents: Callable[[Any], bytes], start: int) -> int:
    """The first offset from `start` at which each sample's DenseTensor has its `contents`."""
    heads = [(gather(x, path(holder_offset(), IMPL, 0)), contents(x)) for x in samples]
    for offset in range(start, holder_offset(), 4):
        if all(head.startswith(wanted, offset) for head, wanted in heads):
            return offset
    raise LookupError("a field of a tensor")


def _release_memory(tensor: Any) -> Iterator[bool]:
    yield True
    tensor.grad_ = tensor.detach()
    tensor.clear_gradient(False)
    yield False


def _toggle_stop_gradient(tensor: Any) -> Iterator[bool]:
    for is_stopped in (False, True, False):
        tensor.stop_gradient = is_stopped
        yield is_stopped
