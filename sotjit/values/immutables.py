"""Classifies real objects as constants or as pinned, and says how a guard compares each type."""

from __future__ import annotations

import enum
import re
import types
from typing import Any

import numpy as np
import paddle

from sotjit.paddle_compat.framework import INFO_TYPES, AmpLevel, Place, VarType

SINGLETONS = {types.NoneType, types.EllipsisType, types.NotImplementedType}
BY_IDENTITY = {bool, types.CodeType, re.Pattern, frozenset}
BY_EQUALITY = {int, str, bytes, paddle.dtype, VarType, AmpLevel}
_BY_TEXT = {float, complex, range, Place, paddle.CPUPlace, paddle.CUDAPlace}
_BY_TEXT |= {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
BY_EQUALITY |= {type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}
_CONSTANT_TYPES = SINGLETONS | BY_IDENTITY | BY_EQUALITY | _BY_TEXT
# Constant when the trace makes them, though there is no guard for an existing one.
FOLDED_TYPES = {types.UnionType, types.GenericAlias, np.finfo, np.iinfo, *INFO_TYPES}
# Immutable, so it does not matter whether two sources lead to the same one.
SHARED_FREELY = (tuple, slice, types.MethodType, types.BuiltinFunctionType)
_PINNED = (
    type,
    types.ModuleType,
    enum.Enum,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    np.ufunc,
    type(np.sum),
    type(Place.__dict__["is_cpu_place"]),
)


def is_constant(real: Any) -> bool:
    if type(real) in (frozenset, tuple):
        return type(real) is frozenset and all(map(_is_constant_member, real))
    return type(type(real)).__hash__ is type.__hash__ and type(real) in _CONSTANT_TYPES


def _is_constant_member(real: Any) -> bool:
    return all(map(_is_constant_member, real)) if type(real) is tuple else is_constant(real)


def is_pinned(real: Any) -> bool:
    """Whether an object is always guarded by identity, as classes, modules and builtins are."""
    if type(real) is types.BuiltinFunctionType:  # A method is made anew on each read.
        owner = real.__self__
        return real.__name__ == "__new__" or owner is None or _is_function_holder(owner)
    return issubclass(type(real), _PINNED)


def _is_function_holder(owner: Any) -> bool:
    name = type(owner).__name__
    return name in ("module", "PyCapsule") or name.startswith("pybind11_detail")
