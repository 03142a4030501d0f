"""SOTJIT_SELF_CHECK: checks that a trace which was memoised or rewound equals a fresh one."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Hashable
from typing import Any

from sotjit.codegen.fragment import FragmentWriter
from sotjit.directives import markers
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import Guard
from sotjit.guards.sources import Source
from sotjit.guards.statements import statements
from sotjit.values.immutables import is_constant


def require_same(quick: FragmentWriter, plain: FragmentWriter) -> None:
    """Raise unless the `quick` trace has the graph of the `plain` one, and at least its guards."""
    if changes := [*difflib.unified_diff(_listing(plain), _listing(quick), lineterm="", n=1)]:
        raise AssertionError(
            "\n".join(["reusing traced work has changed the trace:", *changes[:20]])
        )
    forms, guards = _GuardNumbering(), plain.t.heap.guards
    present = set(map(forms.of, quick.t.heap.guards.checks))
    for at, guard in enumerate(guards.checks):
        if forms.of(guard) not in present:
            raise AssertionError(
                f"reusing traced work has lost the guard {statements(guards)[at].text}"
            )


def _listing(writer: FragmentWriter) -> list[str]:
    nodes = writer.graph.nodes if writer.graph else []
    # Where there is no frame of the user's, the line goes by which frames could be suspended.
    line = lambda node: None if markers.is_library_file(node.filename) else node.lineno
    lines = [f"{node} at {line(node)}, {node.grad_enabled}, {node.marks}" for node in nodes]
    outputs = [*writer.out.outputs]
    return [*lines, f"{outputs}, {len(writer.out.lines)} lines, {len(writer.results)} results"]


class _GuardNumbering:
    """Value numbering for guards and sources: structurally equal ones get the same number."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.known: dict[Source | Guard, Hashable] = {}

    def of(self, part: Any) -> Hashable:
        if type(part) in (tuple, list):
            return tuple(map(self.of, part))
        if not issubclass(type(part), Source | Guard):
            return repr(part) if type(part) is Sym or is_constant(part) else id(type(part))
        if part not in self.known:
            fields = (each.name for each in dataclasses.fields(part) if each.name != "label")
            form = type(part), *(self.of(getattr(part, name)) for name in fields)
            self.known[part] = "number", self.numbers.setdefault(form, len(self.numbers))
        return self.known[part]
