from collections.abc import Callable
from typing import Any

def commit(checks: tuple[tuple[Any, ...], ...], /, *mutations: tuple[Any, ...]) -> bool:
    """Run each mutation, given as (function, *args), with no other thread in between.

    It does nothing and returns False if a check, given as (expected, function, *args), no longer
    gives the expected object.
    """

def augment(
    operator: Callable[[Any, Any], Any],
    operand: object,
    read: Callable[..., Any],
    write: Callable[..., Any],
    /,
    *location: object,
) -> None:
    """Do an augmented assignment atomically: `write(*location, operator(read(*location),
    operand))`.
    """

def is_only_thread() -> bool:
    """Whether the interpreter has no other thread."""
