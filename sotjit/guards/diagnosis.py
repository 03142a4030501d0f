"""Finds the guard that keeps a call from using a fragment."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from sotjit.cpython._objects import MISSING
from sotjit.guards import _checker
from sotjit.guards.checks import Guards
from sotjit.guards.compiler import Checklist, new_memory
from sotjit.guards.sources import Aspect
from sotjit.guards.statements import GuardStatement, Role, statement_at, statements

# For a read that only the fragment's body needs.
_ALL_EXISTS = GuardStatement(
    "all that the code uses still exists", "what the code uses", None, Aspect.VALUE, Role.ROUTINE
)


class Mismatch(NamedTuple):
    """The first guard of a fragment that fails for some call, and the value that it found."""

    held: int  # How many guards came before it.
    guard: GuardStatement
    found: object  # What its subject now is, or MISSING.


class Diagnosis:
    """Lists a fragment's guards and finds the one that fails, for reports.

    It keeps no object alive that the fragment does not.
    """

    def __init__(self, guards: Guards, checklist: Checklist) -> None:
        self._guards, self._statements = Guards(), list[GuardStatement]()
        self._guards.checks, self._guards.symbols = guards.checks, guards.symbols
        if checklist.holds_weakly:  # The guards themselves would keep that object alive.
            self.statements()
        self.ends, self.subjects = checklist.ends, checklist.subjects
        self.code, self.constants = checklist.code.tobytes(), tuple(checklist.constants)

    def statements(self) -> list[GuardStatement]:
        """The fragment's guards in words.

        They are made lazily, as a model has tens of thousands.
        """
        if (guards := self._guards).checks:
            self._statements, self._guards = statements(guards), Guards()
        return self._statements

    def _statement(self, at: int) -> GuardStatement:
        return statement_at(self._guards, at) if self._guards.checks else self._statements[at]

    def explain(self, state: list[Any]) -> Mismatch | None:
        """The first guard that fails for this state, or None if all hold."""
        if (failure := _checker.diagnose(self.code, self.constants, new_memory(), state)) is None:
            return None
        instruction, registers = failure
        at = bisect.bisect_right(self.ends, instruction)
        if at == len(self.ends):
            return Mismatch(at, _ALL_EXISTS, MISSING)
        about = self.subjects[at]
        if about >= len(registers):
            return Mismatch(at, self._statement(at), MISSING)
        found = self.constants[~about] if about < 0 else registers[about]
        return Mismatch(at, self._statement(at), found)
