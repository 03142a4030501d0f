"""Paddle's own predictor, for the models and the calls that sotjit cannot run exactly.

The need may show only in some later call, when the model's files have been deleted or overwritten.
So the predictor is then built from the program's bytes and the weights that are in memory.
"""

from __future__ import annotations

import inspect
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle

from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives import markers
from sotjit.directives.graph_breaks import BreakInfo
from sotjit.errors import SotjitWarning
from sotjit.paddle_compat import inference
from sotjit.saved import configs
from sotjit.saved.configs import Config

Data: TypeAlias = "np.ndarray | paddle.Tensor"
LoD: TypeAlias = list[list[int]]
PaddlePredictor: TypeAlias = Any

_HINT = "Paddle's own predictor runs the model."


class Output(NamedTuple):
    array: np.ndarray
    lod: LoD


def announce(reason: str, name: str) -> None:
    """Count and report the fallback, and warn at the user's line."""
    info = FragmentInfo("the model", name, 0, fell_back=BreakInfo(reason, name, 0, _HINT))
    events.announce_fallback(info)
    frame, level = inspect.currentframe(), 1
    while frame and markers.is_own(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{reason}. {_HINT}", SotjitWarning, stacklevel=level)


def rebuild(
    program: bytes, weights: Mapping[str, paddle.Tensor], settings: Config | None
) -> PaddlePredictor:
    """Create Paddle's predictor from a program's bytes and its weights, in their file's order."""
    with tempfile.TemporaryDirectory() as folder:
        found = configs.write_program(program, Path(folder))
        if weights:
            inference.save_weights(found.weights, weights)
        return inference.create_predictor(configs.for_files(found, settings))


def run(
    predictor: PaddlePredictor, inputs: Mapping[str, Data | None], lods: Mapping[str, LoD]
) -> list[Output]:
    shared = []  # A handle keeps only their addresses.
    for name, data in inputs.items():
        handle = predictor.get_input_handle(name)
        if isinstance(data, paddle.Tensor) and data.dtype == paddle.bfloat16:
            shared.append(data.contiguous().clone())
            handle.share_external_data(shared[-1])
        elif data is not None:
            handle.copy_from_cpu(np.asarray(data, order="C"))
        handle.set_lod(lods.get(name, []))
    predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    return [Output(handle.copy_to_cpu(), handle.lod()) for handle in handles]


class FallbackPredictors:
    """A pool of Paddle's predictors for one model.

    It never clones one, as that rereads the files.
    """

    def __init__(self, name: str, create: Callable[[], PaddlePredictor]) -> None:
        self.name, self.create = name, create
        self._is_announced = False
        self._idle: list[PaddlePredictor] = []
        self._may_have_state = False

    def adopt(self, first: PaddlePredictor, create: Callable[[], PaddlePredictor]) -> None:
        """Start the pool with a given predictor, for a model that only Paddle can run.

        Such a model may change its own weights, so its predictors are kept even after an error.
        """
        self._idle, self.create, self._may_have_state = [first], create, True

    def announce_once(self, reason: str) -> None:
        if not self._is_announced:
            self._is_announced = True
            announce(reason, self.name)

    def run(self, inputs: Mapping[str, Data | None]) -> list[Output]:
        """Run the inputs on an idle predictor, or on a new one. Any thread may call this."""
        idle = self._idle
        try:
            predictor = idle.pop()
        except IndexError:
            predictor = self.create()
        try:
            outputs = run(predictor, inputs, {})
        except BaseException:
            if self._may_have_state:
                idle.append(predictor)
            raise
        idle.append(predictor)
        return outputs

    def discard(self) -> None:
        self._idle = []
