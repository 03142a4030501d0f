from collections.abc import Callable
from typing import Any

def commit(checks: tuple[tuple[Any, ...], ...], /, *mutations: tuple[Any, ...]) -> bool:
    """Call each (function, *args), unless some (expected, function, *args) gives another object."""

def augment(
    operator: Callable[[Any, Any], Any],
    operand: object,
    read: Callable[..., Any],
    write: Callable[..., Any],
    /,
    *location: object,
) -> None:
    """`write(*location, operator(read(*location), operand))`"""

def is_only_thread() -> bool:
    """Whether the interpreter has no other thread."""
