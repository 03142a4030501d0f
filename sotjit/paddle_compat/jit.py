"""The private parts of `paddle.jit`: static functions, their markers, and loaded Layers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FunctionType
from typing import Any

from paddle.base.framework import in_dygraph_mode
from paddle.jit import pir_translated_layer
from paddle.jit.dy2static import program_translator
from paddle.jit.dy2static.utils import DYNAMIC_DIMS_ATTR_NAME, TransformOptions

# What `to_static` returns.

StaticFunction: Any = program_translator.StaticFunction
# Its attributes, for the tracer to read under guards.
FUNCTION_ATTRIBUTE = "_dygraph_function"
INSTANCE_ATTRIBUTE = "_class_instance"  # A weak reference to the Layer, or None.
IS_PROPERTY_ATTRIBUTE = "_property"


def is_switched_on(function: StaticFunction) -> bool:
    """Whether Paddle would translate a call of this static function now, or run it eagerly."""
    return not function._property and function._program_trans.enable_to_static and in_dygraph_mode()


def is_bound(function: StaticFunction) -> bool:
    return function._class_instance is not None


def unbound_function(function: StaticFunction) -> Callable[..., Any]:
    return function._dygraph_function


def declared_inputs(function: StaticFunction) -> tuple[Sequence[Any], Sequence[str]]:
    """A static function's `input_spec`, which may be empty, and its parameter names but `self`."""
    return function._input_spec or (), function._function_spec.args_name[is_bound(function) :]


def input_spec_of(function: StaticFunction, args: Any, kwargs: Any) -> Any:
    """The `input_spec` that `paddle.jit.save` needs for a call, or None if Paddle has none."""
    signature = function._function_spec
    try:
        return signature.args_to_input_spec(*signature.unified_args_and_kwargs(args, kwargs))[0]
    except (TypeError, ValueError, NotImplementedError):
        return None


# The markers of `paddle.jit.marker` and `paddle.jit.sot`.

DYNAMIC_DIMS_ATTRIBUTE: str = DYNAMIC_DIMS_ATTR_NAME


_API_CONFIG, _PSDB = "paddle.jit.sot.utils.paddle_api_config", "paddle.jit.sot.psdb"


def _marked(module: str, name: str) -> Any:
    """A collection of marked objects in a module of Paddle's SOT, or () if it is not imported."""
    return getattr(sys.modules.get(module), name, ())


def break_graph_functions() -> Collection[Callable[..., Any]]:
    return _marked(_API_CONFIG, "break_graph_functions")


def dynamic_layers() -> Collection[type]:
    """The classes that `paddle.jit.marker.force_dynamic` has marked. Subclasses do not count."""
    return _marked(_API_CONFIG, "break_graph_layer_classes")


def no_break_codes() -> Collection[CodeType]:
    return _marked(_PSDB, "NO_BREAKGRAPH_CODES")


def no_fallback_codes() -> Collection[CodeType]:
    return _marked(_PSDB, "NO_FALLBACK_CODES")


def is_not_to_static(function: FunctionType) -> bool:
    options = function.__dict__.get(TransformOptions.TRANSFORM_OPTIONS_ATTR_NAME)
    return options is not None and options.skip_transform_mode == TransformOptions.ToStaticMode.AST


# A Layer from `paddle.jit.load`. Its program lies in a *holder*.

run_loaded_layer = pir_translated_layer._run_dygraph
IS_TEST_ATTRIBUTE = "_is_test"


def loaded_weight_keys(holder: Any, names: Collection[str]) -> tuple[str, ...]:
    """Map the names of a loaded program's weights to the keys that `loaded_weights` takes."""
    return tuple(holder._suffix_varname_dict[name] for name in names)


def loaded_weights(layer: Any, keys: Sequence[str]) -> list[Any]:
    return [layer._parameters[layer._persistable_var_name_dict[key]] for key in keys]
