"""Decides when a saved model's `while` loop runs as one native call, and keeps its executable.

Python runs a loop's first turns, which compiles its fragments. Once the loop has run enough turns
to pay for it, those are joined (loop_assembly.py), and the executable runs the remaining turns and
all later calls. It is joined again whenever Python has compiled another of its fragments.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from sotjit import config, errors
from sotjit.backends.native import target_for
from sotjit.config import Options
from sotjit.host import locks
from sotjit.host.interrupts import reraise_if_signalled
from sotjit.saved.fragment_calls import FragmentCalls
from sotjit.saved.fragments import ProgramFragment
from sotjit.saved.loop_assembly import AssembledLoop, Rest, Sites
from sotjit.saved.program import Program, While, statements

_TURNS_TO_PAY = 16  # Assembling takes about as long as Python's share of so many turns.
_TURNS_WORTH_A_CALL = 4
_LONGEST_WAIT = 1024
_LOG = config.logger("kernels")


class HotLoop:
    """The native form of one `while` statement."""

    def __init__(self, loop: While, program: Program, sites: Sites, options: Options) -> None:
        self.loop, self.program, self.sites, self.options = loop, program, sites, options
        self.statements = set(statements(loop.body))
        self.calls: dict[ProgramFragment, FragmentCalls] = {}
        self.assembled: AssembledLoop | None = None
        self.wait: float = _TURNS_TO_PAY  # Python runs so many turns before the next attempt.
        self.backoff = 1  # It doubles with each attempt that soon takes a side exit.
        self.has_ended = False  # If the last attempt ran to the end, it lacked no fragment.

    def run(self, values: list[Any]) -> Rest | None:
        """Run natively from the loop's head, and return what is left of the last turn.

        Returns None, having done nothing, if Python should run the next turn.
        """
        if self.wait > 0:
            self.wait -= 1
            return None
        if not self.has_ended and any(map(self._is_missing, self._fragments())):
            self._assemble(values)
        start, assembled = time.perf_counter(), self.assembled
        if not (assembled and (report := assembled.run(values))):
            self._back_off()
            return None
        self.has_ended = report.exit == assembled.end
        if self.has_ended or report.turns >= _TURNS_WORTH_A_CALL:
            self.backoff = 1
        else:
            self._back_off()
        _LOG.debug("a saved loop ran natively: %s", report)
        # A report gives the first fragment all the time.
        if (info := next(iter(self.calls)).info) and info.watchers:
            info.count_call(time.perf_counter() - start)
        return assembled.exits[report.exit]

    def _back_off(self) -> None:
        self.wait = max(self.wait, self.backoff)
        self.backoff = min(2 * self.backoff, _LONGEST_WAIT)

    def _fragments(self) -> Iterator[ProgramFragment]:
        """Those of the loop. Another thread may be adding more."""
        for (ops, _), site in list(self.sites.items()):
            if ops in self.statements:
                for fragments in list(site.fragments.values()):
                    yield from fragments

    def _is_missing(self, fragment: ProgramFragment) -> bool:
        return fragment not in self.calls

    def _assemble(self, values: Sequence[Any]) -> None:
        with locks.COMPILE:
            try:
                target, calls = target_for(self.options), dict(self.calls)
                for fragment in filter(self._is_missing, self._fragments()):
                    calls[fragment] = FragmentCalls(fragment, values, target)
                self.calls, self.backoff = calls, 1
                if any(each.native for each in calls.values()):
                    parts = self.loop, self.program, self.sites, calls, target
                    self.assembled = AssembledLoop(*parts)
            except Exception as error:
                reraise_if_signalled(error)
                self.wait, self.assembled = math.inf, None
                errors.report_internal(error, "a loop of a saved model")
