from collections.abc import Callable

def configure(lasting_class: type, is_users: Callable[[object], bool], /) -> None:
    """Name the class that is looked into only at the top, and the callbacks that count."""

def may_finalize(*objects: object) -> bool:
    """Whether freeing one of them, with all that it holds, could run a finalizer."""

def last_may_finalize(*objects: object) -> bool:
    """The same for those that only the caller and one container refer to."""

def are_last(*objects: object) -> bool:
    """Whether only the caller and one container refer to each."""

def last_references(objects: list[object], /) -> tuple[bool | None, ...]:
    """For each that only this list and one container refer to, whether it may finalize."""
