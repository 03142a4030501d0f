"""Turns line events off for a while when they cost time and lead to no trace."""

from __future__ import annotations

from sotjit.runtime._hook import events_seen, tensors_made
from sotjit.runtime.auto import cost_model
from sotjit.runtime.auto.code_profiles import CodeProfile
from sotjit.runtime.auto.compile_budget import Budget

_LEAST_COST, _SHARE = 0.02, 0.01  # What one watch may cost in vain: in seconds, and of the past.
_PERIODS = 5  # Of the slowest line that repeats, for which a watch lasts at least.
_GROWTH, _LEAST_REST = 1.5, 0.2  # A rest ends when the past has grown by that factor and that much.


class Backoff:
    """The rests of all code that has one budget. They come together, to keep the lines in order."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._resting: list[CodeProfile] = []
        self._began = self._spent = 0.0  # The budget's `past` at the rest's start, and its `spent`.
        self._events = self._tensors = 0  # When the watch began, or last led to something.

    @property
    def is_resting(self) -> bool:
        return bool(self._resting)

    def review(self, profiles: dict[int, CodeProfile]) -> bool:
        """Begin or end a rest if it is time. Returns whether one has ended."""
        budget = self.budget
        if has_ended := self.is_resting and budget.past > _GROWTH * self._began + _LEAST_REST:
            while self._resting:
                self._resting.pop().resume(budget.past - self._began)
        if self.is_resting or has_ended or budget.spent != self._spent or budget.now:
            self._begin_watch()
        elif cost_model.EVENT * (events_seen() - self._events) > max(
            _LEAST_COST, _SHARE * budget.past
        ):
            watched = [x for x in [*profiles.values()] if x.lines and x.budget is budget]
            lines = (line for x in watched for line in x.lines.values() if not line.why_closed)
            period = max((line.period for line in lines if line.runs > 1), default=0)
            if tensors_made() - self._tensors >= _PERIODS * period:
                self._begin_rest([x for x in watched if not x.has_compiled_code()])
        return has_ended

    def _begin_watch(self) -> None:
        self._events, self._tensors, self._spent = events_seen(), tensors_made(), self.budget.spent

    def _begin_rest(self, profiles: list[CodeProfile]) -> None:
        self._resting, self._began = profiles, self.budget.past
        for profile in profiles:
            profile.pause()
        self._begin_watch()
