"""Puts tensors into the registers of the machine (`runtime/machine.c`), and takes them out."""

from __future__ import annotations

import ctypes
import dataclasses
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.backends.native.runtime import _runner
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.zero_copy import array_on, numpy_dtype

# As in `runtime/registers.h`.
MOST_AXES, DENSE, _LENT = 9, -1, -1
_NOTHING, _FOREIGN, _ARRAY = range(3)
TYPES = {x: k for k, x in enumerate(dict.fromkeys(["bool", "int32", "int64", *ITEM_SIZES]), 3)}
_HEADER_WORDS, _REGISTER_WORDS = 5, 8 + MOST_AXES

_CPU = paddle.CPUPlace()
_DTYPES = {code: name for name, code in TYPES.items()}


class Report(NamedTuple):
    """Which exit the machine took, after how many turns, and how much state it copied."""

    exit: int
    turns: int
    copied_bytes: int


@dataclasses.dataclass
class _Elements:
    """A tensor in the machine's own memory, which is laid out for the shape `extents`."""

    address: int
    dtype: str
    shape: list[int]
    extents: list[int]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        kind, data = numpy_dtype(self.dtype), self.address
        return dict(shape=tuple(self.extents), typestr=kind.str, data=(data, True), version=3)


class RegisterFile:
    """The registers of one run. The machine borrows `values`, and writes only to the `donated`.

    A value is a tensor, a tuple of them, or None. Nobody may give those tensors other memory
    meanwhile. Use the file in a `with`, which frees its own memory.
    """

    def __init__(self, values: Sequence[Any], donated: Iterable[int] = ()) -> None:
        self._count = len(values)
        self._lent: list[tuple[Any, object]] = []  # Each value, and the owner of its data.
        self._words = array("q", bytes(8 * _HEADER_WORDS)) + self._registers(values)
        self._blocks = {number: array("q", [1, _LENT, 0]) for number in donated}
        for number, block in self._blocks.items():
            self._words[_HEADER_WORDS + number * _REGISTER_WORDS] = block.buffer_info()[0]
        self.operand = self._words.buffer_info()[0], self._words

    def __enter__(self) -> RegisterFile:
        return self

    def __exit__(self, *_: object) -> None:
        _runner.clear_registers(self._words, 0, self._count)

    @property
    def report(self) -> Report:
        return Report(*self._words[:3])

    def take(self, wanted: Sequence[bool]) -> Iterator[Any]:
        """Yield each register's value, or None if it is not wanted.

        Memory is freed as it goes, so only one value at a time exists twice.
        """
        for number in (k for k, is_wanted in enumerate(wanted) if not is_wanted):
            _runner.clear_registers(self._words, number, 1)
        found = self._values(self._words[_HEADER_WORDS:])
        self._lent.clear()
        for number, value in enumerate(found):
            yield _copied_out(value)
            _runner.clear_registers(self._words, number, 1)

    def _registers(self, values: Sequence[Any]) -> array[int]:
        words = array("q", bytes(8 * _REGISTER_WORDS * len(values)))
        for start, value in zip(range(0, len(words), _REGISTER_WORDS), values):
            if value is not None:
                fields = self._lend(value)
                words[start : start + len(fields)] = array("q", fields)
        return words

    def _lend(self, value: Any) -> list[int]:
        owner: Any = None
        data, kind, itemsize, shape = 0, _FOREIGN, 0, []
        if isinstance(value, tuple):
            owner, kind, itemsize = self._registers(value), _ARRAY, 8 * _REGISTER_WORDS
            data, shape = owner.buffer_info()[0], [len(value)]
        elif (dtype := versions.name_of(value.dtype)) in TYPES and len(value.shape) <= MOST_AXES:
            kind, itemsize, shape = TYPES[dtype], ITEM_SIZES[dtype], value.shape
            if 0 not in shape:
                owner = value if value.is_contiguous() else c_ops.assign(value).contiguous()
                data = owner.data_ptr()
        self._lent.append((value, owner))
        return [0, data, len(self._lent) - 1, kind, itemsize, len(shape), DENSE, 0, *shape]

    def _values(self, words: Sequence[int]) -> list[Any]:
        starts = range(0, len(words), _REGISTER_WORDS)
        return [self._value(words[start : start + _REGISTER_WORDS]) for start in starts]

    def _value(self, words: Sequence[int]) -> Any:
        _, data, origin, kind, itemsize, rank, axis, capacity, *shape = words
        if kind == _NOTHING:
            return None
        if origin >= 0:
            return self._lent[origin][0]
        if kind == _ARRAY:
            return self._values(array("q", ctypes.string_at(data, shape[0] * itemsize)))
        extents = [capacity if k == axis else n for k, n in enumerate(shape[:rank])]
        return _Elements(data, _DTYPES[kind], shape[:rank], extents)


def _copied_out(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_copied_out, value))
    if not isinstance(value, _Elements):
        return value
    # Unlike a block of the output pool, this may take the memory that the last value has left.
    tensor = c_ops.empty(value.shape, getattr(paddle, value.dtype), _CPU)
    if value.extents == value.shape:
        ctypes.memmove(
            tensor.data_ptr(), value.address, math.prod(value.shape) * ITEM_SIZES[value.dtype]
        )
    elif 0 not in value.shape:
        array_on(tensor)[...] = np.asarray(value)[tuple(map(slice, value.shape))]
    return tensor
