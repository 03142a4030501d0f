"""Writes the Python function that runs once a fragment's guards hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sotjit import config
from sotjit.cpython._objects import instance_dict, lookup
from sotjit.guards.checks import Guards
from sotjit.guards.compiler import Checklist
from sotjit.guards.sources import SourceOperand


class FunctionWriter:
    """What the function needs of the state is read with the guards, and passed in."""

    def __init__(self, guards: Guards) -> None:
        guards.drop_implied()
        self.checklist = Checklist(guards)
        self.namespace: dict[str, Any] = {"lookup": lookup, "instance_dict": instance_dict}
        self.parameters = {0: "state"}

    def hold(self, value: object) -> str:
        """A name for an object that the function keeps alive."""
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def expression(self, part: SourceOperand) -> str:
        """An expression for a source, a `Sym` or a constant."""
        if part is None or type(part) is bool or (type(part) is int and 0 <= part < 2**63):
            return repr(part)
        if (location := self.checklist.locate(part)) >= 0:
            return self.parameters.setdefault(location, f"r{location}")
        self.namespace[f"c{~location}"] = self.checklist.constants[~location]
        return f"c{~location}"

    def function(self, body: Sequence[str], filename: str) -> Callable[[list[Any]], Any]:
        """A function of the state that gives None if a guard fails, and else runs the body."""
        source = "\n    ".join([f"def fragment({', '.join(self.parameters.values())}):", *body])
        config.logger("bytecode").info("%s:\n%s", filename, source)
        exec(compile(source, filename, "exec"), self.namespace)
        return self.checklist.finish(self.namespace.pop("fragment"), list(self.parameters))
