"""Opens a saved model or a static program."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import paddle

from sotjit import config, errors
from sotjit.api.decorator import Backend
from sotjit.config import Options
from sotjit.paddle_compat import pir
from sotjit.saved import fallback_model, files, layers, model
from sotjit.saved.model import Model

__all__ = ["Model", "layers", "load"]  # Importing `layers` lets the tracer into loaded Layers.


def load(
    source: str | os.PathLike[str] | paddle.static.Program,
    *,
    feed_list: Sequence[Any] | None = None,
    fetch_list: Sequence[Any] | None = None,
    backend: Backend = "auto",
    full_graph: bool = False,
    dynamic: bool | None = None,
    freeze: bool = True,
    precision: str = "fp32",
    fast_math: bool = False,
    weights: str | None = None,
) -> Model:
    """A function that runs a saved model, and gives a list of its outputs.

    Args:
        source: A folder with one model, its prefix, its .json or .pdmodel file, or a Program.
        feed_list: A Program's inputs, as values or names. By default, all of its data.
        fetch_list: A Program's outputs. By default, those of its fetch ops.

    Paddle's own predictor runs a saved model that sotjit cannot, unless `full_graph` is set.
    The other options are those of `symbolic_translate`.
    """
    options = Options(backend, full_graph, dynamic, freeze, precision, fast_math, weights)
    options.require_frozen()
    config.apply_environment()
    errors.check_paddle_version()
    if isinstance(source, pir.Program):
        return model.from_program(source, feed_list, fetch_list, options)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load needs a path or a static Program, not {type(source).__name__}")
    if feed_list is not None or fetch_list is not None:
        raise TypeError("feed_list and fetch_list are for a Program; a saved model has its own")
    return fallback_model.load(files.locate(source), options)
