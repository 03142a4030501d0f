"""A saved model as a function of arrays or tensors."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.backends.native import cache
from sotjit.config import Options
from sotjit.directives.graph_breaks import GraphBreakError
from sotjit.errors import InternalError
from sotjit.paddle_compat.framework import dynamic_mode
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.pir import Value, scope_value
from sotjit.paddle_compat.tensors import set_lod
from sotjit.paddle_compat.zero_copy import array_on, owner_of
from sotjit.saved import configs, dataflow, fallback, files, importer, loop_invariants, padding
from sotjit.saved.configs import Config
from sotjit.saved.engine import Engine
from sotjit.saved.fallback import Data, FallbackPredictors, PaddlePredictor
from sotjit.saved.files import Files
from sotjit.saved.inputs import accepted_dtypes, dtype_of
from sotjit.saved.parameters import Parameters
from sotjit.saved.program import Program, Spec, Unsupported

_INPUT_TYPES = np.ndarray, np.generic, paddle.Tensor
_MOST_DECLINED = 64  # Sets of input types that a model remembers as Paddle's.


class ModelSource(NamedTuple):
    """What is needed, besides the weights, to rebuild Paddle's predictor for a model."""

    program: bytes
    order: list[str]  # The names of the weights, as in their file.
    unused: dict[str, paddle.Tensor]
    settings: Config | None


class Model:
    """Call it with its inputs, by position or by name, to get a list of its outputs.

    They are tensors if any input is one, and otherwise NumPy arrays. Any thread may call it.
    With a `source`, Paddle's predictor gets the calls that the engine cannot run.
    """

    def __init__(self, engine: Engine, name: str, source: ModelSource | None = None) -> None:
        self._engine, self.program, program = engine, engine.program, engine.program
        self.name, self.input_names = name, list(program.inputs)
        self.output_names = [output for output, _ in program.outputs]
        specs: Any = program.specs
        self.input_specs: dict[str, Spec] = {k: specs[x.number] for k, x in program.inputs.items()}
        self.output_specs: list[Spec] = [specs[slot.number] for _, slot in program.outputs]
        needed = dataflow.needed_at_start(program)
        self.unused_inputs = {k for k, slot in program.inputs.items() if slot not in needed}
        self.is_legacy = source is not None and not configs.is_json(source.program)
        self.fallback = FallbackPredictors(name, functools.partial(_rebuild, engine, source))
        self._may_fall_back = source is not None and not engine.options.full_graph
        self._declined: set[Hashable] = set()
        self._dtypes: dict[str, set[str]] = {}
        self._parameters = Parameters(engine, self.fallback.discard)

    @property
    def engine(self) -> Engine:
        return self._engine

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.input_specs.items())
        return f"<sotjit model {self.name}({inputs}) -> {', '.join(self.output_names)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        inputs = self._bind(args, kwargs)
        outputs = self.run(inputs)
        if any(isinstance(each, paddle.Tensor) for each in inputs):
            return outputs
        return [as_array(tensor) for tensor in outputs]

    def parameters(self) -> list[paddle.Tensor]:
        """The weights as Parameters.

        Later calls of the model see any change that is made to them.
        """
        with eager_inference():
            return self._parameters.lend()

    def weights(self) -> list[paddle.Tensor]:
        """The tensors that the compiled code reads, which nobody may change."""
        return [self._engine.start[slot.number] for slot in self.program.weights.values()]

    def run(
        self, inputs: Sequence[Data | None], raises_as_paddle: bool = False
    ) -> list[paddle.Tensor]:
        """Run the model on inputs in order, and fall back to Paddle's predictor if they do not
        compile.

        If Paddle refuses them too, `raises_as_paddle` gives the error the type of Paddle's.
        """
        with eager_inference():
            if self._parameters.are_lent:
                self._parameters.synchronize()
            return self._run(inputs, raises_as_paddle)

    def _run(self, inputs: Sequence[Data | None], raises_as_paddle: bool) -> list[paddle.Tensor]:
        if self._declined and _signature(inputs) in self._declined:
            return self._run_paddles(inputs)
        try:
            return self._run_compiled(inputs)
        except (TypeError, ValueError) as error:
            # For an index out of range, Paddle's predictor may read any memory.
            if not self._may_fall_back or isinstance(error.__cause__, IndexError):
                raise
            return self._run_declined(inputs, error, raises_as_paddle)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        names = self.input_names
        if len(args) != len(names) or kwargs:
            self._require_names(len(args), kwargs)
            args = [*args, *map(kwargs.get, names[len(args) :])]
        for name, value in zip(names, args):
            if not isinstance(value, _INPUT_TYPES) and name not in self.unused_inputs:
                kind = type(value).__name__
                raise TypeError(f"the input {name!r} must be a NumPy array or a tensor, not {kind}")
        return args

    def _require_names(self, positional: int, keywords: Collection[str]) -> None:
        names = self.input_names
        known = f"its inputs are {', '.join(map(repr, names)) or 'none'}"
        if positional > len(names):
            raise TypeError(f"{self.name} got {positional} inputs; {known}")
        for name in keywords:
            if name not in names[positional:]:
                fault = (
                    f"got the input {name!r} twice" if name in names else f"has no input {name!r}"
                )
                raise TypeError(f"{self.name} {fault}; {known}")
        for name in names[positional:]:
            if name not in keywords and name not in self.unused_inputs:
                raise TypeError(f"{self.name} lacks the input {name!r}; {known}")

    def _run_compiled(self, inputs: Sequence[Data | None]) -> list[paddle.Tensor]:
        tensors = [self._tensor(name, each) for name, each in zip(self.input_names, inputs)]
        try:
            return self._engine.run(tensors)
        except (InternalError, GraphBreakError):
            raise
        except (TypeError, ValueError, RuntimeError, IndexError, OSError) as error:
            given = ", ".join(
                self._described(k, x) for k, x in zip(self.input_names, tensors) if x is not None
            )
            raise ValueError(f"{self.name} cannot run on {given}: {files.gist(error)}") from error

    def _described(self, name: str, tensor: paddle.Tensor) -> str:
        spec = self.input_specs[name]
        declared = "" if spec.allows(tensor.shape) else f" (the input {name!r} is saved as {spec})"
        return f"{name} of shape {list(tensor.shape)}{declared}"

    def _run_declined(
        self, inputs: Sequence[Data | None], error: Exception, raises_as_paddle: bool
    ) -> list[paddle.Tensor]:
        try:
            results = self._run_paddles(inputs)
        except (TypeError, ValueError, RuntimeError, IndexError, OSError, MemoryError) as refusal:
            kind = type(refusal if raises_as_paddle else error)
            raise kind(str(error)) from error.__cause__
        if len(self._declined) < _MOST_DECLINED:
            self._declined.add(_signature(inputs))
        self.fallback.announce_once(f"sotjit does not compile this call, as {error}")
        return results

    def _run_paddles(self, inputs: Sequence[Data | None]) -> list[paddle.Tensor]:
        feeds = {
            name: None if each is None else _as_tensor_if_bits(each, spec)
            for (name, spec), each in zip(self.input_specs.items(), inputs)
            if name not in self.unused_inputs or isinstance(each, _INPUT_TYPES)
        }
        return as_tensors(self.fallback.run(feeds))

    def _tensor(self, name: str, value: Data | None) -> paddle.Tensor | None:
        if name in self.unused_inputs:
            return None
        if value is None:
            raise ValueError(f"the input {name!r} has no data; call copy_from_cpu on its handle")
        spec = self.input_specs[name]
        dtype = dtype_of(value, spec.dtype)
        if dtype != spec.dtype and dtype not in self._accepts(name):
            found = Spec(dtype, tuple(value.shape))
            raise TypeError(f"the input {name!r} of {self.name} must be {spec}, not {found}")
        if isinstance(value, paddle.Tensor):
            tensor = value.detach() if value.place.is_cpu_place() else value.detach().cpu()
            # A loop borrows its memory, which another thread could otherwise replace.
            return c_ops.share_data(tensor) if self._engine.loops and tensor.size else tensor
        # No op writes to an input, so a plain array needs no copy.
        array = np.require(np.asarray(value), value.dtype.newbyteorder("="), ["C", "A", "W"])
        return (
            owner_of(array) if array.size and array.ndim else paddle.to_tensor(array, place="cpu")
        )

    def _accepts(self, name: str) -> set[str]:
        if name not in self._dtypes:
            slot = self.program.inputs[name]
            self._dtypes[name] = accepted_dtypes(self.program, slot, self.is_legacy)
        return self._dtypes[name]


def _signature(inputs: Sequence[Data | None]) -> Hashable:
    return tuple(
        (x.dtype.name, tuple(x.shape)) if isinstance(x, _INPUT_TYPES) else None for x in inputs
    )


def _as_tensor_if_bits(value: Data, spec: Spec) -> Data:
    """Convert a uint16 array that holds bfloat16 to a tensor, or Paddle would read integers."""
    is_bits = spec.dtype == dtype_of(value, spec.dtype) == "bfloat16"
    return paddle.to_tensor(value, place="cpu") if is_bits else value


def _rebuild(engine: Engine, source: ModelSource | None) -> PaddlePredictor:
    assert source
    current = {name: engine.start[slot.number] for name, slot in engine.program.weights.items()}
    weights = source.unused | current
    return fallback.rebuild(source.program, {k: weights[k] for k in source.order}, source.settings)


def as_tensors(outputs: Sequence[fallback.Output]) -> list[paddle.Tensor]:
    with eager_inference():
        tensors = [paddle.to_tensor(array, place="cpu") for array, _ in outputs]
    for tensor, (_, lod) in zip(tensors, outputs):
        set_lod(tensor, lod)
    return tensors


def as_array(tensor: paddle.Tensor) -> np.ndarray:
    """A NumPy array that shares the tensor's memory, also in static mode."""
    with dynamic_mode():
        return array_on(tensor)


@contextlib.contextmanager
def eager_inference() -> Iterator[None]:
    """Ops run at once and with no gradients, also in a script that is in static mode."""
    with dynamic_mode(), paddle.no_grad():
        yield


def _optimized(program: Program) -> Program:
    return loop_invariants.hoist(padding.pad_suppressions(program))


def from_files(
    found: Files, options: Options, name: str | None = None, settings: Config | None = None
) -> Model:
    """Load a saved model.

    `settings` configure Paddle's predictor, should a call fall back to it.
    """
    name, contents = name or str(found.program), found.program.read_bytes()
    # The weights are inputs of the code, so it does not depend on them.
    digest = hashlib.sha256(contents).hexdigest() + found.program.suffix
    with _named(name), eager_inference():
        if not (program := cache.load(cache.key_of(digest))):
            program = _optimized(files.read_program(found.program))
            cache.save(cache.key_of(digest), program)
        weights = files.read_weights(found.weights, program)
    unused = {key: tensor for key, tensor in weights.items() if key not in program.weights}
    source = ModelSource(contents, list(weights), unused, settings and Config(settings))
    with eager_inference():
        return Model(Engine(program, weights, options, name, digest), name, source)


def from_program(
    pir: Any, feed_list: Sequence[Any] | None, fetch_list: Sequence[Any] | None, options: Options
) -> Model:
    """Make a model of an in-memory static program, with copies of the global scope's weights."""

    def value_of(item: Any) -> Any:
        if isinstance(item, Value):
            return item
        for value in pir.list_vars():
            if value.has_name and value.name == item:
                return value
        raise ValueError(f"the program has no value named {item!r}")

    if fetch_list is None:
        outputs = importer.fetched(pir)
    else:
        values = enumerate(map(value_of, fetch_list))
        outputs = [(x.name if x.has_name else f"fetch_name_{k}", x) for k, x in values]
    if not outputs:
        raise ValueError("a program needs a fetch_list, unless it has fetch ops")
    name, inputs = "the program", feed_list and list(map(value_of, feed_list))
    with _named(name), eager_inference():
        program = _optimized(importer.convert(pir, outputs, inputs))
        weights = {weight: _from_scope(weight) for weight in program.weights}
        return Model(Engine(program, weights, options, name), name)


def _from_scope(name: str) -> Any:
    if (array := scope_value(name)) is None:
        raise ValueError(f"the weight {name!r} has no value; run the startup program first")
    return paddle.to_tensor(array, place="cpu")


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise type(error)(f"sotjit cannot run {name}, as {error}") from None
