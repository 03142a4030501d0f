"""Calls of Python functions that are about to be interpreted, and generators."""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.values.base import AbstractHeap, Emitter, Object, Value
from sotjit.values.containers import Mapping, Sequence


@dataclass
class Invocation:
    """A call of a Python function, with its arguments bound to the first local slots."""

    function: Object
    code: types.CodeType
    arguments: list[Value]
    namespace: Mapping | None = None  # For the body of a class.


class Generator(Object):
    """A symbolic generator that the traced code made.

    It can be reconstructed only if it has not started. From its first resumption on, `frame` is its
    interpreter frame.
    """

    frame: Any = None
    finished = False
    running = False

    def __init__(
        self,
        heap: AbstractHeap,
        invocation: Invocation,
        args: list[Value],
        kwargs: dict[str, Value],
    ) -> None:
        super().__init__(heap, types.GeneratorType)
        self.invocation, self.args, self.kwargs = invocation, args, kwargs
        self.escapes = Break(graph_breaks.GENERATOR, origin=heap.origin())

    def create(self, out: Emitter) -> str:
        function = self.invocation.function
        is_ours = self.cls is not types.GeneratorType or (
            function.source and function.source.trusted
        )
        if self.frame or self.finished or is_ours:
            raise self.escapes
        args, kwargs = Sequence(self.heap, tuple, self.args), self.heap.mapping(self.kwargs)
        return out.define(self, "{}(*{}, **{})", function, args, kwargs)
