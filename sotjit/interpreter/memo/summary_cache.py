"""Caches the summaries of one trace by call key, so that equal calls are interpreted only twice.

The first call with a key is only noted, as most never repeat. The second is summarised, and later
ones are replayed. A key whose summaries keep failing runs out of credit, and is left alone.
"""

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
_MAX_PER_KEY = 6  # Summaries kept for one call key.
_CREDIT = 8  # Each key's budget. A summary costs 1, a failed one 4, and a replay earns 1.


class ReplayFailed(Exception):
    """Raised when an op breaks the graph during the replay of a summary.

    A replay has no frames to suspend, so the trace starts again without summaries.
    """


@dataclass
class _CallsWithKey:
    """The summaries for one call key, and the credit that is left for building more."""

    summaries: list[Summary] = field(default_factory=list)
    credit: int = _CREDIT


class SummaryCache:
    """The summaries of one trace. The interpreter consults it as each call starts and ends."""

    def __init__(self, t: Tracer, recorder: Recorder) -> None:
        self.t, self.recorder, self.heap = t, recorder, t.heap
        self.calls: dict[Hashable, _CallsWithKey] = {}
        self.open: list[list[Value]] = []  # The arguments of each call being summarised.
        self.replays = 0

    def lookup(self, call: Invocation) -> Value | SummaryBuilder | None:
        """Replay a matching summary and return the call's result, if there is such a summary.

        Otherwise return a `SummaryBuilder` if the call is worth summarising, or None.
        """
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
        if self.open and self.open[-1] == subjects:  # A wrapper around it is being summarised.
            return None
        self.open.append(subjects)
        return SummaryBuilder(self.t, self.recorder, call, key, key_builder)

    def finish(self, builder: SummaryBuilder, result: Value | None) -> None:
        """Store the summary of a call that has ended, if it has one.

        `result` is None if it raised.
        """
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
        """The shapes of the virtual tensors among a call's arguments, as part of its key.

        They only narrow the search. Each summary checks shapes itself, so these reads are not
        logged.
        """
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
