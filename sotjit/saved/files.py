"""Finds a saved model's files, and reads them with Paddle's own readers."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from sotjit.paddle_compat import inference, versions
from sotjit.paddle_compat.pir import read_program as read_pir
from sotjit.paddle_compat.tensors import lod_of
from sotjit.saved import importer, quantized_weights
from sotjit.saved.legacy import descs
from sotjit.saved.legacy import importer as legacy
from sotjit.saved.program import Program, Spec, Unsupported
from sotjit.saved.program_builder import ProgramBuilder

_SUFFIXES = (".json", ".pdmodel")
# Programs without a prefix. Beside each lies one file with all weights, or a file for each.
_BARE_PROGRAMS = ("__model__", "__model__.json", "model")
_BARE_WEIGHTS = ("__params__", "params", "__model__.pdiparams")
# What Paddle's readers raise on bad data.
_REFUSALS = (ValueError, RuntimeError, OSError, IndexError, MemoryError, TypeError)


class WeightMismatch(Unsupported, ValueError):
    """A stored weight differs from the program's declaration, so it may be another model's."""


class Files(NamedTuple):
    program: Path
    weights: Path  # One file with all of them, or a folder with a file for each.


def locate(path: str | os.PathLike[str]) -> Files:
    """Find a model's files from their folder, their common prefix, or the path of either."""
    path = Path(path)
    if path.is_dir() and (found := _in_folder(path)):
        return found
    prefix = path.with_suffix("") if path.suffix in (*_SUFFIXES, ".pdiparams") else path
    programs = [path] if path.suffix in _SUFFIXES else [Path(f"{prefix}{x}") for x in _SUFFIXES]
    for program in (*programs, path):
        if program.is_file() and program.name in _BARE_PROGRAMS:
            return _beside(program)
        if program.is_file() and program in programs:
            return Files(program, Path(f"{prefix}.pdiparams"))
    raise FileNotFoundError(errno.ENOENT, "No saved model (.json or .pdmodel)", str(path))


def _in_folder(folder: Path) -> Files | None:
    """The files of a folder's one model, skipping "._" files and Paddle's optimized copy."""
    visible = [file for file in folder.iterdir() if not file.name.startswith("._")]
    stems = {file.stem for file in visible if file.suffix == ".pdiparams"}
    for name in _BARE_PROGRAMS:
        if (folder / name).is_file() and (name.startswith("__") or not stems):
            return _beside(folder / name)
    stems = stems or {file.stem for file in visible if file.suffix in _SUFFIXES}
    stems = stems - {"_optimized"} or stems
    if len(stems) > 1:
        names = ", ".join(sorted(stems))
        raise ValueError(f"{folder} holds several models ({names}); add one's name to the path")
    return locate(folder / f"{stems.pop()}.pdiparams") if stems else None


def _beside(program: Path) -> Files:
    combined = filter(Path.is_file, map(program.with_name, _BARE_WEIGHTS))
    return Files(program, next(combined, program.parent))


def read_program(path: Path) -> Program:
    """Read a program file. As in Paddle, it has the old format unless its name ends in ".json"."""
    try:
        if path.suffix != ".json":
            old = descs.parse(path.read_bytes())
        else:
            pir = read_pir(path)
            if not (outputs := importer.fetched(pir)):
                raise ValueError("it has no outputs")
    except Unsupported:
        raise
    except _REFUSALS as error:
        raise ValueError(f"{path} is not a whole Paddle model: {gist(error)}") from error
    if path.suffix == ".json":
        return importer.convert(pir, outputs, as_predictor=True)
    return legacy.convert(old)


def read_interface(path: Path) -> Program:
    """A program with the inputs, outputs and weights of a whole file, and none of its ops."""
    if path.suffix == ".json":
        pir = read_pir(path)
        inputs, outputs, weights = importer.interface(pir)
    else:
        inputs, outputs, weights = descs.interface(path.read_bytes())
    if not outputs:
        raise ValueError(f"{path} is not a whole Paddle model: it has no outputs")
    program = (writer := ProgramBuilder()).program
    program.inputs = {name: writer.new_slot(spec) for name, spec in inputs}
    program.outputs = [(name, writer.new_slot(spec)) for name, spec in outputs]
    program.weights = {name: writer.new_slot(spec) for name, spec in weights}
    return program


def read_weights(path: Path, program: Program) -> dict[str, Any]:
    """Read all of a model's weights, by name.

    A combined file has them in the order of the names.
    """
    specs: Any = {name: program.specs[slot.number] for name, slot in program.weights.items()}
    specs = dict(sorted((specs | program.unused).items()))
    if not specs:
        return {}
    if None in specs.values():
        raise Unsupported("one of its weights is not a dense tensor")
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "The model's weights are missing", str(path))
    tensors = {name: paddle.Tensor() for name in specs}
    try:
        _fill(path, tensors)
    except _REFUSALS as error:
        raise ValueError(f"{path} does not hold this model's weights: {gist(error)}") from error
    retyped, reshaped = quantized_weights.may_be_int8(program), quantized_weights.scales(program)
    for name, slot in program.weights.items():
        found, spec = (
            Spec(versions.name_of(tensors[name].dtype), tuple(tensors[name].shape)),
            specs[name],
        )
        is_single = {found.shape, spec.shape} == {(), (1,)}  # Old files have no 0-D tensors.
        has_dtype = found.dtype == spec.dtype or (found.dtype == "int8" and slot in retyped)
        if not (has_dtype and (is_single or slot in reshaped or spec.allows(found.shape))):
            raise WeightMismatch(f"{name!r} in {path} is {found}, but the model needs {spec}")
        if lod_of(tensors[name]):
            raise Unsupported(f"its weight {name!r} has a LoD")
    return tensors


def _fill(path: Path, tensors: Mapping[str, Any]) -> None:
    if path.is_dir():
        for name, tensor in tensors.items():
            if ".." in Path(name).parts:
                raise ValueError(f"{name!r} is not the name of a file in it")
            if not (file := path / name.lstrip("/")).is_file():  # A name may have folders.
                raise ValueError(f"it has no file {name!r}")
            _fill(file, {name: tensor})
        return
    inference.load_weights(path, tensors)


def gist(error: Exception) -> str:
    """Paddle's message, without its trace of C++ calls."""
    return " ".join(str(error).rpartition("-" * 22)[2].partition("[Hint")[0].split())
