"""Writes the Python function that runs once a fragment's guards hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sotjit import config
from sotjit.cpython._objects import instance_dict, lookup
from sotjit.guards.checks import Guards
from sotjit.guards.compiler import Checklist
from sotjit.guards.sources import Source, SourceOperand


class FunctionWriter:
    """Compiles a fragment's body, and joins it to the checklist of its guards.

    The checklist also reads the sources that the body uses, and passes them in as arguments.
    """

    def __init__(self, guards: Guards) -> None:
        guards.drop_implied()
        self.guards, self.checklist = guards, Checklist(guards)
        self.namespace: dict[str, Any] = {"lookup": lookup, "instance_dict": instance_dict}
        self.parameters = {0: "state"}

    def hold(self, value: object) -> str:
        """Put an object in the generated function's globals, and return its name there."""
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def expression(self, part: SourceOperand) -> str:
        """The Python expression by which the body refers to a source, a `Sym` or a constant."""
        if part is None or type(part) is bool or (type(part) is int and 0 <= part < 2**63):
            return repr(part)
        if (location := self.checklist.locate(part)) >= 0:
            return self.parameters.setdefault(location, f"r{location}")
        self.namespace[f"c{~location}"] = self.checklist.constants[~location]
        return f"c{~location}"

    def uses(self, source: Source) -> bool:
        """Whether the body so far refers to a source."""
        return self.checklist.locations.get(source) in self.parameters

    def function(self, body: Sequence[str], filename: str) -> Callable[[list[Any]], Any]:
        """Compile `body` into a function of the state, which returns None if a guard fails."""
        source = "\n    ".join([f"def fragment({', '.join(self.parameters.values())}):", *body])
        config.logger("bytecode").info("%s:\n%s", filename, source)
        exec(compile(source, filename, "exec"), self.namespace)
        self.checklist.add_guards(self.guards)  # The checks at a trace's end may require more.
        return self.checklist.finish(self.namespace.pop("fragment"), list(self.parameters))
