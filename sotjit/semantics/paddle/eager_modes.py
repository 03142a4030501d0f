"""Falls back to CPython while Paddle is in a mode that needs each op to run by itself."""

from __future__ import annotations

from collections.abc import Callable

from sotjit.directives.graph_breaks import Origin, Reason
from sotjit.semantics.python.constant_folding import read_now
from sotjit.semantics.tracer import Tracer


class ModeIsOn(Exception):
    """Raised to run the code uncompiled for as long as `is_on()` stays true."""

    def __init__(self, is_on: Callable[[], bool], reason: Reason, origin: Origin) -> None:
        self.is_on, self.reason, self.origin = is_on, reason, origin


def require_off(t: Tracer, is_on: Callable[[], bool], reason: Reason) -> None:
    if read_now(t, is_on).python():
        raise ModeIsOn(is_on, reason, t.origin())
