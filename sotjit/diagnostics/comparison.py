"""Finds where two results differ in nesting, type, dtype, shape or value."""

from __future__ import annotations

import reprlib
import types
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.paddle_compat import layers


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    of_largest: float = 0.0  # This share of the largest expected value is added to `atol`.


ROUNDING = {
    "float64": Tolerance(1e-9, 1e-10),
    "complex128": Tolerance(1e-9, 1e-10),
    "float32": Tolerance(1e-4, 1e-5, 5e-7),
    "complex64": Tolerance(1e-4, 1e-5, 5e-7),
    "float16": Tolerance(2e-3, 1e-3),
    "bfloat16": Tolerance(2e-2, 1e-2),
}
_BY_IDENTITY = (type, types.ModuleType)


class Comparison:
    """Compares nested results.

    Floats may differ by `tolerance`, which defaults to their dtype's rounding, and all else must be
    equal.
    """

    def __init__(self, tolerance: Tolerance | None = None) -> None:
        self.tolerance = tolerance
        self.largest = 0.0  # The largest difference between two numbers so far.
        self._seen: dict[tuple[int, int], Any] = {}

    def difference(self, actual: Any, expected: Any, path: str) -> str | None:
        """A message that names the first difference and its path, or None if the values match."""
        if actual is expected or (id(actual), id(expected)) in self._seen:
            return None
        self._seen[id(actual), id(expected)] = actual, expected  # Also keeps the ids in use.
        if _type_name(actual) != _type_name(expected):
            return f"{path}: the type is {_type_name(actual)}, expected {_type_name(expected)}"
        if isinstance(expected, paddle.Tensor) and actual.stop_gradient != expected.stop_gradient:
            return _mismatch(path, "stop_gradient", actual.stop_gradient, expected.stop_gradient)
        if isinstance(expected, paddle.Tensor | np.ndarray | np.number | float | complex):
            return self._of_arrays(actual, expected, path)
        ours, theirs = _parts(actual), _parts(expected)
        if ours is None or theirs is None:
            return None if actual == expected else _mismatch(path, "the value", actual, expected)
        if list(ours) != list(theirs):
            if isinstance(expected, list | tuple | deque):
                return _mismatch(path, "the length", len(ours), len(theirs))
            return f"{path}: the parts are {' '.join(ours)}, expected {' '.join(theirs)}"
        found = (self.difference(ours[key], theirs[key], path + key) for key in theirs)
        return next(filter(None, found), None)

    def _of_arrays(self, actual: Any, expected: Any, path: str) -> str | None:
        (ours, our_dtype), (theirs, dtype) = _array(actual), _array(expected)
        if our_dtype != dtype:
            return f"{path}: the dtype is {our_dtype}, expected {dtype}"
        if ours.shape != theirs.shape:
            return _mismatch(path, "the shape", list(ours.shape), list(theirs.shape))
        if theirs.dtype.kind not in "biufc":
            return self.difference(ours.tolist(), theirs.tolist(), path)
        # A Python float has mostly come out of a float32 tensor.
        rounding = ROUNDING.get("float32" if type(expected) is float else dtype)
        rtol, atol, of_largest = (self.tolerance or rounding) if rounding else (0, 0, 0)
        if of_largest:
            atol += of_largest * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
        with np.errstate(all="ignore"):
            same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            wrong = ~same & ~np.isclose(ours, theirs, rtol, atol) if rounding else ~same
            gaps = np.abs(ours.astype(np.result_type(ours, np.float64)) - theirs)
        gaps = np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
        self.largest = max(self.largest, float(gaps.max(initial=0)))
        if not wrong.any():
            return None
        at = np.unravel_index(np.where(wrong, gaps, -1).argmax(), gaps.shape)
        return (
            f"{path}: the largest difference is {gaps[at]:.3g}, at index {list(map(int, at))}: "
            f"{ours[at]}, expected {theirs[at]} ({wrong.sum()} of {wrong.size} values differ, "
            f"with rtol={rtol:g} and atol={atol:g})"
        )


def _type_name(value: Any) -> str:
    """The name of a value's type. Types are compared by name, as each call may define its own."""
    return type(value).__qualname__


def _mismatch(path: str, what: str, actual: Any, expected: Any) -> str:
    return f"{path}: {what} is {reprlib.repr(actual)}, expected {reprlib.repr(expected)}"


def _array(value: Any) -> tuple[Any, str]:
    if not isinstance(value, paddle.Tensor):
        return np.asarray(value), str(np.asarray(value).dtype)
    dtype = str(value.dtype).removeprefix("paddle.")
    return (value.astype("float32") if dtype == "bfloat16" else value).numpy(), dtype


def _parts(value: Any) -> dict[str, Any] | None:
    """The items or attributes of a value by their paths, or None if `==` should compare it."""
    if isinstance(value, list | tuple | deque):
        return {f"[{at}]": item for at, item in enumerate(value)}
    if isinstance(value, Mapping):
        return {
            f"[{key!r}]" if isinstance(key, str | int | float | tuple) else f"[<key {at}>]": item
            for at, (key, item) in enumerate(value.items())
        }
    if isinstance(value, paddle.nn.Layer):
        named = layers.members(value) | vars(value)
        return {f".{name}": item for name, item in named.items() if not name.startswith("_")}
    if isinstance(value, BaseException):
        return {".args": value.args}
    if isinstance(value, types.FunctionType):
        return {".__code__": value.__code__}
    if isinstance(value, _BY_IDENTITY + (int, str, bytes, set, frozenset)):
        return None
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *(name for name in slots if name[:2] != "__")]
    if names or type(value).__eq__ is object.__eq__:
        return {f".{name}": getattr(value, name) for name in names if hasattr(value, name)}
    return None
