from collections.abc import Callable
from typing import Any

class Aborted(BaseException):
    """A graph was left half-way. The argument is the exception that a signal handler raised."""

def hold(abortable: bool = False, /) -> None:
    """Make signal handlers wait. If `abortable`, `abort_if_interrupted` runs them."""

def release() -> BaseException | None:
    """Run the handlers that have waited, and later ones at once. Gives what one raised."""

def poll() -> BaseException | None:
    """Run the handlers that have waited, and hold later ones. Gives what one raised."""

def abort_if_interrupted() -> None:
    """In an abortable hold, poll, and raise `Aborted` if a handler has raised."""

def defer(error: BaseException, /) -> None:
    """Have the next `release` or `poll` give this exception."""

def call_held(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call it while handlers wait. They run at the first Python instruction after it."""
