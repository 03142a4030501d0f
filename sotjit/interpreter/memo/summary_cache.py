"""Keeps the summaries of one trace, so that equal calls are interpreted only twice."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass, field

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.interpreter.memo.call_keys import CallKeyBuilder, NoCallKey
from sotjit.interpreter.memo.summaries import Summary
from sotjit.interpreter.memo.summary_builder import SummaryBuilder, modes
from sotjit.semantics.paddle.op_recorder import Recorder
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Value
from sotjit.values.invocations import Invocation
from sotjit.values.tensors import Tensor

_MIN_INSTRUCTIONS = 12  # A shorter call is as quickly interpreted.
_MAX_PER_KEY = 6  # Summaries of calls whose arguments have one outline.
_CREDIT = 8  # For drafts of such calls. One costs 1 if it gives a summary, and a replay earns 1.


class ReplayFailed(Exception):
    """An op broke the graph in the middle of a replay, where there are no frames to suspend."""


@dataclass
class _CallsWithKey:
    """What is known of the calls of one function whose arguments have one outline."""

    summaries: list[Summary] = field(default_factory=list)
    credit: int = _CREDIT


class SummaryCache:
    def __init__(self, t: Tracer, recorder: Recorder) -> None:
        self.t, self.recorder, self.heap = t, recorder, t.heap
        self.calls: dict[Hashable, _CallsWithKey] = {}
        self.open: list[list[Value]] = []  # What each call that has a draft works on.
        self.replays = 0

    def lookup(self, call: Invocation) -> Value | SummaryBuilder | None:
        """The call's result, or else a draft if such a call has been seen before."""
        if not call.function.source or self.heap.classes.writes:
            return None
        key_builder = CallKeyBuilder()
        try:
            argument_keys = tuple(map(key_builder.of, call.arguments))
        except NoCallKey:
            return None
        key = (
            call.function,
            argument_keys,
            self._virtual_shapes(key_builder),
            modes(self.t, self.recorder),
        )
        if (known := self.calls.get(key)) is None:
            self.calls[key] = _CallsWithKey()
            return None
        if known.credit <= 0:
            return None
        count = len(key_builder.slots)
        for summary in known.summaries.copy():
            if summary.is_stale(self.heap):
                known.summaries.remove(summary)
            elif not self._has_room(summary):
                return None
            elif summary.matches(self.heap, key_builder):
                known.credit += 1
                return self._replay(summary, key_builder)
            key_builder.keep(count)
        subjects = [x for x in key_builder.slots if x.source or type(x) is Tensor]
        if self.open and self.open[-1] == subjects:  # The caller is a wrapper, and has a draft.
            return None
        self.open.append(subjects)
        return SummaryBuilder(self.t, self.recorder, call, key, key_builder)

    def finish(self, builder: SummaryBuilder, result: Value | None) -> None:
        """With no result, the call has raised."""
        known, cost = self.calls[builder.key], _CREDIT // 2
        if result and self.t.instruction_count - builder.instruction_count >= _MIN_INSTRUCTIONS:
            with contextlib.suppress(NoCallKey):
                known.summaries[:] = [builder.summary(result), *known.summaries[: _MAX_PER_KEY - 1]]
                cost = 1
        known.credit -= cost
        self.open.pop()
        if not self.open:
            self.heap.transcript = None

    def _virtual_shapes(self, key_builder: CallKeyBuilder) -> Hashable:
        """They only sort the summaries, which ask for themselves."""
        transcript, self.heap.transcript = self.heap.transcript, None
        tensors = (x for x in key_builder.slots if type(x) is Tensor and not x.source)
        shapes = tuple([x.shape for x in tensors])
        self.heap.transcript = transcript
        return shapes

    def _has_room(self, summary: Summary) -> bool:
        stop, nodes = self.t.stop, len(self.recorder.nodes) + len(summary.operations)
        return nodes < graph_breaks.MAX_NODES and (
            stop is None or stop > self.t.instruction_count + summary.instruction_count
        )

    def _replay(self, summary: Summary, key_builder: CallKeyBuilder) -> Value:
        if self.heap.transcript:
            self.heap.transcript.replayed.append(summary)
        try:
            result = summary.replay(self.recorder, key_builder)
        except Break:
            raise ReplayFailed from None
        self.t.instruction_count += summary.instruction_count
        self.heap.builder.calls += summary.calls
        self.replays += 1
        return result
