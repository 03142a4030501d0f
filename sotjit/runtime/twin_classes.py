"""Makes a decorated Layer's class act as the user's class.

A decorated Layer, the *twin*, shares its `__dict__` with the original, which stays undecorated. So
only its class can tell a call to go through the JIT, and it needs a subclass. The program should
never notice that one: `type(twin).scale = 2` sets the attribute on the user's class, and
`type(twin)(...)` makes a plain Layer.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import operator
from typing import Any


class TwinClass(type):
    """The metaclass of a twin's class, which forwards all its uses to the user's class."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: Any, **options: Any) -> Any:
        """Make a subclass of a twin's class derive from the user's class instead."""
        return type(name, tuple(map(users_class, bases)), namespace, **options)

    def __getattribute__(cls, name: str) -> Any:
        if name == "__copy__":  # `copy.copy` looks for it on the class.
            return type.__getattribute__(cls, name)
        if name == "__signature__":  # Otherwise `inspect` would take that of `__call__` below.
            return inspect.signature(users_class(cls))
        return getattr(users_class(cls), name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(users_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(users_class(cls), name)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return users_class(cls)(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return users_class(cls) is users_class(other)

    def __hash__(cls) -> int:
        return hash(users_class(cls))

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(users_class(cls), instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(users_class(cls), subclass)


def users_class(cls: Any) -> Any:
    """The user's class behind a twin's class. Any other value is returned unchanged."""
    return type.__getattribute__(cls, "__bases__")[-1] if isinstance(cls, TwinClass) else cls


def derive(mixin: type, cls: type, namespace: dict[str, Any]) -> type:
    """Create a twin's class from a mixin and the user's class, without running their metaclass."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type.__new__(_metaclass(type(cls)), cls.__name__, (mixin, cls), names | namespace)


@functools.cache
def _metaclass(users: type[type]) -> type[type]:
    metaclass = TwinClass if users is type else type(users.__name__, (TwinClass, users), {})
    copyreg.pickle(metaclass, lambda cls: (operator.getitem, ([users_class(cls)], 0)))
    return metaclass
