"""Follows the references to existing objects that a trace drops.

Eager frees an object as its last reference goes, but a fragment holds all that it has read until
its end. That shows in two ways:

    holder.clear()                      A finalizer runs. The graph breaks there, so that CPython
                                        drops the reference. Otherwise a guard says that none runs.
    cache[k] = concat([cache[k], key])  Memory is freed. If that is much, the fragment ends early
                                        (`runtime.fragment_cuts`).

A reference is dropped by a mutation, or by the frames: a variable or an argument that nothing
outside the call refers to is *owned*, and goes when the last frame lets go of it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from sotjit.cpython import _finalizers
from sotjit.cpython._objects import instance_dict
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim, Guards
from sotjit.guards.sources import Call, Source
from sotjit.values.atomicity import TracePoint

# By the id of each variable's object that only the state refers to: whether it may finalize.
Owned = dict[int, bool]

_DEPTH, _WIDTH = 4, 1024  # Of the containers that are searched for tensors.


def _is_users(callback: Any) -> bool:
    """Whether a weak reference's callback is the user's, and not sotjit's own cache cleanup."""
    if type(callback) is functools.partial:
        callback = callback.func
        if type(getattr(callback, "__self__", None)) is dict:
            return False
    return not markers.is_own(getattr(callback, "__code__", None))


# A Layer is much to search, and hardly ever goes with an object that refers to it.
_finalizers.configure(paddle.nn.Layer, _is_users)


class Drop(NamedTuple):
    """A reference to `old` that the trace drops. `new` replaces it, and may hold parts of it."""

    old: Any
    new: Any
    at: TracePoint


class Lifetimes:
    """The references to external objects that one trace drops, and the objects its frames own."""

    def __init__(self) -> None:
        self.drops: list[Drop] = []
        self.displaced: dict[Source, None] = {}  # What mutations dropped. None has a finalizer.
        self.variables: list[Any] = []  # The values that the frames start with.
        self.owned: Owned = {}
        self.holders = 1  # Of each variable: the state, and in a region the running frame too.
        # The ids of objects assumed to be out of other threads' reach.
        self.private: set[int] = set()
        # The owned variables still held that have a finalizer, and those that hold tensors.
        self.finalizable: list[Any] = []
        self.with_tensors: list[Any] = []

    def start(self, variables: list[Any], owned: Owned, holders: int = 1) -> None:
        self.variables, self.owned, self.holders = variables, owned, holders
        for value in {id(x.real): x for x in variables if id(x.real) in owned}.values():
            if owned[id(value.real)]:
                self.finalizable.append(value)
            elif next(tensors_in(value.real), None) is not None:
                self.with_tensors.append(value)

    def is_private(self, value: Any) -> bool:
        """Whether no other thread can reach this external object. A yes is guarded later."""
        if value.is_thread_local:
            return True
        if is_owned := id(value.real) in self.owned:
            self.private.add(id(value.real))
        return is_owned

    def displace(self, old: Any, new: Any, at: TracePoint) -> None:
        """Log that a mutation drops `old`, or break the graph if that may run a finalizer."""
        if old.source and not old.source.trusted:
            if _finalizers.may_finalize(old.real):
                raise Break(graph_breaks.FINALIZER, type(old.real).__name__)
            self.displaced[old.source] = None
        self.drops.append(Drop(old, new, at))

    def require_held(self, held: set[int], at: TracePoint) -> None:
        """Break the graph if the frames have dropped an owned object that has a finalizer.

        `held` has the ids of the objects that the frames still refer to.
        """
        for value in self.finalizable:
            if id(value.real) not in held:
                reason = replace(graph_breaks.FREED_VARIABLE, is_silent=not at.nodes)
                raise Break(reason, type(value.real).__name__)

    def release_tensors(self, held: set[int], at: TracePoint) -> None:
        self.drops += (Drop(x, None, at) for x in self.with_tensors if id(x.real) not in held)
        self.with_tensors = [x for x in self.with_tensors if id(x.real) in held]

    def add_guards(self, guards: Guards, held: set[int]) -> None:
        """Guard, once the trace ends, that no drop runs a finalizer and private objects stay so.

        Guards that count references go first, before other guards take references of their own.
        """
        if sources := tuple(self.displaced):
            guards.require(_frees_quietly(sources[0], Call(_finalizers.may_finalize, sources)))
        kept = held | {id(x.real) for x in self.finalizable}
        if sources := tuple(x.source for x in self.variables if id(x.real) not in kept):
            test = Call(_finalizers.last_may_finalize, (self.holders, *sources))
            guards.checks.insert(0, _frees_quietly(sources[0], test))
        if sources := tuple(x.source for x in self.variables if id(x.real) in self.private):
            test = Call(_finalizers.are_last, (self.holders, *sources))
            guards.checks.insert(0, Claim(sources[0], "is known to this call alone", test))


def _frees_quietly(first: Source, test: Source) -> Claim:
    return Claim(first, "and all else that is dropped has no finalizer", test, False)


def tensors_in(real: Any, depth: int = _DEPTH) -> Iterator[paddle.Tensor]:
    """The tensors that an object holds, without running any of the user's code."""
    cls = type(real)
    if issubclass(cls, paddle.Tensor):
        yield real
        return
    parts: list[Any] = []
    if depth and (base := next((x for x in (list, tuple, dict) if issubclass(cls, x)), None)):
        parts = [*(dict.values(real) if base is dict else base.__iter__(real))]
    elif depth and _is_plain_instance(cls):
        parts = [*instance_dict(real).values()]
    for part in parts[:_WIDTH]:
        yield from tensors_in(part, depth - 1)


def _is_plain_instance(cls: type) -> bool:
    read = functools.partial(type.__getattribute__, cls)
    is_lasting = any(base is type or base is paddle.nn.Layer for base in read("__mro__"))
    return bool(read("__dictoffset__")) and read("__module__") != "builtins" and not is_lasting
