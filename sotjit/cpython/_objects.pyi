from types import CodeType
from typing import Any

MISSING: Any

def lookup(cls: type, name: str, /) -> Any:
    """The class attribute `name` from the MRO of `cls`, without binding it, or MISSING."""

def instance_dict(instance: object, /) -> dict[str, Any]:
    """An instance's `__dict__`, read without running any of its class's Python code."""

def is_generic(method: object, /) -> bool:
    """Whether this `__getattribute__`, `__setattr__` or `__delattr__` does what object's does."""

def distinct(leading: int, offset: int, /, *objects: object) -> bool:
    """Whether each of the first `leading` objects occurs only once in `objects`.

    An object is known by the pointer at `offset` in it, or by its identity if either is 0.
    """

def set_handled(exception: BaseException | None, /) -> None:
    """Set what `sys.exception()` returns."""

def enter(code: CodeType, start: int, state: list[Any], /) -> Any:
    """Run a resume function with the globals and closure of the function at `state[start]`."""
