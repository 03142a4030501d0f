"""Reconstruction: emits the code that makes real objects for virtual values that escape."""

from __future__ import annotations

from typing import Any

from sotjit.codegen.function_writer import FunctionWriter
from sotjit.graph import sizes
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Sym
from sotjit.values.base import Value
from sotjit.values.deferred import element_of


class Reconstructor:
    """Turns symbolic values into Python expressions, and collects the statements they need.

    External values are read through `writer` before the graph runs. The statements in `lines`, and
    then `last_lines`, run after it.
    """

    def __init__(self, writer: FunctionWriter, builder: GraphBuilder) -> None:
        self.writer, self.builder = writer, builder
        self.lines: list[str] = []
        self.last_lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.outputs: dict[Var, bool] = {}  # Whether each is needed as a tensor.

    def __call__(self, part: Any) -> str:
        if isinstance(part, Var):
            self.outputs[part] = True
            return part.name
        if type(part) is Sym and self.builder.assumptions.latest_data_size(part):
            return self._after_the_graph(part)
        if not isinstance(part, Value):
            return self.writer.expression(part)
        if part.source:
            return self.writer.expression(part.source)
        return self.names.get(part) or part.reconstruct(self)

    def number(self, var: Var) -> str:
        self.outputs.setdefault(var, False)
        return var.name

    def _after_the_graph(self, number: Sym) -> str:
        """The expression for a number that depends on data sizes, which the graph must return."""
        symbols = sorted(sizes.symbols_in(number), key=repr)
        values = [
            element_of(self, self.builder.value_of(x))
            if x in self.builder.assumptions.data_sizes
            else self(x)
            for x in symbols
        ]
        function = eval(f"lambda {', '.join(map(repr, symbols))}: {number}", {**sizes.NAMESPACE})
        return f"{self.writer.hold(function)}({', '.join(values)})"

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
