"""Puts sotjit behind Paddle's own entry points, and takes it out again."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle.inference
from paddle.base import core

from sotjit import config, errors
from sotjit.api import to_static
from sotjit.api.auto import replacements
from sotjit.api.decorator import Backend
from sotjit.config import Options
from sotjit.paddle_compat import patches
from sotjit.saved import configs, predictor

_PREDICTORS, _AUTO = "predictors", "auto"  # Groups of patches.
_factories: dict[object, object] = {}  # Ours by Paddle's, while they are installed.
_OWN_PACKAGES = "paddle", "sotjit"  # Their names for the factories keep their meaning.


def install(
    *,
    backend: Backend = "auto",
    dynamic: bool | None = None,
    freeze: bool = False,
    precision: str = "fp32",
    fast_math: bool = False,
    weights: str | None = None,
    inference: bool = True,
    auto: bool = False,
) -> None:
    """Make `paddle.jit.to_static(full_graph=False)` run on sotjit, with these options.

    With `inference`, so do the predictors that `paddle.inference` makes from now on. With `auto`,
    so do the outermost calls of Layers and the steps of optimizers, once they have run long enough.
    """
    options = Options(backend, False, dynamic, freeze, precision, fast_math, weights)
    config.require("inference", inference, (False, True))
    config.require("auto", auto, (False, True))
    config.apply_environment()
    errors.check_paddle_version()
    uninstall()
    to_static.plug_in(options)
    if config.switch("SOTJIT_DISABLE"):
        return
    if inference:
        _serve_predictors(replace(options, freeze=True))
    for replacement in replacements(options) if auto else ():
        patches.apply(_AUTO, *replacement)


def uninstall() -> None:
    """Give all `to_static` functions, Layers, optimizers and new predictors back to Paddle."""
    to_static.unplug()
    if _factories:
        _rebind({ours: paddles for paddles, ours in _factories.items()})
        _factories.clear()
    patches.restore(_PREDICTORS)
    patches.restore(_AUTO)


def _serve_predictors(options: Options) -> None:
    def create_predictor(config: configs.Config) -> Any:
        if patches.is_applied(_PREDICTORS):
            return predictor.create(config, options)
        return core.create_predictor(config)

    for ours in (create_predictor, predictor.PredictorPool):
        patches.apply(_PREDICTORS, paddle.inference, ours.__name__, ours)
        _factories[getattr(core, ours.__name__)] = ours
    _rebind(_factories)
    for name in configs.NOTED:
        noted = configs.noting(name, getattr(configs.Config, name))
        patches.apply(_PREDICTORS, configs.Config, name, noted)


def _rebind(replacements: Mapping[object, object]) -> None:
    """Reach the modules that have run `from paddle.inference import ...`, under any name."""
    by_id = {id(old): new for old, new in replacements.items()}
    for namespace in gc.get_referrers(*replacements):
        is_globals = type(namespace) is dict and "__builtins__" in namespace
        if is_globals and str(namespace.get("__name__")).partition(".")[0] not in _OWN_PACKAGES:
            names = namespace.copy().items()
            namespace.update({name: by_id[id(x)] for name, x in names if id(x) in by_id})
