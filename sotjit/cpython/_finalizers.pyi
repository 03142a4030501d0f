from collections.abc import Callable

def configure(lasting_class: type, is_users: Callable[[object], bool], /) -> None:
    """Set up the search for finalizers.

    Instances of `lasting_class` are searched only when passed directly, and `is_users` says whether
    a weak reference's callback counts as a finalizer.
    """

def may_finalize(*objects: object) -> bool:
    """Whether freeing any of the objects, with all that it holds, could run a finalizer."""

def last_may_finalize(holders: int, /, *objects: object) -> bool:
    """Like `may_finalize`, but only for objects held by just the caller and `holders`."""

def are_last(holders: int, /, *objects: object) -> bool:
    """Whether each object is referred to only by the caller and by that many containers."""

def last_references(holders: int, objects: list[object], /) -> tuple[bool | None, ...]:
    """For each object, whether freeing it may run a finalizer, or None if it is shared.

    Shared means that more than this list and `holders` other containers refer to it.
    """
