"""The `Model` for a saved program that sotjit cannot read exactly: Paddle's predictor runs it.

Of the program, only its interface is read: the inputs, outputs and weights that it declares.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import paddle

from sotjit.config import Options
from sotjit.paddle_compat import inference
from sotjit.saved import configs, fallback, files, model
from sotjit.saved.engine import Engine
from sotjit.saved.fallback import Data
from sotjit.saved.files import Files, WeightMismatch
from sotjit.saved.model import Model, ModelSource
from sotjit.saved.program import Unsupported


class FallbackModel(Model):
    """A `Model` that Paddle's predictor runs.

    Its engine only holds the weights for `parameters`.
    """

    def __init__(self, found: Files, options: Options) -> None:
        name, program = str(found.program), files.read_interface(found.program)
        self._unreadable: str | None = None  # Why the weights are left to Paddle.
        try:
            weights = files.read_weights(found.weights, program)
        except Unsupported as error:
            self._unreadable, weights, program.weights = str(error), {}, {}
        source = ModelSource(found.program.read_bytes(), list(weights), {}, None)
        super().__init__(Engine(program, weights, options, name), name, source)
        self.unused_inputs = set()
        from_files = functools.partial(_predictor_for, Files(*(x.absolute() for x in found)))
        create = from_files if self._unreadable else self.fallback.create
        self.fallback.adopt(from_files(), create)

    def parameters(self) -> list[paddle.Tensor]:
        if self._unreadable:
            raise Unsupported(f"sotjit cannot give {self.name}'s weights, as {self._unreadable}")
        return super().parameters()

    def _run(self, inputs: Sequence[Data | None], raises_as_paddle: bool) -> list[paddle.Tensor]:
        return self._run_paddles(inputs)


def _predictor_for(found: Files) -> fallback.PaddlePredictor:
    return inference.create_predictor(configs.for_files(found))


def load(found: Files, options: Options) -> Model:
    """Load a saved model for compiling, or warn and leave it to Paddle if it is unsupported."""
    try:
        return model.from_files(found, options)
    except Unsupported as error:
        # A weight that does not fit is most likely another model's.
        if options.full_graph or isinstance(error, WeightMismatch):
            raise
        reason = str(error)
    with model.eager_inference():
        loaded = FallbackModel(found, options)
    loaded.fallback.announce_once(reason)
    return loaded
