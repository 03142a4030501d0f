from typing import Any

def configure(deciding_words: dict[object, bytes], /) -> None:
    """Tell fast paths which words of memory decide each getter of a tensor."""

def run(code: bytes, constants: tuple[Any, ...], memory: list[Any], state: list[Any], /) -> Any:
    """Run a checklist on a state. Return the fragment body's result, or None if a guard fails."""

def diagnose(
    code: bytes, constants: tuple[Any, ...], memory: list[Any], state: list[Any], /
) -> tuple[int, tuple[Any, ...]] | None:
    """Run a checklist's guards only, and return None if all hold.

    Otherwise return the index of the instruction that failed, and the registers filled so far.
    """
