from types import CodeType
from typing import Any

MISSING: Any

def lookup(cls: type, name: str, /) -> Any:
    """The attribute as it stands in the first class of the MRO that has it, or MISSING."""

def instance_dict(instance: object, /) -> dict[str, Any]:
    """The instance's own dictionary."""

def is_generic(method: object, /) -> bool:
    """Whether this `__getattribute__`, `__setattr__` or `__delattr__` does what object's does."""

def distinct(leading: int, /, *objects: object) -> bool:
    """Whether each of the `leading` first objects occurs only once."""

def set_handled(exception: BaseException | None, /) -> None:
    """Set what `sys.exception()` returns."""

def enter(code: CodeType, start: int, state: list[Any], /) -> Any:
    """Run a stand-in with the globals and closure of the function at `state[start]`."""
