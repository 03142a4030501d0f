"""Trouble that is not the user's: sotjit's own faults and limits, and an unknown Paddle."""

from __future__ import annotations

import functools
import traceback
import warnings

import paddle

from sotjit import config
from sotjit.paddle_compat import versions

_versions_seen: set[str] = set()
_reported: set[tuple[str, int | None]] = set()


class InternalError(RuntimeError):
    """sotjit failed on code that it should have handled."""


class ExportError(RuntimeError):
    """A model has something that cannot run without Python or Paddle."""


class SotjitWarning(UserWarning):
    """Some code runs in CPython for a reason that is worth knowing."""


def check_paddle_version() -> None:
    """Warn once if the installed Paddle is untested, at the user's call of sotjit's API."""
    version = paddle.__version__
    if version not in _versions_seen and version not in versions.TESTED:
        _versions_seen.add(version)
        warnings.warn(
            f"sotjit is tested with Paddle {', '.join(versions.TESTED)}, not {version}. Code that "
            "it does not recognise runs eagerly; SOTJIT_VERIFY=1 checks the rest.",
            SotjitWarning,
            stacklevel=3,
        )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, SotjitWarning, stacklevel=2)


def report_internal(error: Exception, where: str) -> None:
    """Report a fault in sotjit: raise under SOTJIT_STRICT, or else warn once per line."""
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
