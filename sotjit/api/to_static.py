"""Runs `paddle.jit.to_static(full_graph=False)` on sotjit.

Only the calling of the class that `to_static` makes is replaced. So names that were imported
earlier work too, and Paddle still knows these functions when it saves, copies or rolls them back.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.config import Options
from sotjit.paddle_compat import jit, patches
from sotjit.paddle_compat.jit import StaticFunction
from sotjit.runtime.entries import Translated
from sotjit.runtime.policy import DECORATED, DynamicAxes, Policy, State
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule

_GROUP = patches.PatchGroup.TO_STATIC
_options = Options()
_entered: weakref.WeakSet[Any] = weakref.WeakSet()
_Tensor = paddle.Tensor


def plug_in(options: Options) -> None:
    global _options
    _options = options
    patches.replace_static_calls(_call, _get, _before_save)


def unplug() -> None:
    """Give all `to_static` functions back to Paddle."""
    if not patches.is_applied(_GROUP):
        return
    patches.restore(_GROUP)
    for function in list(_entered):
        function.last_call_input_spec = _last_spec(function)
        del function._sotjit_entry, function._sotjit_last_call
    _entered.clear()


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (patches.is_applied(_GROUP) and jit.is_switched_on(self)):
        return StaticFunction.__call__(self, *args, **kwargs)
    entry = self.__dict__.get("_sotjit_entry") or _enter(self)
    self._sotjit_last_call = _without_data(args), kwargs and _without_data(kwargs)
    if jit.is_bound(self):
        args = (self.class_instance, *args)
    return entry(*args, **kwargs)


def _enter(function: Any) -> Translated:
    specs, names = jit.declared_inputs(function)
    policy = _FollowsInputSpecs(specs, names, jit.is_bound(function)) if specs else DECORATED
    # It is unbound, as Paddle counts on a static method holding its Layer weakly.
    entry = Translated(jit.unbound_function(function), _options, stands_for=function, policy=policy)
    function._sotjit_entry, function._sotjit_last_call = entry, ((), {})
    _entered.add(function)
    return entry


@dataclass(frozen=True)
class _FollowsInputSpecs(Policy):
    """Makes the sizes that a function's `InputSpec`s give as None or -1 symbolic from the start."""

    specs: Sequence[Any]
    names: Sequence[str]  # Of the function's parameters.
    is_bound: bool

    def dynamic_axes(self, state: State) -> DynamicAxes:
        _, args, kwargs = state
        given = dict(zip(self.names, args[self.is_bound :])) | kwargs
        pairs = [
            *zip(self.specs, args[self.is_bound :]),
            *zip(self.specs, map(given.get, self.names)),
        ]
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
# compiled call, and the tensors must not be kept alive, so a call leaves only their shapes.
class _ArgumentSpec(NamedTuple):
    shape: Any
    dtype: Any
    stop_gradient: bool


def _without_data(value: Any) -> Any:
    cls = type(value)
    if cls is tuple or cls is list:
        return cls(map(_without_data, value))
    if issubclass(cls, _Tensor):
        return tuple.__new__(_ArgumentSpec, (value.shape, value.dtype, value.stop_gradient))
    if cls is dict:
        return {key: _without_data(item) for key, item in value.items()}
    return _ArgumentSpec(value.shape, value.dtype, True) if cls is np.ndarray else value


def _as_spec(value: Any) -> Any:
    if type(value) is _ArgumentSpec:
        return paddle.static.InputSpec(list(value.shape), value.dtype, None, value.stop_gradient)
    if type(value) in (tuple, list):
        return type(value)(map(_as_spec, value))
    return {key: _as_spec(item) for key, item in value.items()} if type(value) is dict else value


def _last_spec(function: Any) -> Any:
    return jit.input_spec_of(function, *_as_spec(function._sotjit_last_call))


def _before_save(layer: Any, input_spec: Any, configs: Any) -> None:
    """Give `paddle.jit.save` the input specs of each function's last call, unless the user gave
    one.

    Paddle would otherwise prefer the last call to the user's spec.
    """
    for function in list(_entered):
        function.last_call_input_spec = _last_spec(function) if input_spec is None else None
