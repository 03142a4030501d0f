"""The interface of Paddle Inference, over a `Model`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit import errors
from sotjit.config import Options
from sotjit.paddle_compat import inference
from sotjit.paddle_compat.tensors import lod_of
from sotjit.saved import configs, fallback, model, quantized_weights
from sotjit.saved.configs import Config
from sotjit.saved.fallback import PaddlePredictor
from sotjit.saved.files import Files
from sotjit.saved.handles import IOHandle
from sotjit.saved.model import Model
from sotjit.saved.program import Unsupported

_HOOKS = "sotjit cannot call hooks around the ops that it fuses"
_LOD = "sotjit cannot run a model on inputs with a LoD"


def create(config: Config, options: Options) -> Predictor | PaddlePredictor:
    """A predictor on sotjit for a config, or Paddle's own with a warning if it is unsupported."""
    if not isinstance(config, configs.Config):
        raise TypeError(f"create_predictor needs a Config, not {type(config).__name__}")
    name = configs.model_name(config)
    try:
        served = _model_for(config, options, name)
    except Unsupported as error:
        predictor = _paddles_for(config)
        fallback.announce(str(error), name)
        return predictor
    except (ValueError, OSError):  # A missing or damaged file, on which Paddle may crash.
        raise
    except Exception as error:
        errors.report_internal(error, name)
        return _paddles_for(config)
    if configs.writes_files(config):
        _paddles_for(Config(config))
    return Predictor(served)


def _model_for(config: Config, options: Options, name: str) -> Model:
    configs.require_servable(config)
    with configs.model_files(config) as found:
        if configs.uses_optimized_model(config) and _is_superseded(found):
            raise Unsupported(f"sotjit cannot tell that Paddle's optimized model is that of {name}")
        served = model.from_files(found, configs.with_threads(options, config), name, config)
    if configs.asks_for_int8(config) and not quantized_weights.is_quantized(served.program):
        raise Unsupported(f"sotjit cannot serve oneDNN's int8 kernels, as {name} is not quantized")
    if served.program.needs_passes and not config.ir_optim():
        raise Unsupported(f"sotjit cannot run {name} as Paddle does without its passes")
    return served


def _is_superseded(found: Files) -> bool:
    """Whether a model was removed or replaced after Paddle had saved its optimized form."""
    if not (optimized := found.program.with_name("_optimized.pdiparams")).is_file():
        return False
    saved_at = optimized.stat().st_mtime_ns
    return any(not file.exists() or file.stat().st_mtime_ns > saved_at for file in found)


def _paddles_for(config: Config) -> PaddlePredictor:
    if configs.is_json_in_memory(config):  # Paddle crashes on such a buffer.
        with configs.model_files(config) as found:
            return inference.create_predictor(configs.for_files(found, config))
    return inference.create_predictor(config)


class Predictor:
    """Like `paddle.inference.Predictor`. One thread uses it at a time; clones share the model."""

    def __init__(self, served: Model) -> None:
        self._model = served
        self._inputs = {
            name: IOHandle(name, spec, [0] if served.is_legacy else [n or -1 for n in spec.shape])
            for name, spec in served.input_specs.items()
        }
        self._outputs = {
            x: IOHandle(x, spec) for x, spec in zip(served.output_names, served.output_specs)
        }
        self._original: PaddlePredictor | None = None  # If set, it takes all runs.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Paddle's predictor class, so that `isinstance` holds.

        A subclass would load the model again.
        """
        return inference.Predictor

    def get_input_names(self) -> list[str]:
        return list(self._model.input_names)

    def get_output_names(self) -> list[str]:
        return list(self._model.output_names)

    def get_input_handle(self, name: str) -> Any:
        found = self._inputs.get(name) or self._outputs.get(name)
        return found or self._inner_handle(name, "input", self._model.input_names)

    def get_output_handle(self, name: str) -> Any:
        found = self._outputs.get(name) or self._inputs.get(name)
        return found or self._inner_handle(name, "output", self._model.output_names)

    def _inner_handle(self, name: str, kind: str, known: Sequence[str]) -> Any:
        """A handle from Paddle's own predictor, for a weight or an intermediate value."""
        original = self._original or self._model.fallback.create()
        try:
            handle = getattr(original, f"get_{kind}_handle")(name)
        except RuntimeError as error:
            names = ", ".join(map(repr, known))
            raise RuntimeError(f"the model has no {kind} {name!r}, only {names}") from error
        self._original = original
        self._hand_over(f"sotjit keeps no tensor for {name!r}, which is inside the model")
        return handle

    def run(self, inputs: Sequence[paddle.Tensor] | None = None) -> list[paddle.Tensor] | None:
        if inputs is not None:
            self._feed(inputs)
        data = [handle._value() for handle in self._inputs.values()]
        lods = {name: handle._lod for name, handle in self._inputs.items() if handle._lod}
        if lods:
            self._hand_over(_LOD)
        for handle in self._outputs.values():
            handle._data = None  # Its memory can serve the new result.
        if self._original:
            feeds = dict(zip(self._inputs, data))
            results = model.as_tensors(fallback.run(self._original, feeds, lods))
        else:
            results = self._model.run(data, raises_as_paddle=True)
        self._fetch(results)
        if inputs is None:
            return None
        for name, tensor in zip(self._model.output_names, results):
            tensor.name = name
        return results

    def _feed(self, tensors: Sequence[paddle.Tensor]) -> None:
        """Set the inputs from tensors: by name if all names are those of inputs, or else by
        position.
        """
        if len(tensors) != len(self._inputs):
            raise ValueError(f"run got {len(tensors)} inputs, for {self.get_input_names()}")
        for tensor in tensors:
            if not isinstance(tensor, paddle.Tensor):
                raise TypeError(f"run takes a list of tensors, not of {type(tensor).__name__}")
        names = [tensor.name for tensor in tensors]
        for name, tensor in zip(names if {*names} <= {*self._inputs} else self._inputs, tensors):
            handle = self._inputs[name]
            handle.share_external_data(tensor)
            handle._lod = lod_of(tensor)

    def _fetch(self, results: Sequence[paddle.Tensor]) -> None:
        for name, tensor in zip(self._model.output_names, results):
            handle = self._outputs[name]
            handle._set(tensor)
            handle._lod = lod_of(tensor)

    def clone(self) -> Predictor:
        return Predictor(self._model)

    def clear_intermediate_tensor(self) -> None:
        """Do nothing, as no intermediate tensor outlives a run."""

    def try_shrink_memory(self) -> int:
        """Free nothing, as idle memory is bounded and the next run would only fault it in again."""
        return 0

    def register_input_hook(self, hook: Callable[..., None]) -> None:
        self._hand_over(_HOOKS).register_input_hook(hook)

    def register_output_hook(self, hook: Callable[..., None]) -> None:
        self._hand_over(_HOOKS).register_output_hook(hook)

    def _hand_over(self, reason: str) -> PaddlePredictor:
        self._original = self._original or self._model.fallback.create()
        self._model.fallback.announce_once(reason)
        return self._original


class _PoolType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Also accept Paddle's own pools, which may have been made before `install`."""
        is_paddles = cls is PredictorPool and isinstance(instance, inference.PredictorPool)
        return is_paddles or super().__instancecheck__(instance)


class PredictorPool(metaclass=_PoolType):
    """Like `paddle.inference.PredictorPool`."""

    def __init__(self, config: Config, size: int) -> None:
        if size < 1:
            raise ValueError(f"a pool needs at least one predictor, not {size}")
        first = paddle.inference.create_predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return inference.PredictorPool

    def retrieve(self, index: int) -> Predictor | PaddlePredictor:
        if not 0 <= index < len(self._predictors):
            raise ValueError(f"there is no predictor {index} in a pool of {len(self._predictors)}")
        return self._predictors[index]
