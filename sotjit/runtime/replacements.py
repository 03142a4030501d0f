"""Library code that the frame hook replaces with sotjit's own: the step of L-BFGS.

Replacing the frame, and not the method, also serves a subclass's `super().step(closure)` and
callers inside libraries. `--auto` has no hook at calls, so it replaces the method once that is hot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from sotjit.codegen.resume import Resume
from sotjit.config import Options
from sotjit.lbfgs import Step
from sotjit.paddle_compat import lbfgs, patches
from sotjit.runtime.policy import State
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule


def replaces(code: CodeType, options: Options) -> bool:
    """Only the native backend does, as the others round exactly as Paddle does."""
    return code is lbfgs.STEP.__code__ and options.backend in ("auto", "native")


def fragment(scope: object) -> Callable[[State], tuple[Resume, State] | None]:
    """A fragment that takes the step, with the closure hooked. It declines an unusual optimizer."""

    def take_step(state: State) -> tuple[Resume, State] | None:
        step = Step.prepare(*state[1])
        return (Resume(lambda _: step.run(), scope, True), state) if step else None

    return take_step


def take_over_lbfgs(options: Options) -> None:
    if options.is_native and not patches.is_applied(patches.PatchGroup.LBFGS):
        patches.wrap_lbfgs_step(_replaced_step)


@functools.cache
def _replaced_step(paddles: FunctionType) -> Callable[..., Any]:
    @functools.wraps(paddles)
    def step(self: Any, closure: Callable[[], Any]) -> Any:
        own = (
            patches.is_applied(patches.PatchGroup.LBFGS) and is_bare and Step.prepare(self, closure)
        )
        return own.run() if own else paddles(self, closure)

    is_bare = paddles is lbfgs.METHOD  # The program has not wrapped it.
    rule(step)(functools.partial(wrapper_rules.call_wrapped, paddles))
    return step
