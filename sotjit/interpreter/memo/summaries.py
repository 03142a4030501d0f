"""A summary is the memoised trace of one call: its reads, its ops and its result.

All three refer to objects by slot (call_keys.py), so they apply to another call's arguments:

    def scale(self, x):              reads:   slot 0 (self) has a `gain`, which takes slot 2
        return x * self.gain                  slots 1 (x) and 2 are float32[8]
                                     ops:     slot 3 = multiply(slot 1, slot 2)
                                     result:  slot 3

`matches` repeats the reads, which fills the slots and adds the new call's guards. If all give the
recorded results, the interpreter would do the same again, so `replay` just appends the ops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sotjit.directives.graph_breaks import Break, Origin
from sotjit.directives.markers import is_library_file
from sotjit.graph.builder import RecordedCall
from sotjit.interpreter.memo.call_keys import CallKeyBuilder, NoCallKey
from sotjit.semantics.paddle.op_recorder import Recorder
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Container, Mapping, Sequence, Slice
from sotjit.values.heap import Heap
from sotjit.values.journal import CANCELLED
from sotjit.values.tensors import Tensor, TensorSignature

_INSIDE = sys.maxsize  # The depth of a replayed call's own frames, which are never pushed.


class SummaryRead(NamedTuple):
    """A read that a call must repeat, with the same result, to match a summary.

    `method` is a `reader` of the value in `slot`, and `observed` describes its result. With no
    `method`, `observed` is a tensor from outside the arguments, which takes the next slot.
    """

    method: Callable[..., Any] | None
    slot: int
    args: tuple[Any, ...]
    observed: Any


class SummaryOp(NamedTuple):
    """An op of a summary, with its operands as slots. Its new results take the next slots."""

    made: RecordedCall
    operands: list[int]
    where: tuple[str, int] | None  # None is the caller's line.


class ContainerTemplate(NamedTuple):
    """A container that a summarised call creates and returns, made anew for each replay.

    Each part is a slot number, a fixed value or another template.
    """

    cls: type
    parts: list[Any]


@dataclass(eq=False)
class Summary:
    """The reads, ops and result of one traced call, which later calls can replay."""

    instruction_count: int
    calls: int  # How many calls of the graph builder it made.
    checked: int  # How many entries of `heap.changed` `is_stale` has already examined.
    cancelled: int = 0  # How many journal entries it made and then cancelled.
    reads: list[SummaryRead] = field(default_factory=list)
    slots: list[Value] = field(default_factory=list)  # Of the recorded call.
    operations: list[SummaryOp] = field(default_factory=list)
    result: Any = None
    # Values that the call reached other than through its arguments, such as globals.
    shared: set[Value] = field(default_factory=set)
    unchanged: set[int] = field(default_factory=set)  # The serials of the shared objects it read.

    def is_stale(self, heap: Heap) -> bool:
        """Whether a shared object that the summarised call read has been mutated since."""
        if not self.unchanged.isdisjoint(heap.changed[self.checked :]):
            return True
        self.checked = len(heap.changed)
        return False

    def matches(self, heap: Heap, key_builder: CallKeyBuilder) -> bool:
        """Whether a new call's reads give the results that this summary recorded.

        `key_builder` holds the new call's arguments, and the reads fill its remaining slots.
        """
        try:
            for each in self.reads:
                if not _read_matches(heap, key_builder, each):
                    return False
        except (Break, NoCallKey, IndexError):
            return False
        shared = self.shared
        pairs = zip(self.slots, key_builder.slots)
        return not any(old is not new and (old in shared or new in shared) for old, new in pairs)

    def replay(self, recorder: Recorder, key_builder: CallKeyBuilder) -> Value:
        recorder.heap.journal.extend([CANCELLED] * self.cancelled)
        if self.operations:
            self._repeat_operations(recorder, key_builder, recorder.t.origin())
        return _instantiate(recorder.heap, self.result, key_builder.slots)

    def _repeat_operations(
        self, recorder: Recorder, key_builder: CallKeyBuilder, caller: Origin
    ) -> None:
        slots, numbers = key_builder.slots, key_builder.numbers
        line, by_library = (caller.filename, caller.lineno), is_library_file(caller.filename)
        for made, operands, where in self.operations:
            # As in `origin`, a library's line serves only if the stack has none of the user's.
            if where and (by_library or not is_library_file(where[0])):
                depth = _INSIDE
            else:
                where, depth = line, caller.depth
            for tensor in recorder.repeat(made, [slots[k] for k in operands], where, depth):
                if tensor not in numbers:
                    key_builder.add(tensor)


def _read_matches(heap: Heap, key_builder: CallKeyBuilder, read: SummaryRead) -> bool:
    method, slot, args, expected = read
    if method is None:
        if is_new := expected not in key_builder.numbers:
            key_builder.add(expected)
        return is_new
    owner = key_builder.slots[slot]
    if method is Tensor.signature:
        return _signature_matches(heap, expected, owner.signature())
    if type(owner) is Constant and owner.varies():
        return False
    if method is Container.real_length and owner in heap.mutated:
        return False
    found = method(owner, *args) if args else method(owner)
    return bool(key_builder.of_result(found) == expected)


def _signature_matches(heap: Heap, old: TensorSignature, new: TensorSignature) -> bool:
    if new.is_gradient or old.constant not in (None, new.constant):
        return False
    if old.meta == new.meta:
        return True
    shapes = (tuple(map(heap.shapes.simplify, x.meta.shape)) for x in (old, new))
    return old.meta[1:] == new.meta[1:] and next(shapes) == next(shapes)


def _instantiate(heap: Heap, part: Any, slots: list[Any]) -> Any:
    if type(part) is int:
        return slots[part]
    if type(part) is not ContainerTemplate:
        return part
    parts = [_instantiate(heap, each, slots) for each in part.parts]
    if part.cls is slice:
        return Slice(heap, slice, **dict(zip(Slice.constructor[1:], parts)))
    if part.cls is not dict:
        return Sequence(heap, part.cls, parts)
    keys: list[Hashable] = [key.python() for key in parts[::2]]
    result = Mapping(heap)
    result.entries = dict(zip(keys, zip(parts[::2], parts[1::2])))
    return result
