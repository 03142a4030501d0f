"""Counts the failures of a graph's checks and assertions, and retires a fragment with too many.

A failed check costs an eager run, and the part of the graph before the check. When failures are
frequent, the site is translated again, and assumes less of the data size that failed most:

    it was guessed, or nearly always fails    a new symbol, with the next call's value as its hint
    otherwise, or for the second time         an unknown size, which breaks the graph where Python
                                              needs it

If it is an assertion that failed most, the site's assertions become graph breaks.
"""

from __future__ import annotations

from collections import Counter

from sotjit.graph.sizes import Sym
from sotjit.guards.checks import Claim
from sotjit.guards.dynamic_shapes import DISTRUSTED, Shapes
from sotjit.guards.sources import Aspect, Call, Name

# A failure adds its cost to the debt, and a success pays off 1. So debt grows if more than a
# quarter of the calls fail. In a loop, a failure leaves all the remaining turns to CPython too.
_COST, _COST_IN_LOOP = 3, 100
_FAILURES_IN_A_ROW = 8  # These make the debt at which the fragment is retired.
_NEARLY_ALWAYS = 0.75


class FailedChecks:
    """The record of one fragment's checks. The fragment adds 1 to `runs` before each graph run."""

    def __init__(self, shapes: Shapes, counts_assertions: bool, is_strict: bool = False) -> None:
        self.is_strict = is_strict  # CPython cannot run the code, so one failure retires it.
        self.profile, self.keys, self.guessed = shapes.profile, shapes.data_keys, shapes.guessed
        self.assertions_key = shapes.assertions_key if counts_assertions else None
        self.runs = 0
        self.failures = Counter[tuple[str, int]]()  # By the line that defines the size.
        self.is_retired = self.is_in_loop = False
        self._debt = self._last_failure = self._first_in_debt = 0
        self._recent: Counter[Sym | None] = Counter()  # The failures since there was no debt.

    def guard(self) -> Claim:
        subject = "a size that depends on data" if self.keys else "the data that an assertion tests"
        source = Call(self._are_rare, label=Name(subject, aspect=Aspect.DATA_SIZE))
        return Claim(source, "is mostly as it was traced", source)

    def _are_rare(self) -> bool:
        return not self.is_retired

    def count(self, symbol: Sym | None) -> None:
        """Record a failed check of `symbol`. None stands for any other error of the graph."""
        if symbol is None and not self.assertions_key:
            return
        self._debt -= self.runs - self._last_failure - 1
        if self._debt <= 0:
            self._debt, self._first_in_debt, self._recent = 0, self.runs, Counter()
        cost = _COST_IN_LOOP if self.is_in_loop else _COST
        self._debt, self._last_failure = self._debt + cost, self.runs
        self._recent[symbol] += 1
        if symbol is not None:
            self.failures[self.keys[symbol].line] += 1
        if (self.is_strict or self._debt >= _FAILURES_IN_A_ROW * cost) and not self.is_retired:
            self._retire()

    def _retire(self) -> None:
        ((symbol, count),) = self._recent.most_common(1)
        self.is_retired = True
        if symbol is None:
            self.profile[self.assertions_key] = True
            return
        was_unusual = count >= _NEARLY_ALWAYS * (self.runs - self._first_in_debt + 1)
        key = self.keys[symbol]
        step = 1 if was_unusual or symbol in self.guessed else DISTRUSTED
        self.profile[key] = self.profile.get(key, 0) + step
        self.profile[key.of_line] = self.profile.get(key.of_line, 0) + 1
