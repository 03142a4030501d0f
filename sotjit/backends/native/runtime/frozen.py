"""Runs a program with frozen weights: what depends only on them is made once for each model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime import matrices
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.runtime.matrices import Matrix


class _Model(NamedTuple):
    derived: tuple[Any, ...]
    packed: tuple[Any, ...]
    watchers: dict[int, weakref.ref[Any]]  # By each parameter's id.


class Frozen:
    """Calls `program` with what `prologue` makes of the parameters at `places`, with their
    `packs`, and with the inputs.
    """

    def __init__(
        self,
        prologue: Executable,
        packs: Sequence[Matrix],
        program: Executable,
        places: Sequence[int],
    ) -> None:
        self.packs = packs
        self.prologue, self.program, self.places = load(prologue), load(program), places
        self.packer = load(program.packer) if program.packer else None
        self.symbols = len(program.signature.symbols)
        self.unused = program.signature.unused
        self.models: dict[tuple[int, ...], _Model] = {}
        _all.add(self)
        _follow_set_value()

    def __call__(self, *args: Any) -> Any:
        key, tensors = tuple([id(args[k]) for k in self.places]), len(args) - self.symbols
        derived, packed, _ = self.models.get(key) or self._prepare(key, args[:tensors])
        return self.program(*derived, *args[:tensors], *packed, *args[tensors:])

    def _prepare(self, key: tuple[int, ...], tensors: Sequence[Any]) -> _Model:
        parameters, models = [tensors[k] for k in self.places], self.models
        derived = self.prologue(*parameters)
        packs = [(array.ctypes.data, array) for array in matrices.packed(self.packs, parameters)]
        packed = self.packer(*derived, *packs, *tensors) if self.packer else ()
        watchers = {id(x): weakref.ref(x, functools.partial(_forget, id(x))) for x in parameters}
        kept = (None if k in self.unused else _pinned(x) for k, x in enumerate(derived))
        return models.setdefault(
            key, _Model((*kept, *packs), tuple(map(_pinned, packed)), watchers)
        )


def _pinned(tensor: Any) -> tuple[int, Any]:
    """How the runner takes a tensor that nobody else holds, without asking it anything."""
    return tensor.data_ptr(), tensor


_all: weakref.WeakSet[Frozen] = weakref.WeakSet()


def forget(parameter: Any) -> None:
    """Drop all that was made from it."""
    matrices.forget(id(parameter))
    _forget(id(parameter))


def _forget(parameter_id: int, _: object = None) -> None:
    for frozen in list(_all):
        for key, model in list(frozen.models.items()):
            if parameter_id in model.watchers:
                frozen.models.pop(key, None)


@functools.cache
def _follow_set_value() -> None:
    """`set_state_dict` loads each weight through this method, which leaves no mark on it."""
    original = paddle.Tensor.set_value

    @functools.wraps(original)
    def set_value(self: Any, value: Any) -> None:
        original(self, value)
        forget(self)

    paddle.Tensor.set_value = set_value
