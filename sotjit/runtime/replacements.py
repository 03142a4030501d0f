"""Library code that the frame hook replaces with sotjit's own: the step of L-BFGS.

Replacing the frame, and not the method, also serves a subclass's `super().step(closure)` and
callers inside libraries. Outside compiled code, Paddle stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

from sotjit.codegen.resume import Resume
from sotjit.config import Options
from sotjit.lbfgs import Step
from sotjit.paddle_compat import lbfgs
from sotjit.runtime.policy import State


def replaces(code: CodeType, options: Options) -> bool:
    """Only the native backend does, as the others round exactly as Paddle does."""
    return code is lbfgs.STEP.__code__ and options.backend in ("auto", "native")


def fragment(scope: object) -> Callable[[State], tuple[Resume, State] | None]:
    """A fragment that takes the step, with the closure hooked. It declines an unusual optimizer."""

    def take_step(state: State) -> tuple[Resume, State] | None:
        step = Step.prepare(*state[1])
        return (Resume(lambda _: step.run(), scope, True), state) if step else None

    return take_step
