"""The rule by which compiling must pay for itself. All seconds are estimates (cost_model.py).

Work that has taken some time so far is expected to keep its share of the time that the running
loops have left (forecast.py). If they do not tell, it is expected to go on for as long again, or
for less while the script is young. A compile must save more of that than it costs.
"""

from __future__ import annotations

import math
from types import FrameType

from sotjit.runtime.auto.forecast import Forecast, can_read_loops

_YOUNG = 4.0  # The seconds of tensor work until which a script is likely to end soon.
_COVERED = 0.9  # How likely the work of a loop that counts down is to end with that loop.
_FIRST_FORECAST = 0.02
_FARTHEST = 30  # A loop may be left early, so the future is at most this many times the past.
_SHARE = 0.5  # Of the script's time in eager, the most that all compiles together may take.


class Budget:
    """The time of the main thread, or that of all others. `now` promises that the run is long.

    Threads keep no fixed pace with each other, so one clock for all would move the switch.
    """

    def __init__(self, now: bool) -> None:
        self.now = now
        self.past = 0.0  # What tensor work has taken so far, or would have in eager.
        self.future = 0.0
        self.spent = 0.0  # On tracing and compiling.
        self._forecast = Forecast()

    def look_ahead(self, frame: FrameType) -> None:
        if self.past >= _FIRST_FORECAST and not self.now and can_read_loops(frame):
            self.future = self._forecast.seconds_left(frame, self.past)

    def expected(self, amount: float, since: float) -> float:
        """How much more is to come of something, of which `amount` has come after `since`."""
        if self.now:
            return math.inf if amount > 0 else 0.0
        forecast = self.future / max(self.past - since, 1e-9)
        unexplained = self.past - _COVERED * self._forecast.seconds_covered(self.past)
        return amount * max(min(forecast, _FARTHEST), unexplained / max(self.past, _YOUNG))

    def can_spend(self, seconds: float) -> bool:
        whole_run = self.past + max(self.future, self.past)
        return self.now or self.spent + seconds <= _SHARE * whole_run
