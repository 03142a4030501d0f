from typing import Any

def run(code: bytes, constants: tuple[Any, ...], memory: list[Any], state: list[Any], /) -> Any:
    """The body's result, or None if a check fails."""

def diagnose(
    code: bytes, constants: tuple[Any, ...], memory: list[Any], state: list[Any], /
) -> tuple[int, tuple[Any, ...]] | None:
    """The number of the instruction that fails and the registers so far, or None."""
