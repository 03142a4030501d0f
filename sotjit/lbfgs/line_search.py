"""The search for a step length that meets the strong Wolfe conditions.

It first grows the length until two trials bracket a good one, and then shrinks the bracket (Nocedal
and Wright, Numerical Optimization, algorithms 3.5 and 3.6). Constants and ties are Paddle's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sotjit.lbfgs.vectors import Scalar, Vector, dot, largest

_DECREASE, _CURVATURE = 1e-4, 0.9  # The two conditions' factors.
_SHORTEST_MOVE = 1e-9
_MOST_RETRIES = 25
_MARGIN = 0.1  # The share of a bracket, at each end, in which trials make little progress.


class Trial(NamedTuple):
    length: Scalar
    loss: float
    gradient: Vector
    slope: Scalar  # Along the direction.


class LineSearch:
    """One search from `start` along `direction`. `evaluate` gives a length's loss and gradient."""

    def __init__(
        self, evaluate: Callable[[Scalar], tuple[float, Vector]], start: Trial, direction: Vector
    ) -> None:
        self.evaluate, self.start, self.direction = evaluate, start, direction
        self.evaluations = 0

    def run(self, length: Scalar) -> Trial:
        """The best trial, where the first is at `length`."""
        before, trial = self.start, self._try(length)
        while self.evaluations <= _MOST_RETRIES:
            rises = self.evaluations > 2 and trial.loss >= before.loss
            if self._is_too_high(trial) or rises:
                return self._zoom(before, trial)
            if self._is_flat(trial):
                if math.isnan(trial.loss):  # Paddle fails on a NaN loss with a finite gradient.
                    raise IndexError("list index out of range")
                return trial
            if trial.slope >= 0:
                return self._zoom(before, trial)
            least = trial.length + 0.01 * (trial.length - before.length)
            before, trial = (
                trial,
                self._try(_cubic_minimum(before, trial, least, trial.length * 10)),
            )
        return self.start if self.start.loss <= trial.loss else trial

    def _zoom(self, first: Trial, second: Trial) -> Trial:
        ends, reach, stalled = [first, second], largest(self.direction), False
        low = _lower(ends)
        while self.evaluations <= _MOST_RETRIES:
            lengths = ends[0].length, ends[1].length
            if abs(lengths[1] - lengths[0]) * reach < _SHORTEST_MOVE:
                break
            shortest, longest = min(lengths), max(lengths)
            length = _cubic_minimum(ends[0], ends[1], shortest, longest)
            length, stalled = _away_from_ends(length, shortest, longest, stalled)
            trial, high = self._try(length), 1 - low
            if self._is_too_high(trial) or trial.loss >= ends[low].loss:
                ends[high] = trial
                low = _lower(ends)
                continue
            if self._is_flat(trial):
                return trial
            if trial.slope * (ends[high].length - ends[low].length) >= 0:
                ends[high] = ends[low]
            ends[low] = trial
        return ends[low]

    def _try(self, length: Scalar) -> Trial:
        loss, gradient = self.evaluate(length)
        self.evaluations += 1
        return Trial(length, loss, gradient, dot(gradient, self.direction))

    def _is_too_high(self, trial: Trial) -> bool:
        # NumPy 1 would compare in float64, and reject steps that float32 cannot tell from none.
        start, real = self.start, self.direction.dtype.type
        return bool(real(trial.loss) > real(start.loss + _DECREASE * trial.length * start.slope))

    def _is_flat(self, trial: Trial) -> bool:
        return bool(abs(trial.slope) <= -_CURVATURE * self.start.slope)


def _lower(ends: list[Trial]) -> int:
    return 0 if ends[0].loss <= ends[1].loss else 1


def _away_from_ends(
    length: Scalar, shortest: Scalar, longest: Scalar, stalled: bool
) -> tuple[Scalar, bool]:
    """The length to try, and whether it is near an end. That is allowed, but not twice in a row."""
    margin = _MARGIN * (longest - shortest)
    if not min(longest - length, length - shortest) < margin:
        return length, False
    if not (stalled or length >= longest or length <= shortest):
        return length, True
    is_long = abs(length - longest) < abs(length - shortest)
    return longest - margin if is_long else shortest + margin, False


def _cubic_minimum(a: Trial, b: Trial, least: Scalar, most: Scalar) -> Scalar:
    """The minimiser, within bounds, of the cubic that has the losses and slopes of two trials."""
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
    discriminant = bend * bend - a.slope * b.slope
    if not discriminant >= 0:
        return (least + most) / 2.0
    root = np.sqrt(discriminant)
    near, far = (a, b) if a.length <= b.length else (b, a)
    share = (far.slope + root - bend) / (far.slope - near.slope + 2 * root)
    return min(max(far.length - (far.length - near.length) * share, least), most)
