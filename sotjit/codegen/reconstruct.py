"""Reconstruction: emits the code that makes real objects for virtual values that escape."""

from __future__ import annotations

from typing import Any

from sotjit.codegen.function_writer import FunctionWriter
from sotjit.graph.ir import Var
from sotjit.values.base import Value


class Reconstructor:
    """Turns symbolic values into Python expressions, and collects the statements they need.

    External values are read through `writer` before the graph runs. The statements in `lines`, and
    then `last_lines`, run after it.
    """

    def __init__(self, writer: FunctionWriter) -> None:
        self.writer = writer
        self.lines: list[str] = []
        self.last_lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.outputs: dict[Var, bool] = {}  # Whether each is needed as a tensor.

    def __call__(self, part: Any) -> str:
        if isinstance(part, Var):
            self.outputs[part] = True
            return part.name
        if not isinstance(part, Value):
            return self.writer.expression(part)
        if part.source:
            return self.writer.expression(part.source)
        return self.names.get(part) or part.reconstruct(self)

    def number(self, var: Var) -> str:
        self.outputs.setdefault(var, False)
        return var.name

    def _format(self, form: str, parts: tuple[Any, ...]) -> str:
        return form.format(*map(self, parts))

    def define(self, value: Value, form: str, *parts: Any) -> str:
        text = self._format(form, parts)
        if value not in self.names:  # Its parts may have led back to it.
            self.names[value] = text if text.isidentifier() else self._assign(text)
        return self.names[value]

    def _assign(self, expression: str) -> str:
        self.lines.append(f"v{len(self.names)} = {expression}")
        return f"v{len(self.names)}"

    def run(self, form: str, *parts: Any) -> None:
        self.lines.append(self._format(form, parts))

    def later(self, form: str, *parts: Any) -> None:
        self.last_lines.append(self._format(form, parts))
