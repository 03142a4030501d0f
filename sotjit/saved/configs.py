"""Reads what a `paddle.inference.Config` asks for, and writes one for Paddle's own predictor."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import paddle.inference

from sotjit.config import Options
from sotjit.host import cores
from sotjit.saved import files
from sotjit.saved.files import Files
from sotjit.saved.program import Unsupported

Config: TypeAlias = paddle.inference.Config

_THREADS = "set_cpu_math_library_num_threads"
# A config does not tell whether these were called, so `install` wraps them with `noting`.
NOTED = "enable_custom_device", "enable_ipu", _THREADS
_called: weakref.WeakKeyDictionary[Config, set[str]] = weakref.WeakKeyDictionary()


def noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(config: Config, *args: Any, **kwargs: Any) -> Any:
        _called.setdefault(config, set()).add(name)
        return method(config, *args, **kwargs)

    return noted


def _was_called(name: str, config: Config) -> bool:
    return name in _called.get(config, ())


def _is_on(option: str, config: Config) -> bool:
    """Whether a config's option is on, read from `summary()` as it has no getter."""
    return re.search(rf"\| {option} +\| true".encode(), _contents(config.summary)) is not None


# What only Paddle's own predictor gives.
_REQUESTS: dict[str, Callable[[Config], bool]] = {
    "TensorRT": Config.tensorrt_engine_enabled,
    "a GPU": Config.use_gpu,
    "an XPU": Config.use_xpu,
    "ONNX Runtime": Config.onnxruntime_enabled,
    "OpenVINO": Config.openvino_engine_enabled,
    "the ranges of its shapes": Config.shape_range_info_collected,
    "a custom device": functools.partial(_was_called, "enable_custom_device"),
    "an IPU": functools.partial(_was_called, "enable_ipu"),
    "Paddle's profile": functools.partial(_is_on, "enable_profile"),
}


def require_servable(config: Config) -> None:
    for what, is_asked in _REQUESTS.items():
        if is_asked(config):
            raise Unsupported(f"sotjit cannot serve a config that asks for {what}")


def asks_for_int8(config: Config) -> bool:
    """Whether a config turns on oneDNN's int8 kernels, which not every build of Paddle has."""
    return hasattr(Config, "onednn_int8_enabled") and config.onednn_int8_enabled()


def uses_optimized_model(config: Config) -> bool:
    """Whether Paddle reads the program that it saved after its passes, if there is one."""
    return _is_on("use_optimized_model", config)


def writes_files(config: Config) -> bool:
    """Whether Paddle saves the program after its passes, as it creates a predictor."""
    return _is_on("save_optimized_model", config) or _is_on("ir_debug", config)


def with_threads(options: Options, config: Config) -> Options:
    threads = config.cpu_math_library_num_threads()
    if threads > 1 or _was_called(_THREADS, config):
        # PaddleOCR asks for ten on any machine, and threads that share a core only wait.
        return replace(options, threads=max(min(threads, cores.usable()), 1))
    return options


def model_name(config: Config) -> str:
    if config.model_from_memory():
        return "the model in memory"
    return os.fsdecode(_contents(config.prog_file) or _contents(config.model_dir))


@contextlib.contextmanager
def model_files(config: Config) -> Iterator[Files]:
    """The files of a config's model. A model in memory is written to temporary ones for Paddle."""
    program, weights, folder = map(
        _contents, (config.prog_file, config.params_file, config.model_dir)
    )
    if config.model_from_memory():
        with contextlib.ExitStack() as stack:
            try:
                temporary = stack.enter_context(tempfile.TemporaryDirectory())
                found = write_program(program, Path(temporary))
                found.weights.write_bytes(weights)
            except OSError as error:
                raise Unsupported(f"sotjit cannot unpack the model in memory: {error}") from error
            yield found
    elif folder and (not program or _is_overridden(program, folder)):
        yield files.locate(os.fsdecode(folder))
    elif program:
        path = Path(os.fsdecode(program))
        yield Files(path, Path(os.fsdecode(weights or folder or bytes(path.parent))))
    else:
        raise ValueError("the config names no model")


def _is_overridden(program: bytes, folder: bytes) -> bool:
    """Whether Paddle ignores the config's old-format program file for its folder's `__model__`."""
    return not program.endswith(b".json") and Path(os.fsdecode(folder), "__model__").is_file()


def is_json_in_memory(config: Config) -> bool:
    return config.model_from_memory() and is_json(_contents(config.prog_file))


def is_json(program: bytes) -> bool:
    return program.startswith(b"{")


def write_program(program: bytes, folder: Path) -> Files:
    """Write a program's bytes into a folder. Returns its path, and the path for its weights."""
    suffix = ".json" if is_json(program) else ".pdmodel"
    found = Files(folder / f"model-in-memory{suffix}", folder / "weights-in-memory")
    found.program.write_bytes(program)
    return found


def for_files(found: Files, settings: Config | None = None) -> Config:
    """A config for Paddle's predictor on these files, which follows `settings`.

    Without those, oneDNN is off, as it fails on some models and rounds more.
    """
    if settings is None or settings.model_from_memory():  # No call takes that back.
        config = Config()
        if hasattr(config, "disable_onednn"):  # Some builds have no oneDNN.
            config.disable_onednn()
        config.disable_glog_info()
        config.switch_ir_optim(settings is None or settings.ir_optim())
    else:
        config = Config(settings)
        config.enable_save_optim_model(False)
    if found.weights.is_dir() and found.program.stem == "__model__":
        config.set_model(bytes(found.weights))
    else:
        config.set_model("")
        config.set_prog_file(bytes(found.program))
        config.set_params_file(bytes(found.weights) if found.weights.is_file() else "")
    return config


def _contents(getter: Callable[[], str]) -> bytes:
    """The bytes behind a config's text getter, also if they are not valid UTF-8."""
    try:
        return getter().encode()
    except UnicodeDecodeError as error:
        return error.object
