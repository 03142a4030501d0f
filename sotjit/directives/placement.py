"""The markers for placement, sharding and precision.

They only set `marks.active`, so undecorated code is unchanged. The tracer follows them as ordinary
Python, which is why marks survive inlined calls and graph breaks.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import paddle

from sotjit.graph.ir import Marks
from sotjit.graph.marks import active

F = TypeVar("F", bound=Callable[..., Any])
Changes = tuple[tuple[str, Any], ...]  # Fields of `Marks`, with their new values.


class MarkScope:
    """A context manager and decorator that sets placement or precision marks on the ops inside.

    It may be reused and nested.
    """

    def __init__(self, changes: Changes) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        marks = getattr(active, "marks", None)
        fields: dict[str, Any] = dict(zip(Marks._fields, Marks() if marks is None else marks))
        fields.update(self.changes)
        active.outer = None if marks is None else (marks, active.outer)
        active.marks = Marks(**fields)

    def __exit__(self, *exception: object) -> None:
        if active.outer is None:  # Leave no trace, as all translated code guards on these.
            del active.marks, active.outer
        else:
            active.marks, active.outer = active.outer

    def __call__(self, target: F) -> F:
        if not callable(target):
            raise TypeError(f"expected a callable, not {target!r}")
        return lookalike(target, self.changes)


def shard_guard(index: int = -1, stage: int = -1) -> MarkScope:
    """Mark the ops inside with a device index and a pipeline stage. -1 leaves a field unmarked."""
    for name, value in (("index", index), ("stage", stage)):
        if type(value) is not int or value < -1:
            raise ValueError(f"{name} cannot be {value!r}; the valid values are -1, 0, 1, 2...")
    return MarkScope(
        (("device_index", None if index < 0 else index), ("stage", None if stage < 0 else stage))
    )


def fp16_guard() -> MarkScope:
    """Mark the ops inside as those that `precision="mixed"` runs in half precision."""
    return MarkScope((("half", True),))


def shard(op_or_layer: F, strategy: Sequence[Sequence[int]]) -> F:
    """Wrap a function or Layer so that its op is marked with a sharding strategy.

    Args:
        op_or_layer: A function or a Layer. A Layer gives a Layer with the same parameters.
        strategy: For each tensor input, how many ways each dimension is split. A Linear's inputs
            are (x, weight).
    """
    if not isinstance(strategy, tuple | list) or not all(map(_is_splits, strategy)):
        raise ValueError(
            f"strategy cannot be {strategy!r}; it takes one tuple of positive ints for each input, "
            "as in ((1, 1), (1, 8))"
        )
    return MarkScope((("strategy", tuple(tuple(splits) for splits in strategy)),))(op_or_layer)


def _is_splits(splits: object) -> bool:
    return isinstance(splits, tuple | list) and all(type(n) is int and n > 0 for n in splits)


def marked(target: Callable[..., Any], changes: Changes) -> Any:
    """Wrap a callable so that each call runs inside a `MarkScope` with these changes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with MarkScope(changes):
            return target(*args, **kwargs)

    return call


def lookalike(target: Any, changes: Changes) -> Any:
    """Wrap a function or Layer in a `MarkScope`, keeping its signature or its attributes."""
    if isinstance(target, paddle.nn.Layer) and _is_undecorated(target):
        layer = _bare_layer(type(target), changes)
        object.__setattr__(layer, "__dict__", target.__dict__)
        return layer
    return functools.update_wrapper(marked(target, changes), target, updated=())


def _is_undecorated(layer: Any) -> bool:
    return inspect.isfunction(getattr(layer.__call__, "__func__", None))


def _bare_layer(cls: type, changes: Changes) -> Any:
    return object.__new__(_marked_class(cls, changes))


@functools.lru_cache(maxsize=256)
def _marked_class(cls: Any, changes: Changes) -> Any:
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__call__": lookalike(cls.__call__, changes),
        "forward": lookalike(cls.forward, changes),
        "__reduce_ex__": lambda self, _: (_bare_layer, (cls, changes), self.__dict__),
    }
    return type(cls)(cls.__name__, (cls,), namespace)
