"""Faults of sotjit's own: raised under SOTJIT_STRICT, and otherwise reported once."""

from __future__ import annotations

import traceback
import warnings

from sotjit import config

_reported: set[tuple[str, int | None]] = set()


class InternalError(RuntimeError):
    """sotjit failed on code that it should have handled."""


class SotjitWarning(UserWarning):
    """Some code runs in CPython for a reason that is worth knowing."""


def report_internal(error: Exception, where: str) -> None:
    message = (
        f"sotjit failed on {where} with {type(error).__name__}: {error}\n"
        "This is a fault in sotjit. Please report it with the output of `sotjit info`, the "
        "function's source and the traceback that SOTJIT_STRICT=1 gives."
    )
    if config.switch("SOTJIT_STRICT"):
        raise InternalError(message) from error
    last = traceback.extract_tb(error.__traceback__)[-1]
    if (last.filename, last.lineno) not in _reported:
        _reported.add((last.filename, last.lineno))
        warnings.warn(f"{message} The code runs eagerly.", SotjitWarning, stacklevel=2)
