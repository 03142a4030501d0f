"""Keeps one packed form of each frozen matrix, for all the programs that read it."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sotjit.backends import quantizable
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.loader import load
from sotjit.host import system


class Recipe(NamedTuple):
    """The code that packs a matrix.

    Recipes with equal names give equal results, which are shared.
    """

    name: str
    executable: Executable
    nbytes: int


class PackedWeight(NamedTuple):
    recipe: Recipe
    sources: tuple[int, ...]  # The indices of its parameters among a segment's.


_Key = tuple[str, tuple[int, ...]]  # A recipe's name and the parameters' ids.
_packed: weakref.WeakValueDictionary[_Key, np.ndarray] = weakref.WeakValueDictionary()
# The forms that are known to match their parameters, each with watchers of those.
_current: dict[_Key, list[weakref.ref[Any]]] = {}


def packed(matrices: Sequence[PackedWeight], parameters: Sequence[Any]) -> list[np.ndarray]:
    keys = [(x.recipe.name, tuple(id(parameters[k]) for k in x.sources)) for x in matrices]
    found = {key: x for key in keys if key in _current and (x := _packed.get(key)) is not None}
    missing = {key: matrix for key, matrix in zip(keys, matrices) if key not in found}
    # Matrices stream from memory much faster through huge pages, so they share one block.
    block = system.huge_pages(sum(recipe.nbytes for recipe, _ in missing.values()))
    memory = np.frombuffer(block, "uint8")
    programs: dict[str, Callable[..., Any]] = {}
    for key, (recipe, sources) in missing.items():
        if recipe.name not in programs:
            programs[recipe.name] = load(recipe.executable)
        (made,) = programs[recipe.name](*(parameters[k] for k in sources))
        contents = (ctypes.c_uint8 * recipe.nbytes).from_address(made.data_ptr())
        fresh, array = np.ctypeslib.as_array(contents), _packed.get(key)
        if array is None or not np.array_equal(array, fresh):
            array, memory = memory[: recipe.nbytes], memory[recipe.nbytes :]
            array[:] = fresh
        found[key] = _packed[key] = array
        drop = functools.partial(_current.pop, key)
        _current[key] = [weakref.ref(parameters[k], drop) for k in sources]
    return [found[key] for key in keys]


def sources() -> set[int]:
    """The ids of the parameters that have a packed form."""
    return {each for _, ids in list(_packed) for each in ids}


def forget(parameter_id: int) -> None:
    quantizable.forget(parameter_id)
    for key in list(_current):
        if parameter_id in key[1]:
            _current.pop(key, None)


def mark_all_stale() -> None:
    """Mark all packed matrices as possibly stale, so that each is compared before it is reused.

    A new `freeze=True` calls this, as the weights may have been trained since the last.
    """
    _current.clear()
    quantizable.forget_all()
