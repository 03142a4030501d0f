"""Snapshots of all the Python state that a loop's next turn could read, for comparing two turns.

A snapshot maps the path to each value, such as frame 0, local 3, item 1, to a `Place`. The walk
goes through every attribute of a symbolic value but a few that it knows not to matter. So a new
kind of value can only make two states differ, and never hides a difference.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from sotjit.cpython.liveness import is_live
from sotjit.graph.sizes import Sym
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.memo.call_keys import has_attributes
from sotjit.values.base import Constant, Opaque, Value
from sotjit.values.heap import Heap
from sotjit.values.invocations import Invocation
from sotjit.values.symbolic_lists import Rows, SymbolicList
from sotjit.values.tensors import Tensor

Path: TypeAlias = tuple[Hashable, ...]
_Setter: TypeAlias = Callable[[Any], None]

# These attributes serve reports, guards and breaks, or repeat what others say.
_BOOKKEEPING = frozenset(
    """heap t real source serial observed origin escapes escape_break needs_origin version writes
    listing instructions instruction_count loop summary_builder break_frame""".split()
)
_PLAIN = (bool, int, str, bytes, Sym, frozenset)


class Place(NamedTuple):
    """One value in the state. Two states are alike only if their `form`s are equal."""

    value: Any
    form: object
    replace: _Setter


Snapshot: TypeAlias = dict[Path, Place]


def snapshot(heap: Heap, frames: list[Frame], growing: Mapping[Any, int]) -> Snapshot:
    """Describe the state at the head of the loop in the last frame.

    Of each `growing` list, only the item at the given end counts.
    """
    top, found, seen = frames[-1], Snapshot(), dict[int, Path]()
    seen[id(top)] = ()  # Its generator, if it has one, leads back to it.
    pending: list[tuple[Path, Any, _Setter]] = [
        (("local", slot), value, functools.partial(top.locals.__setitem__, slot))
        for slot, value in enumerate(top.locals)
        if is_live(top.listing, top.index + 1, slot)
    ]
    roots = top.stack, top.function, frames[:-1], [*heap.mutated]
    pending += (((k,), root, _fixed) for k, root in enumerate(roots))
    while pending:
        path, value, replace = pending.pop()
        form: object
        if _is_leaf(value) and not (isinstance(value, Value) and value in heap.mutated):
            form = _form_of_leaf(value)
        elif not isinstance(value, tuple) and id(value) in seen:
            form = "same as", seen[id(value)]
        else:
            seen[id(value)] = path
            children = [*_children(value, replace, growing)]
            form = type(value), tuple(key for key, _, _ in children)
            pending += (((*path, key), child, setter) for key, child, setter in children)
        found[path] = Place(value, form, replace)
    return found


def _fixed(_: object) -> None:
    raise AssertionError("a root of the state is never replaced")


def _is_leaf(value: object) -> bool:
    if isinstance(value, Value):
        return bool(value.source) or isinstance(value, Constant | Opaque)
    return not isinstance(value, list | tuple | deque | dict | Frame | Invocation | Rows)


def _form_of_leaf(value: object) -> object:
    if isinstance(value, Value):
        return "value"  # A lazy one may be forced later, so the caller compares these.
    if isinstance(value, set):
        return frozenset(value)
    return (type(value), value) if isinstance(value, _PLAIN) else id(value)


def _children(
    value: Any, replace: _Setter, growing: Mapping[Any, int]
) -> Iterator[tuple[Hashable, Any, _Setter]]:
    if isinstance(value, tuple):
        for k, item in enumerate(value):
            yield k, item, lambda new, k=k: replace((*value[:k], new, *value[k + 1 :]))  # type: ignore[misc]
        return
    if isinstance(value, SymbolicList) and value in growing:
        end = growing[value]
        yield end, value.entries[end], functools.partial(value.entries.__setitem__, end)
        return
    holder: Any = value if isinstance(value, list | deque | dict) else vars(value)
    keys: Any = range(len(holder)) if isinstance(holder, list | deque) else holder
    if isinstance(value, Tensor):
        keys = [key for key in ("fields", "gradient") if holder.get(key)]
        keys += ["namespace"] * has_attributes(value)
    elif isinstance(value, Rows):
        keys = ["tensor", "count"]
    elif holder is not value:
        keys = sorted(holder.keys() - _BOOKKEEPING)
    for key in keys:
        yield key, holder[key], functools.partial(holder.__setitem__, key)
