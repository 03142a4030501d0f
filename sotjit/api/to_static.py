"""Runs `paddle.jit.to_static(full_graph=False)` on sotjit.

Only the calling of the class that `to_static` makes is replaced. So names that were imported
earlier work too, and Paddle still knows these functions when it saves, copies or rolls them back.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base.framework import in_dygraph_mode
from paddle.jit import api as paddles_api
from paddle.jit.dy2static.program_translator import StaticFunction, SymbolicStaticFunction

from sotjit.config import Options
from sotjit.paddle_compat import patches
from sotjit.runtime.entries import Translated
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule

_options = Options()
_entered: weakref.WeakSet[Any] = weakref.WeakSet()
_Tensor = paddle.Tensor


def plug_in(options: Options) -> None:
    global _options
    _options = options
    patches.apply("to_static", SymbolicStaticFunction, "__call__", _call)
    patches.apply("to_static", SymbolicStaticFunction, "__get__", _get)
    paddles_api._register_save_pre_hook(_before_save)


def unplug() -> None:
    """Give all `to_static` functions back to Paddle."""
    if not patches.is_applied("to_static"):
        return
    patches.restore("to_static")
    paddles_api._remove_save_pre_hook(_before_save)
    for function in list(_entered):
        function.last_call_input_spec = _last_spec(function)
        del function._sotjit_entry, function._sotjit_last_call
    _entered.clear()


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if self._property or not self._program_trans.enable_to_static or not in_dygraph_mode():
        return StaticFunction.__call__(self, *args, **kwargs)
    entry = self.__dict__.get("_sotjit_entry") or _enter(self)
    self._sotjit_last_call = _outline(args), kwargs and _outline(kwargs)
    if self._class_instance is not None:
        args = (self.class_instance, *args)
    return entry(*args, **kwargs)


def _enter(function: Any) -> Translated:
    # It is unbound, as Paddle counts on a static method holding its Layer weakly.
    entry = Translated(function._dygraph_function, _options, stands_for=function)
    if function._input_spec:
        skipped = function._class_instance is not None
        names = function._function_spec.args_name[skipped:]
        entry._site.open_axes = functools.partial(_open_axes, function._input_spec, names, skipped)
    function._sotjit_entry, function._sotjit_last_call = entry, ((), {})
    _entered.add(function)
    return entry


def _open_axes(
    specs: Sequence[Any], names: Sequence[str], skipped: int, state: list[Any]
) -> dict[int, tuple[int, ...]]:
    """By the id of each tensor in a call, the axes that its `InputSpec` leaves open."""
    _, args, kwargs = state
    given = dict(zip(names, args[skipped:])) | kwargs
    pairs = [*zip(specs, args[skipped:]), *zip(specs, map(given.get, names))]
    found = {}
    for spec, value in pairs:
        if type(spec) is paddle.static.InputSpec:
            found[id(value)] = tuple(k for k, n in enumerate(spec.shape) if n in (None, -1))
        elif type(spec) is dict and type(value) is dict:
            pairs += ((spec[key], value[key]) for key in spec.keys() & value.keys())
        elif type(spec) in (list, tuple) and type(value) in (list, tuple):
            pairs += zip(spec, value)
    return found


def _get(self: Any, instance: Any, owner: Any = None) -> Any:
    return StaticFunction.__get__(self, instance, owner)


rule(_call)(wrapper_rules.call_static)
rule(_get)(wrapper_rules.get_static)


# `paddle.jit.save` takes its inputs from the last call. Paddle's `InputSpec`s cost more than a
# compiled call, and the tensors must not be kept alive, so a call leaves only an outline.
class _ArgumentSpec(NamedTuple):
    shape: Any
    dtype: Any
    stop_gradient: bool


def _outline(value: Any) -> Any:
    cls = type(value)
    if cls is tuple or cls is list:
        return cls(map(_outline, value))
    if issubclass(cls, _Tensor):
        return tuple.__new__(_ArgumentSpec, (value.shape, value.dtype, value.stop_gradient))
    if cls is dict:
        return {key: _outline(item) for key, item in value.items()}
    return _ArgumentSpec(value.shape, value.dtype, True) if cls is np.ndarray else value


def _as_spec(value: Any) -> Any:
    if type(value) is _ArgumentSpec:
        return paddle.static.InputSpec(list(value.shape), value.dtype, None, value.stop_gradient)
    if type(value) in (tuple, list):
        return type(value)(map(_as_spec, value))
    return {key: _as_spec(item) for key, item in value.items()} if type(value) is dict else value


def _last_spec(function: Any) -> Any:
    signature = function._function_spec
    try:
        args, kwargs = signature.unified_args_and_kwargs(*_as_spec(function._sotjit_last_call))
        return signature.args_to_input_spec(args, kwargs)[0]
    except (TypeError, ValueError, NotImplementedError):  # Paddle cannot describe that call.
        return None


def _before_save(layer: Any, input_spec: Any, configs: Any) -> None:
    """Paddle would prefer the last call even to the spec that the user gives."""
    for function in list(_entered):
        function.last_call_input_spec = _last_spec(function) if input_spec is None else None
