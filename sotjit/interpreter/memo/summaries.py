"""A summary is what tracing one call came to: what it read, the ops that it made, and its result.

Another call of the function makes the same reads on its own arguments, and so gets its own guards.
If all of them answer alike, the interpreter would do the same again, and need not run.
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
from sotjit.values.tensors import Tensor, TensorSignature

_INSIDE = sys.maxsize  # The depth of a replayed call's own frames, which are never pushed.


class SummaryRead(NamedTuple):
    """A read that a call must repeat, with the same result, to match a summary."""

    method: Callable[..., Any] | None
    slot: int
    args: tuple[Any, ...]
    observed: Any


class SummaryOp(NamedTuple):
    """Its results take the next slots, unless they have some."""

    made: RecordedCall
    operands: list[int]
    where: tuple[str, int] | None  # None is the caller's line.


class ContainerTemplate(NamedTuple):
    """A container in the result."""

    cls: type
    parts: list[Any]


@dataclass(eq=False)
class Summary:
    instruction_count: int
    calls: int  # Of the graph builder.
    checked: int  # Nothing in `unchanged` is among this many of the heap's changes.
    reads: list[SummaryRead] = field(default_factory=list)
    slots: list[Value] = field(default_factory=list)  # As the questions filled them.
    operations: list[SummaryOp] = field(default_factory=list)
    result: Any = None
    # What the call came to by other ways than its arguments, as through globals.
    shared: set[Value] = field(default_factory=set)
    unchanged: set[int] = field(default_factory=set)  # The serials of those that it read from.

    def is_stale(self, heap: Heap) -> bool:
        if not self.unchanged.isdisjoint(heap.changed[self.checked :]):
            return True
        self.checked = len(heap.changed)
        return False

    def matches(self, heap: Heap, key_builder: CallKeyBuilder) -> bool:
        """`key_builder` has seen the arguments. It goes on to fill the slots."""
        try:
            if not all(_read_matches(heap, key_builder, each) for each in self.reads):
                return False
        except (Break, NoCallKey, IndexError):
            return False
        shared = self.shared
        pairs = zip(self.slots, key_builder.slots)
        return not any(old is not new and (old in shared or new in shared) for old, new in pairs)

    def replay(self, recorder: Recorder, key_builder: CallKeyBuilder) -> Value:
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
    return bool(key_builder.of_result(method(owner, *args)) == expected)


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
