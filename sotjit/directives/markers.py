"""Which code the tracer must leave alone: the user's markers, Paddle's, and whole libraries."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import paddle

from sotjit.cpython._objects import instance_dict
from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Reason
from sotjit.paddle_compat import jit, layers

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PADDLE = os.path.dirname(paddle.__file__) + os.sep
_POLYFILLS = os.path.join(_OWN, "semantics", "python", "")
_TRAINER, _LOADER = (os.path.join(_PADDLE, *x, "") for x in (["hapi"], ["io", "dataloader"]))
_INITIALIZERS = os.path.join(_PADDLE, "nn", "initializer", "")
_LAYER_CALL = paddle.nn.Layer.__call__.__code__
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = frozenset(
    """numpy scipy pandas matplotlib PIL sklearn cv2 google tqdm rich yaml requests urllib3 httpx
    setuptools pkg_resources _pytest pluggy hypothesis coverage IPython ipykernel decorator
    decorator.py typing_extensions.py opt_einsum""".split()
)


class Marked:
    """A set of callables that have some marker, compared by identity and held weakly.

    A plain function is identified by its code, and a method by its function.
    """

    def __init__(self) -> None:
        self.members: dict[int, Any] = {}

    def add(self, target: Any) -> None:
        if not callable(target):
            raise TypeError(f"expected a callable, not {target!r}")
        key = _identity(target)
        try:
            self.members[id(key)] = weakref.ref(key, functools.partial(self.members.pop, id(key)))
        except TypeError:
            self.members[id(key)] = key

    def __contains__(self, target: Any) -> bool:
        return id(_identity(target)) in self.members


def _identity(target: Any) -> Any:
    while type(target) is MethodType:
        target = target.__func__
    # All the functions that one decorator has wrapped share its code.
    by_code = type(target) is FunctionType and "__wrapped__" not in target.__dict__
    return target.__code__ if by_code else target


BREAKING, DISABLED, NO_BREAK, NO_FALLBACK = Marked(), Marked(), Marked(), Marked()
_dynamic_axes: dict[int, tuple[int, ...]] = {}


def reason_to_skip(target: Any) -> Reason | None:
    """The reason to break the graph at a call of `target`, if a marker forbids tracing it."""
    if (DISABLED.members and target in DISABLED) or _is_not_to_static(target):
        return graph_breaks.DISABLED
    if is_dynamic_layer(type(target)):
        return graph_breaks.DISABLED
    if BREAKING.members and target in BREAKING:
        return graph_breaks.REQUESTED
    for function in jit.break_graph_functions():
        if target is function:
            return graph_breaks.REQUESTED
    return None


def is_dynamic_layer(cls: type) -> bool:
    marked = jit.dynamic_layers()
    return bool(marked) and id(cls) in map(id, marked)


def marked_axes(tensor: paddle.Tensor) -> tuple[int, ...]:
    """The axes of a tensor that Paddle's `dynamic_dims` marker or an `input_spec` made dynamic."""
    return instance_dict(tensor).get(jit.DYNAMIC_DIMS_ATTRIBUTE, ()) + _dynamic_axes.get(
        id(tensor), ()
    )


@contextlib.contextmanager
def dynamic_axes(axes: dict[int, tuple[int, ...]]) -> Iterator[None]:
    """Mark axes of tensors as dynamic for one translation. `axes` is keyed by each tensor's id."""
    _dynamic_axes.update(axes)
    try:
        yield
    finally:
        _dynamic_axes.clear()


def _is_not_to_static(target: Any) -> bool:
    """Whether `target` is a function that `paddle.jit.not_to_static` excludes from tracing.

    A `forward` never is: Paddle's SOT traces it despite the marker, and libraries count on that.
    """
    if type(target) is not FunctionType or target.__name__ == "forward":
        return False
    return jit.is_not_to_static(target)


def forbids(code: CodeType, fallback: bool) -> bool:
    """Whether a `psdb` check, ours or Paddle's, forbids a break or a fallback in this code."""
    if fallback:
        return code in NO_FALLBACK or code in jit.no_fallback_codes()
    return code in NO_BREAK or code in jit.no_break_codes()


def is_own(code: object) -> bool:
    return type(code) is CodeType and code.co_filename.startswith(_OWN)


def changes_library_state(code: CodeType) -> bool:
    """Whether a call into this library code mutates only the library's state, not the user's."""
    is_setter = code.co_name in ("__setattr__", "__delattr__", "__setitem__", "__delitem__")
    if is_setter or code.co_filename.startswith(_POLYFILLS):
        return False
    return code.co_filename.startswith((_PADDLE, _OWN, _STANDARD + "warnings.py"))


def is_library_class(cls: type) -> bool:
    """Whether a class is built in, or is defined in a library's module."""
    read = functools.partial(type.__getattribute__, cls)
    module = sys.modules.get(read("__module__"))
    filename = vars(module).get("__file__") if type(module) is ModuleType else None
    return bool(read("__flags__") & IMMUTABLE_TYPE or (filename and is_library_file(filename)))


def is_layer_call(code: CodeType) -> bool:
    return code is _LAYER_CALL


def may_have_regions(code: CodeType) -> bool:
    """Whether code is no library's, or is `paddle.Model`'s, whose loops are like a user's."""
    return not is_library(code) or code.co_filename.startswith(_TRAINER)


def is_data_loader(code: CodeType) -> bool:
    return code.co_filename.startswith(_LOADER)


def is_large_model(layer: Any) -> bool:
    """Whether an object is a Layer made of at least `MODEL_LAYERS` Layers.

    It calls none of the object's methods, which may be the user's.
    """
    found = [layer] if isinstance(layer, paddle.nn.Layer) else []
    for each in itertools.islice(found, graph_breaks.MODEL_LAYERS):
        found += (x for x in layers.own_sublayers(each).values() if x is not None)
    return len(found) >= graph_breaks.MODEL_LAYERS


def is_library(code: CodeType) -> bool:
    """Whether code is a library's, which is traced only by inlining a whole call.

    A graph break never suspends its frames, and the frame hook skips it.
    """
    if code.co_name == "forward" and code.co_filename.startswith(_PADDLE):
        return code.co_filename.startswith(_INITIALIZERS)  # The others are Layers.
    return is_library_file(code.co_filename)


@functools.lru_cache(maxsize=4096)
def is_library_file(filename: str) -> bool:
    _, installed, inside = filename.replace("dist-packages", "site-packages").partition(
        f"site-packages{os.sep}"
    )
    if filename.startswith((_OWN, _PADDLE, "<frozen ", "<sotjit", "<decorator-gen")):
        return True
    if installed:
        return inside.partition(os.sep)[0] in _PACKAGES
    return filename.startswith(_STANDARD)
