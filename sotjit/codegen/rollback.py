"""Undoes a graph that fails at run time, so that CPython can run the code and raise for real.

The journal is replayed only after the graph, so all there is to undo is its writes to inputs and
its random draws.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit import errors
from sotjit.codegen.resume import Resume
from sotjit.codegen.side_effects import RETRY
from sotjit.graph.data_sizes import CheckFailed
from sotjit.guards.failed_checks import FailedChecks

Checkpoint = tuple[Any, list[tuple[paddle.Tensor, paddle.Tensor]], list[tuple[paddle.Tensor, bool]]]


def checkpoint(
    uses_rng: bool, written: Sequence[paddle.Tensor], flagged: Sequence[paddle.Tensor]
) -> Checkpoint:
    """Copy what a graph will change: tensors, their `stop_gradient`, and the random state."""
    generators = paddle.get_rng_state() if uses_rng else None
    copies = [(t, t.detach().clone()) for t in written]
    return generators, copies, [(t, t.stop_gradient) for t in flagged]


class Rollback:
    """Handles an exception from a graph: restores the checkpoint, and has CPython run the code.

    `expected` says that the graph has a node that may fail on its data. Otherwise the failure is
    sotjit's own, and the code runs again only if the graph is `repeatable`.
    """

    def __init__(
        self,
        fallback: Callable[[], Resume],
        expected: bool,
        repeatable: bool,
        where: str,
        failed_checks: FailedChecks | None,
    ):
        self.fallback, self.expected, self.repeatable = fallback, expected, repeatable
        self.where, self.failed_checks = where, failed_checks

    def __call__(self, state: list[Any], error: Exception, saved: Checkpoint | None) -> Any:
        if not self.expected:
            if not self.repeatable or isinstance(error, errors.InternalError):
                raise error
            if not isinstance(error, MemoryError | RecursionError | OverflowError):
                errors.report_internal(error, f"the graph of {self.where}")
        elif isinstance(error, errors.InternalError):
            raise error
        if self.failed_checks:
            self.failed_checks.count(error.symbol if isinstance(error, CheckFailed) else None)
        generators, copies, flags = saved or (None, [], [])
        if generators:
            paddle.set_rng_state(generators)
        for tensor, before in copies:
            if tensor.numpy().tobytes() != before.numpy().tobytes():
                paddle.assign(before, tensor.detach())
        for tensor, stop_gradient in flags:
            tensor.stop_gradient = stop_gradient
        if self.failed_checks and self.failed_checks.is_strict and self.failed_checks.is_retired:
            return RETRY
        return self.fallback(), state
