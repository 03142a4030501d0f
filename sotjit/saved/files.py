"""Finds a saved model's files, and reads them with Paddle's own readers."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.base import core
from paddle.base.proto import framework_pb2

from sotjit.saved import importer
from sotjit.saved.program import Program, Spec

_SUFFIXES = (".json", ".pdmodel")
_OLDEST = "__model__"
_HEADER_BYTES = 20  # Of each tensor in a file, before its type and shape.
# What Paddle's readers raise on bad data.
_REFUSALS = (ValueError, RuntimeError, OSError, IndexError, MemoryError, TypeError)


class Files(NamedTuple):
    program: Path
    weights: Path  # One file with all of them, or a folder with a file for each.


def locate(path: str | os.PathLike[str]) -> Files:
    """From a folder with one model, the files' common prefix, or either file."""
    path = Path(path)
    if path.is_dir():
        if (path / _OLDEST).is_file():
            return Files(path / _OLDEST, next(path.glob("__params__"), path))
        stems = {file.stem for file in path.glob("*.pdiparams")}
        stems = stems or {file.stem for suffix in _SUFFIXES for file in path.glob(f"*{suffix}")}
        if len(stems) > 1:
            names = ", ".join(sorted(stems))
            raise ValueError(f"{path} holds several models ({names}); add one's name to the path")
        if stems:
            return locate(path / f"{stems.pop()}.pdiparams")
    prefix = path.with_suffix("") if path.suffix in (*_SUFFIXES, ".pdiparams") else path
    programs = [path] if path.suffix in _SUFFIXES else [Path(f"{prefix}{x}") for x in _SUFFIXES]
    for program in programs:
        if program.is_file():
            return Files(program, Path(f"{prefix}.pdiparams"))
    raise FileNotFoundError(errno.ENOENT, "No saved model (.json or .pdmodel)", str(path))


def read_program(path: Path) -> Program:
    try:
        pir, unused = _read_pir(path)
        outputs = importer.fetched(pir)
    except _REFUSALS as error:
        raise ValueError(f"{path} is not a whole Paddle model: {gist(error)}") from error
    if not outputs:
        raise ValueError(f"{path} is not a whole Paddle model: it has no outputs")
    program = importer.convert(pir, outputs)
    program.unused = {name: spec for name, spec in unused.items() if name not in program.weights}
    return program


def _read_pir(path: Path) -> tuple[Any, dict[str, Spec]]:
    """Also gives the weights that an old program declares, which it need not use."""
    if path.suffix == ".json":
        pir = core.pir.Program()
        core.deserialize_pir_program(str(path), pir)
        return pir, {}
    old = core.ProgramDesc(path.read_bytes())
    if not old.num_blocks():
        raise ValueError("it is empty")
    dense = core.VarDesc.VarType.DENSE_TENSOR
    weights = [x for x in old.block(0).all_vars() if x.persistable() and x.type() == dense]
    dtypes = paddle.pir.core.vartype_to_datatype
    specs = {x.name(): Spec(dtypes[x.dtype()].name.lower(), tuple(x.shape())) for x in weights}
    return paddle.pir.translate_to_pir(old), specs


def read_weights(path: Path, program: Program) -> dict[str, Any]:
    specs: Any = {name: program.specs[slot.number] for name, slot in program.weights.items()}
    specs = dict(sorted((specs | program.unused).items()))  # A file has no names, only this order.
    if not specs:
        return {}
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "The model's weights are missing", str(path))
    tensors = {name: paddle.Tensor() for name in specs}
    try:
        _fill(path, {name: tensor.get_tensor() for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            _require_fit(name, tensor, specs[name])
    except _REFUSALS as error:
        raise ValueError(f"{path} does not hold this model's weights: {gist(error)}") from error
    return tensors


def _fill(path: Path, tensors: Mapping[str, Any]) -> None:
    """Paddle's readers do not notice if a file ends within its last tensor."""
    if path.is_dir():
        for name, tensor in tensors.items():
            if Path(name).name != name:
                raise ValueError(f"{name!r} is not the name of a file")
            _fill(path / name, {name: tensor})
        return
    core.load_combine_func(str(path), [*tensors], [*tensors.values()], False, core.CPUPlace())
    if (missing := sum(map(_stored_bytes, tensors.values())) - path.stat().st_size) > 0:
        raise ValueError(f"it ends {missing} bytes early")


def _stored_bytes(tensor: Any) -> int:
    description = framework_pb2.VarType.TensorDesc(
        data_type=int(tensor._dtype()), dims=tensor.shape()
    )
    data = math.prod(tensor.shape()) * core.size_of_dtype(tensor._dtype())
    return _HEADER_BYTES + description.ByteSize() + data


def _require_fit(name: str, tensor: Any, spec: Spec) -> None:
    found = Spec(tensor.dtype.name.lower(), tuple(tensor.shape))
    is_single = {found.shape, spec.shape} == {(), (1,)}  # Old files have no tensors without axes.
    if found.dtype != spec.dtype or not (is_single or spec.allows(found.shape)):
        raise ValueError(f"{name!r} is {found}, but the model needs {spec}")


def gist(error: Exception) -> str:
    """Paddle's message, without its trace of C++ calls."""
    return " ".join(str(error).rpartition("-" * 22)[2].partition("[Hint")[0].split())
