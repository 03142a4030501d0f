"""The iterations of one step: a direction, a move along it, and the tests that end the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sotjit.host import system
from sotjit.lbfgs.line_search import LineSearch, Trial
from sotjit.lbfgs.memory import Memory
from sotjit.lbfgs.vectors import FlatParameters, Scalar, Vector, dot, largest
from sotjit.paddle_compat import lbfgs
from sotjit.paddle_compat.framework import FLAGS


class Step:
    """One call of `optimizer.step(closure)`. Make it with `prepare`."""

    def __init__(
        self, optimizer: paddle.optimizer.LBFGS, closure: Callable[[], Any], flat: FlatParameters
    ) -> None:
        self.closure, self.flat, self.state = closure, flat, optimizer.state
        self.rate, self.search = optimizer.learning_rate, optimizer.line_search_fn
        self.most_iterations, self.most_evaluations = optimizer.max_iter, optimizer.max_eval
        self.least_gradient, self.least_change = (
            optimizer.tolerance_grad,
            optimizer.tolerance_change,
        )
        self.memory = Memory(self.state, flat, optimizer.history_size)
        self.users_errors = np.geterr()

    @classmethod
    def prepare(cls, optimizer: paddle.optimizer.LBFGS, closure: Callable[[], Any]) -> Step | None:
        """The step, or None if anything is unusual, so that Paddle's own must run."""
        if not (lbfgs.is_stock(optimizer) and callable(closure) and system.may_make_executable()):
            return None
        if FLAGS["FLAGS_check_nan_inf"] or not (flat := FlatParameters.of(optimizer)):
            return None
        step = cls(optimizer, closure, flat)
        return step if step._has_plain_settings() and step.memory.load() else None

    def _has_plain_settings(self) -> bool:
        limits = self.most_evaluations, self.least_gradient, self.least_change
        return (
            all(type(x) is int and x > 0 for x in (self.most_iterations, self.memory.capacity))
            and all(isinstance(x, int | float) for x in limits)
            and type(self.rate) in (int, float)
            and self.search in (None, "strong_wolfe")
        )

    def run(self) -> Any:
        """Take the step, and return what the closure gave first."""
        self.state.setdefault("func_evals", 0)
        self.state.setdefault("n_iter", 0)
        with paddle.no_grad(), np.errstate(all="ignore"):
            first = self._call_closure()
            loss = float(first)
            self.state["func_evals"] += 1
            gradient = self.flat.gradient()
            if not largest(gradient) <= self.least_gradient:
                try:
                    self._iterate(first, loss, gradient)
                finally:
                    self.memory.store_coefficients()
        return first

    def _iterate(self, first: Any, loss: float, gradient: Vector) -> None:
        state, memory, evaluations = self.state, self.memory, 1
        for remaining in reversed(range(self.most_iterations)):
            state["n_iter"] += 1
            is_first, previous_loss = state["n_iter"] == 1, loss
            if is_first:
                _ = first.dtype  # Paddle fails here if the closure returns a Python number.
            direction = memory.next_direction(gradient, is_first)
            memory.length = self.rate
            if is_first:
                memory.length = min(1.0, 1.0 / np.add.reduce(abs(gradient))) * self.rate
            start = Trial(0, loss, gradient, dot(gradient, direction))
            if start.slope > -self.least_change:
                break
            if self.search:
                (memory.length, loss, gradient, _), used = self._search(start, direction)
            else:
                self.flat.write(self.flat.read() + direction * memory.length)
                if used := min(remaining, 1):
                    loss, gradient = self._evaluate()
            evaluations += used
            state["func_evals"] += used
            if (
                largest(gradient) <= self.least_gradient
                or largest(direction * memory.length) <= self.least_change
                or abs(loss - previous_loss) < self.least_change
                or evaluations >= self.most_evaluations
            ):
                break
        memory.store(previous_loss)

    def _search(self, start: Trial, direction: Vector) -> tuple[Trial, int]:
        """Move to the best point of a line search. Returns it, and the number of evaluations."""
        flat, origin = self.flat, self.flat.read()

        def evaluate_at(length: Scalar) -> tuple[float, Vector]:
            flat.write(origin + direction * length)
            found = self._evaluate()
            flat.write(origin)
            return found

        search = LineSearch(evaluate_at, start, direction)
        best = search.run(self.memory.length)
        flat.write(origin + direction * best.length)
        return best, search.evaluations

    def _evaluate(self) -> tuple[float, Vector]:
        return float(self._call_closure()), self.flat.gradient()

    def _call_closure(self) -> Any:
        with paddle.enable_grad(), np.errstate(**self.users_errors):
            return self.closure()
