"""Runs a program with frozen weights: what depends only on them is made once for each model."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.loader import load


class _Model(NamedTuple):
    derived: tuple[Any, ...]
    packed: tuple[Any, ...]
    watchers: list[weakref.ref[Any]]


class Frozen:
    """Calls `program` with what `prologue` makes of the parameters at `places`, and the inputs."""

    def __init__(self, prologue: Executable, program: Executable, places: Sequence[int]) -> None:
        self.prologue, self.program, self.places = load(prologue), load(program), places
        self.packer = load(program.packer) if program.packer else None
        self.symbols = len(program.signature.symbols)
        self.models: dict[tuple[int, ...], _Model] = {}

    def __call__(self, *args: Any) -> Any:
        key, tensors = tuple([id(args[k]) for k in self.places]), len(args) - self.symbols
        derived, packed, _ = self.models.get(key) or self._prepare(key, args[:tensors])
        return self.program(*derived, *args[:tensors], *packed, *args[tensors:])

    def _prepare(self, key: tuple[int, ...], tensors: Sequence[Any]) -> _Model:
        parameters, models = [tensors[k] for k in self.places], self.models
        derived = self.prologue(*parameters)
        packed = self.packer(*derived, *tensors) if self.packer else ()
        watchers = [weakref.ref(each, lambda _: models.pop(key, None)) for each in parameters]
        return models.setdefault(key, _Model(derived, packed, watchers))
