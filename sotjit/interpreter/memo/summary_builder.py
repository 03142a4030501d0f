"""Builds the summary of a call from the transcript that was logged while it was interpreted.

    transcript, on objects                       summary, on slots
    vars(block)["gain"] gave a tensor g          a read of slot 0, whose result takes slot 2
    the global EPS gave 1e-5                     no read: EPS is `shared` by all calls
    y = multiply(x, g)                           an op on slots 1 and 2

A call gets no summary if it has side effects, changes a mode, or uses state that was not logged.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

from sotjit.guards.checks import Guard
from sotjit.guards.sources import Source
from sotjit.interpreter.memo.call_keys import CallKeyBuilder, NoCallKey, has_attributes
from sotjit.interpreter.memo.summaries import ContainerTemplate, Summary, SummaryOp, SummaryRead
from sotjit.paddle_compat import versions
from sotjit.semantics.paddle.op_recorder import Recorder
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Lazy, Object, Value, new_serial
from sotjit.values.containers import Container, Mapping, Sequence, Slice
from sotjit.values.invocations import Invocation
from sotjit.values.journal import CANCELLED, Store
from sotjit.values.tensors import ConstantArray, Tensor, TensorSignature
from sotjit.values.transcript import LoggedRead, Transcript


def modes(t: Tracer, recorder: Recorder) -> Hashable:
    """The interpreter state, other than arguments, that affects how a call is traced.

    It is the gradient mode, the recompute region and the exception being handled.
    """
    return recorder.grad_override, recorder.region, t.handled


class SummaryBuilder:
    """Marks where a call starts in the transcript, and builds its summary when it returns.

    `key_builder` already holds the call's arguments as slots.
    """

    def __init__(
        self,
        t: Tracer,
        recorder: Recorder,
        call: Invocation,
        key: Hashable,
        key_builder: CallKeyBuilder,
    ) -> None:
        self.t, self.recorder, self.heap = t, recorder, t.heap
        self.code, self.key, self.key_builder = call.code, key, key_builder
        self.transcript = log = t.heap.transcript = t.heap.transcript or Transcript()
        self.starts = len(log.reads), len(log.ops), len(log.replayed), len(log.keys)
        self.effect_marker, self.depth = self._effect_marker(), t.origin().depth
        self.instruction_count, self.calls = t.instruction_count, t.heap.builder.calls
        self.guards, self.changes = len(t.heap.guards.checks), len(t.heap.changed)
        self.entries = len(t.heap.journal)
        # Virtual objects from this serial on are the call's own, as is the dict of its keywords.
        self.first = new_serial()
        self.keywords = call.arguments[-1] if call.code.co_flags & inspect.CO_VARKEYWORDS else None

    def _effect_marker(self) -> Hashable:
        heap, log = self.heap, self.transcript
        other_nodes = len(heap.builder.nodes) - len(log.ops)
        return modes(self.t, self.recorder), log.gaps, other_nodes

    def summary(self, result: Value) -> Summary:
        """The summary of the call, which has returned `result`.

        Raises `NoCallKey` if it has none.
        """
        heap, log, key_builder = self.heap, self.transcript, self.key_builder
        _require(self._effect_marker() == self.effect_marker and not heap.classes.writes)
        undone = self._require_no_effects()
        instruction_count, calls = (
            self.t.instruction_count - self.instruction_count,
            heap.builder.calls - self.calls,
        )
        summary = Summary(instruction_count, calls, len(heap.changed))
        summary.cancelled = len(heap.journal) - self.entries
        for store in undone:
            self._share(summary, store.owner, store.old.if_forced())
        lists = log.reads, log.ops, log.replayed, log.keys
        reads, ops, replayed, keys = (each[start:] for each, start in zip(lists, self.starts))
        summary.shared.update(keys, *(inner.shared for inner in replayed))
        summary.unchanged.update(*(inner.unchanged for inner in replayed))
        repeated_guards = self._add_reads(summary, reads)
        summary.slots = key_builder.slots.copy()
        summary.shared.update(filter(self._identity_matters, summary.slots))
        for made, operands, results, depth in ops:
            _require(all(x in key_builder.numbers for x in operands))
            _require(not any(None in var.meta.shape for var in made.node.outputs if var))
            _require(not made.node.defines)
            where = made.node.filename, made.node.lineno
            numbers = [key_builder.numbers[x] for x in operands]
            summary.operations.append(
                SummaryOp(made, numbers, where if depth > self.depth else None)
            )
            for tensor in results:
                if tensor not in key_builder.numbers:
                    key_builder.add(tensor)
        # A write may show in a constant that shares memory only in another call.
        knows_data = any(
            type(x.observed) is TensorSignature and x.observed.constant for x in summary.reads
        )
        _require(not (knows_data and any(made.node.writes for made, *_ in ops)))
        tensors = [x for x in key_builder.slots if type(x) is Tensor and not x.source]
        _require(not any(map(has_attributes, tensors)))
        others: list[Any] = []
        summary.result = self._template(result, others, set())
        guards = enumerate(heap.guards.checks[self.guards :], self.guards)
        others += [guard for at, guard in guards if at not in repeated_guards]
        summary.shared.update(self._mentioned(others, summary))
        return summary

    def _require_no_effects(self) -> list[Store]:
        """Require that the call has changed only its own objects. Return the stores it undid."""
        heap = self.heap
        _require(all(entry is CANCELLED for entry in heap.journal[self.entries :]))
        changes, undone = dict(enumerate(heap.changed[self.changes :], self.changes)), []
        for at in changes.keys() & heap.journal.undone.keys():
            if (store := heap.journal.undone[at]).change in changes:
                del changes[at], changes[store.change]
                undone.append(store)
        changed = {*changes.values()} - {getattr(self.keywords, "serial", None)}
        _require(min(changed, default=self.first) >= self.first)
        return undone

    def _add_reads(self, summary: Summary, reads: list[LoggedRead]) -> set[int]:
        """Add the logged reads to the summary, and return the indices of the guards they repeat."""
        key_builder, numbers, repeated_guards = (
            self.key_builder,
            self.key_builder.numbers,
            set[int](),
        )
        known: set[Hashable] = set()
        for method, owner, args, observed, start, end in reads:
            is_signature, is_length = method is Tensor.signature, method is Container.real_length
            if not owner.source and self._is_own(owner, is_signature):
                continue
            if is_signature and owner not in numbers:
                summary.reads.append(SummaryRead(None, 0, (), owner))
                key_builder.add(owner)
            slot = numbers.get(owner)
            if slot is None or (is_length and owner in self.heap.mutated):
                self._share(summary, owner, observed)
                continue
            if start != end:
                repeated_guards.update(range(start, end))
            if args and type(args[0]) not in (str, int):
                raise NoCallKey
            key = method, slot, args[:1], observed if is_length else None
            if key not in known:
                known.add(key)
                if is_signature and (observed.is_gradient or None in observed.meta.shape):
                    raise NoCallKey
                expected = observed if is_signature else key_builder.of_result(observed)
                summary.reads.append(SummaryRead(method, slot, args, expected))
        return repeated_guards

    def _is_own(self, virtual: Any, is_signature: bool) -> bool:
        """Whether reads of a virtual value need no repeating.

        That is so if the call made the value, or if the call key already describes its contents.
        """
        if isinstance(virtual, Constant):
            return True
        owner = getattr(virtual, "owner", None) or virtual
        return owner.serial >= self.first or (
            not is_signature and owner in self.key_builder.numbers
        )

    def _share(self, summary: Summary, owner: Value, observed: Any) -> None:
        summary.shared.add(owner)
        if isinstance(owner, Object):
            summary.unchanged.add(owner.serial)
        if observed is None or observed is owner or type(observed) in (bool, int, str):
            return
        found: Any = [observed]
        if type(observed) is dict:
            found = [part for entry in observed.values() for part in entry]
        elif isinstance(owner, Sequence) and not isinstance(observed, Value):
            found = observed
        for value in found:
            if issubclass(type(value), Value):
                summary.shared.add(value)
                is_plain = value.source or type(value) in (Constant, Tensor) or value.cls is tuple
                _require(is_plain)  # Changes to other kinds of value are not tracked.

    def _identity_matters(self, value: Value) -> bool:
        """Whether the traced call may have depended on which object this value is."""
        if isinstance(value, Constant):
            return value.is_ambient or value.sym is not None or value.varies()
        return value.pinned or value.is_ambient

    def _template(self, value: Any, sources: list[Source], seen: set[Value]) -> Any:
        if (number := self.key_builder.numbers.get(value)) is not None:
            _require(value is not self.keywords)
            return number
        if value.source:
            sources.append(value.source)
            return value
        if type(value) is Constant or (type(value) is ConstantArray and value.serial < self.first):
            return value
        _require(isinstance(value, Container | Slice) and value.serial >= self.first)
        _require(value not in seen)
        seen.add(value)
        if isinstance(value, Slice):
            parts = [value.fields[name] for name in value.constructor[1:]]
        elif isinstance(value, Mapping):
            parts = [part for entry in value.entries.values() for part in entry]
            _require(value.cls is dict and not value.owner)
            keys = (key for key, _ in value.entries.values())
            _require(all(key.cls is str and not key.source for key in keys))
        else:
            _require(value.cls in (tuple, list, versions.Size) and not has_attributes(value))
            parts = value.known
        return ContainerTemplate(value.cls, [self._template(part, sources, seen) for part in parts])

    def _mentioned(self, parts: list[Any], summary: Summary) -> Iterator[Value]:
        """The values in the summary's slots that the given guards and sources depend on."""
        if not parts:
            return
        owners: dict[Source | None, list[Value]] = {}
        for value in summary.slots:
            owners.setdefault(value.source, []).append(value)
        # What a reader gave is the same object in each call. What a rule found may rest on a slot.
        seen = {x.source for x in summary.shared if type(x) is not Lazy and not x.is_ambient}
        seen -= owners.keys()
        while parts:
            part = parts.pop()
            if type(part) is tuple:
                parts += part
            elif issubclass(type(part), Source | Guard) and part not in seen:
                seen.add(part)
                if part in owners:
                    yield from owners[part]
                else:
                    parts += (getattr(part, each.name) for each in dataclasses.fields(part))


def _require(condition: object) -> None:
    if not condition:
        raise NoCallKey
