"""The decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import paddle

from sotjit import config, errors
from sotjit.backends.native.runtime import packed_weights
from sotjit.config import Options
from sotjit.runtime.entries import Translated
from sotjit.runtime.wrappers import translated_layer, undecorated

F = TypeVar("F", bound=Callable[..., Any])
Backend = str | Callable[..., Any]


@overload
def symbolic_translate(
    target: F,
    *,
    backend: Backend = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: str = ...,
    fast_math: bool = ...,
    weights: str | None = ...,
) -> F: ...
@overload
def symbolic_translate(
    target: None = ...,
    *,
    backend: Backend = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: str = ...,
    fast_math: bool = ...,
    weights: str | None = ...,
) -> Callable[[F], F]: ...
def symbolic_translate(
    target: Any = None,
    *,
    backend: Backend = "auto",
    full_graph: bool = False,
    dynamic: bool | None = None,
    freeze: bool = False,
    precision: str = "fp32",
    fast_math: bool = False,
    weights: str | None = None,
) -> Any:
    """Make a function, method, callable object or Layer run compiled, with eager's behaviour.

    Args:
        target: What to translate. Without it, the result is a decorator.
        backend: "native", "pir", "eager", "auto" (native on a CPU, otherwise eager), or a function
            that takes a graph and returns a callable.
        full_graph: Raise `GraphBreakError` at the first break.
        dynamic: None makes a size or number symbolic once it changes, True makes sizes symbolic
            from the start, and False always specialises.
        freeze: A promise that the parameters change only through `set_state_dict`.
        precision: "fp32", "fp16", "bf16", "mixed" for half inside `fp16_guard()` only, or "int8"
            for a frozen model's convolutions and products in integers.
        fast_math: Allow methods whose error is relative to a whole tile of the result.
        weights: "fp16", "bf16", "int8" or "int4", the format in which frozen matrices are kept.
    """
    options = Options(backend, full_graph, dynamic, freeze, precision, fast_math, weights)
    options.require_frozen()
    config.apply_environment()
    errors.check_paddle_version()
    if freeze:
        packed_weights.mark_all_stale()
    decorate = functools.partial(_decorate, options=options)
    return decorate if target is None else decorate(target)


def _decorate(target: Any, options: Options) -> Any:
    if isinstance(target, classmethod | staticmethod):
        return type(target)(_decorate(target.__func__, options))
    if not callable(target):
        raise TypeError(
            f"symbolic_translate needs a callable, not {type(target).__name__} {target!r}"
        )
    if config.switch("SOTJIT_DISABLE"):
        return target
    wrap = translated_layer if isinstance(target, paddle.nn.Layer) else Translated
    return wrap(undecorated(target), options)
