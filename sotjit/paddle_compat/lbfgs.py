"""Paddle's L-BFGS optimizer: its private members, and whether it is the one that sotjit matches."""

from __future__ import annotations

import functools
import hashlib
import inspect
from pathlib import Path
from types import FunctionType

import paddle
from paddle.optimizer import LBFGS
from paddle.optimizer import lbfgs as module

METHOD = LBFGS.step  # With Paddle's decorator.
STEP: FunctionType = inspect.unwrap(METHOD)

_SOURCE_HASH = "cf754a5093dd49d8ac21fb22d87f7870"  # Of lbfgs.py in every tested version.
_FUNCTIONS = "dot", "_cubic_interpolate", "_strong_wolfe"
_METHODS = (
    "_gather_flat_grad _add_grad _clone_param _set_param _directional_evaluate _numel".split()
)
_SEARCH_DEFAULTS = 1e-4, 0.9, 1e-9, 25


def is_stock(optimizer: LBFGS) -> bool:
    """Whether Paddle's step is the known one, with none of its parts overridden or patched."""
    cls, own = type(optimizer), vars(optimizer)
    return (
        _has_known_source()
        and all(_is_original(getattr(module, name), name) for name in _FUNCTIONS)
        and all(_is_original(getattr(cls, name, None), name) for name in _METHODS)
        and own.keys().isdisjoint(_METHODS)
        and module._strong_wolfe.__defaults__ == _SEARCH_DEFAULTS
    )


def parameters_of(optimizer: LBFGS) -> list[paddle.Tensor]:
    """The tensors that it updates. Of several groups, that is only the last."""
    return list(optimizer._params)


def flat_gradient(optimizer: LBFGS) -> paddle.Tensor:
    return optimizer._gather_flat_grad()


def _is_original(function: object, name: str) -> bool:
    if type(function) is not FunctionType:
        return False
    return function.__globals__ is vars(module) and function.__code__.co_name == name


@functools.cache
def _has_known_source() -> bool:
    try:
        source = Path(module.__file__).read_text("utf-8")
    except (OSError, ValueError):
        return False
    is_same = hashlib.sha256(source.encode()).hexdigest().startswith(_SOURCE_HASH)
    return is_same and _is_original(STEP, "step")
