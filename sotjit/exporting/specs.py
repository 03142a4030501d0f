"""Reads the user's `input_spec` and `examples`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.exporting.probes import Abstract, Probe
from sotjit.paddle_compat import versions
from sotjit.saved.fragments import MOST_NUMBERS
from sotjit.saved.program import Program, Spec


def spec_of(item: object) -> Spec | None:
    """What an `InputSpec`, a tensor or an array declares. Anything else gives None."""
    if not isinstance(item, paddle.static.InputSpec | paddle.Tensor | np.ndarray):
        return None
    shape = tuple(None if n is None or n < 0 else n for n in item.shape)
    return Spec(versions.name_of(item.dtype), shape)


def name_of(item: Any) -> str | None:
    return item.name if isinstance(item, paddle.static.InputSpec) else None


def for_saved(input_spec: Sequence[Any], declared: Mapping[str, Spec]) -> dict[str, Spec]:
    """The specs by input. One with no name is for the input at its own position."""
    if len(input_spec) > len(declared):
        raise ValueError(f"input_spec has {len(input_spec)} items; {_known(declared)}")
    found = {}
    for default, item in zip(declared, input_spec):
        if not (spec := spec_of(item)):
            raise TypeError(f"input_spec needs InputSpecs, not a {type(item).__name__}")
        if (name := name_of(item) or default) not in declared:
            raise ValueError(f"the model has no input {name!r}; {_known(declared)}")
        if spec.dtype != declared[name].dtype:
            raise TypeError(f"the input {name!r} must be {declared[name]}, not {spec}")
        found[name] = spec
    return found


def probe_of(example: Sequence[Any] | Mapping[str, Any], program: Program) -> Probe:
    """An example has an array, a tensor or a shape for each input, by position or by name.

    It may leave out those that have no open size.
    """
    inputs = program.inputs
    if not isinstance(example, Mapping):
        if not isinstance(example, list | tuple) or len(example) > len(inputs):
            raise TypeError(f"each example must be a list or a dict of inputs; {_known(inputs)}")
        example = dict(zip(inputs, example))
    if unknown := [name for name in example if name not in inputs]:
        raise ValueError(f"the model has no input {unknown[0]!r}; {_known(inputs)}")
    probe = {}
    for name, slot in inputs.items():
        spec = program.specs[slot.number]
        assert spec
        item = example.get(name, spec.shape)
        has_data = isinstance(item, paddle.Tensor | np.ndarray)
        shape = tuple(item.shape if has_data else item) if np.iterable(item) or has_data else ()
        if not (spec.allows(shape) and all(type(n) is int and n > 0 for n in shape)):
            raise ValueError(f"the input {name!r} is {spec}, but an example has {list(shape)}")
        is_read = has_data and slot in program.sizing and item.size <= MOST_NUMBERS
        contents = tuple(np.asarray(item).ravel().tolist()) if is_read else None
        probe[slot] = Abstract(spec.dtype, shape, contents)
    return probe


def _known(inputs: Mapping[str, object]) -> str:
    return f"the model's inputs are {', '.join(map(repr, inputs)) or 'none'}"
