"""A saved model as a function of arrays or tensors."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sotjit import paddles
from sotjit.backends.native import store
from sotjit.backends.zero_copy import owner_of
from sotjit.config import Options
from sotjit.errors import InternalError
from sotjit.saved import files, importer
from sotjit.saved.engine import Engine
from sotjit.saved.files import Files
from sotjit.saved.program import Spec, Unsupported
from sotjit.steering.breaks import GraphBreakError


class Model:
    """Call it with its inputs, by position or by name, to get a list of its outputs.

    They are tensors if any input is one, and otherwise NumPy arrays. Any thread may call it.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name, program = engine, name, engine.program
        specs: Any = program.specs
        self.input_specs: dict[str, Spec] = {k: specs[x.number] for k, x in program.inputs.items()}
        self.output_specs: list[Spec] = [specs[slot.number] for _, slot in program.outputs]
        self.input_names = list(program.inputs)
        self.output_names = [output for output, _ in program.outputs]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.input_specs.items())
        return f"<sotjit model {self._name}({inputs}) -> {', '.join(self.output_names)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        inputs = self._bind(args, kwargs)
        outputs = self.run(inputs)
        if any(isinstance(each, paddle.Tensor) for each in inputs):
            return outputs
        return [as_array(tensor) for tensor in outputs]

    def parameters(self) -> list[Any]:
        return [self._engine.start[slot.number] for slot in self._engine.program.weights.values()]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """From all inputs in order, to tensors."""
        with eager_inference():
            tensors = [self._tensor(name, each) for name, each in zip(self.input_names, inputs)]
            try:
                return self._engine.run(tensors)
            except (InternalError, GraphBreakError):
                raise
            except (ValueError, RuntimeError, IndexError, OSError) as error:
                shapes = (
                    f"{k} of shape {list(x.shape)}" for k, x in zip(self.input_names, tensors)
                )
                message = f"{self._name} cannot run on {', '.join(shapes)}: {files.gist(error)}"
                raise ValueError(message) from error

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        names = self.input_names
        if len(args) == len(names) and not kwargs:
            return args
        known = f"its inputs are {', '.join(map(repr, names)) or 'none'}"
        if len(args) > len(names):
            raise TypeError(f"{self._name} got {len(args)} inputs; {known}")
        for name in kwargs:
            if name not in names[len(args) :]:
                fault = (
                    f"got the input {name!r} twice" if name in names else f"has no input {name!r}"
                )
                raise TypeError(f"{self._name} {fault}; {known}")
        if missing := [name for name in names[len(args) :] if name not in kwargs]:
            raise TypeError(f"{self._name} lacks the input {missing[0]!r}; {known}")
        return [*args, *(kwargs[name] for name in names[len(args) :])]

    def _tensor(self, name: str, value: Any) -> Any:
        spec = self.input_specs[name]
        if isinstance(value, np.ndarray | np.generic):
            found = Spec(value.dtype.name, value.shape)
            found = (
                found._replace(dtype=spec.dtype) if _BITS.get(spec.dtype) == found.dtype else found
            )
        elif isinstance(value, paddle.Tensor):
            found = Spec(value.dtype.name.lower(), tuple(value.shape))
        else:
            kind = type(value).__name__
            raise TypeError(f"the input {name!r} must be a NumPy array or a tensor, not {kind}")
        if found.dtype != spec.dtype or not spec.allows(found.shape):
            error = ValueError if found.dtype == spec.dtype else TypeError
            raise error(f"the input {name!r} of {self._name} must be {spec}, not {found}")
        if isinstance(value, paddle.Tensor):
            return value.detach() if value.place.is_cpu_place() else value.detach().cpu()
        # No op writes to an input, so a plain array needs no copy.
        array = np.require(np.asarray(value), value.dtype.newbyteorder("="), ["C", "A", "W"])
        return (
            owner_of(array) if array.size and array.ndim else paddle.to_tensor(array, place="cpu")
        )


_BITS = {"bfloat16": "uint16"}  # How Paddle gives NumPy a dtype that it lacks.


def as_array(tensor: Any) -> np.ndarray:
    """An array that takes over the memory of a tensor which nothing else holds."""
    return (
        np.from_dlpack(tensor)
        if paddles.LENDS_MEMORY and tensor.size and tensor.dtype != paddle.bfloat16
        else tensor.numpy()
    )


@contextlib.contextmanager
def eager_inference() -> Iterator[None]:
    """Ops run at once and with no gradients, also in a script that is in static mode."""
    static = not paddle.in_dynamic_mode()
    with paddle.base.dygraph.guard(core.CPUPlace()) if static else contextlib.nullcontext():
        with paddle.no_grad():
            yield


def from_files(found: Files, options: Options, name: str | None = None) -> Model:
    name = name or str(found.program)
    # The weights are inputs of the code, so it does not depend on them.
    digest = hashlib.sha256(found.program.read_bytes()).hexdigest() + found.program.suffix
    with _named(name), eager_inference():
        if not (program := store.load(store.key_of(digest))):
            store.save(store.key_of(digest), program := files.read_program(found.program))
        weights = files.read_weights(found.weights, program)
    return Model(Engine(program, weights, options, name, digest), name)


def from_program(
    pir: Any, feed_list: Sequence[Any] | None, fetch_list: Sequence[Any] | None, options: Options
) -> Model:
    """It takes copies of the weights in the global scope."""

    def value_of(item: Any) -> Any:
        if isinstance(item, paddle.pir.Value):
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
        program = importer.convert(pir, outputs, inputs)
        weights = {weight: _from_scope(weight) for weight in program.weights}
    return Model(Engine(program, weights, options, name), name)


def _from_scope(name: str) -> Any:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        raise ValueError(f"the weight {name!r} has no value; run the startup program first")
    return paddle.to_tensor(np.array(variable.get_tensor()), place=core.CPUPlace())


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"sotjit cannot run {name}, as {error}") from None
