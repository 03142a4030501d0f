"""Guesses whether a frame that the hook has found is worth translating."""

from __future__ import annotations

import itertools
from types import FunctionType, ModuleType
from typing import Any

import paddle

from sotjit.cpython._objects import instance_dict
from sotjit.values.base import read

_DEPTH, _WIDTH = 3, 32


def may_meet_tensors(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    cells = [read(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    values = [*args, *kwargs.values(), *cells]
    return any(has_tensor(value, _DEPTH) for value in values) or any(
        has_tensor(v, 1) for v in named
    )


def has_tensor(value: Any, depth: int) -> bool:
    cls = type(value)
    if issubclass(cls, paddle.Tensor | paddle.nn.Layer):
        return True
    if issubclass(cls, ModuleType):
        return instance_dict(value).get("__name__", "").partition(".")[0] == "paddle"
    if depth == 0 or issubclass(cls, type):
        return False
    parts: Any = ()
    for base in (list, tuple):
        parts = base.__iter__(value) if issubclass(cls, base) else parts
    if issubclass(cls, dict):
        parts = dict.values(value)
    elif cls.__dictoffset__:
        parts = instance_dict(value).values()
    return any(has_tensor(part, depth - 1) for part in list(itertools.islice(parts, _WIDTH)))
