"""Puts sotjit behind Paddle's own entry points, and takes it out again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sotjit import config, errors
from sotjit.api import auto as automatic
from sotjit.api import to_static
from sotjit.api.decorator import Backend
from sotjit.config import Options
from sotjit.host import locks
from sotjit.paddle_compat import patches
from sotjit.paddle_compat.inference import create_predictor as paddles_predictor
from sotjit.paddle_compat.patches import PatchGroup
from sotjit.saved import configs, predictor

_predictor_options = Options()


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
    now: bool = False,
) -> None:
    """Make `paddle.jit.to_static(full_graph=False)` run on sotjit, with these options.

    With `inference`, so do the predictors that `paddle.inference` makes from now on. With `auto`,
    so does any hot function or loop, once compiling it is likely to pay. `now` promises a long run,
    so that what repeats is compiled without that wait.
    """
    options = Options(backend, False, dynamic, freeze, precision, fast_math, weights)
    config.require("inference", inference, (False, True))
    config.require("auto", auto, (False, True))
    config.require("now", now, (False, True))
    if auto:
        options.require_frozen()
    if now and not auto:
        raise ValueError("now=True needs auto=True, as nothing else waits to be compiled")
    config.apply_environment()
    errors.check_paddle_version()
    with locks.COMPILE:
        uninstall()
        to_static.plug_in(options)
        if config.switch("SOTJIT_DISABLE"):
            return
        if inference:
            _serve_predictors(replace(options, freeze=True))
        if auto:
            automatic.start(options, now)


def uninstall() -> None:
    """Give all `to_static` functions, hot code and new predictors back to Paddle."""
    with locks.COMPILE:
        to_static.unplug()
        patches.restore(PatchGroup.PREDICTORS)
        automatic.stop()


def create_predictor(config: configs.Config) -> Any:
    if patches.is_applied(PatchGroup.PREDICTORS):
        return predictor.create(config, _predictor_options)
    return paddles_predictor(config)


def _serve_predictors(options: Options) -> None:
    global _predictor_options
    _predictor_options = options
    patches.replace_predictors(create_predictor, predictor.PredictorPool)
    patches.wrap_config_setters(configs.NOTED, configs.noting)
