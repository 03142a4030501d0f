"""The decorator's options and the environment's switches, checked in one place."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sotjit.host import cores, system

BACKENDS = ("auto", "native", "pir", "eager")
PRECISIONS = ("fp32", "fp16", "bf16", "mixed", "int8")
WEIGHT_FORMATS = ("fp16", "bf16", "int8", "int4")
LOG_TOPICS = ("breaks", "recompiles", "guards", "graphs", "bytecode", "prims", "passes", "kernels")

# Paddle lowers the root logger's level, which would turn every topic on.
logging.getLogger("sotjit").setLevel(logging.getLogger("sotjit").level or logging.WARNING)


def require(name: str, value: object, valid: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in valid):
        choices = ", ".join(map(repr, valid))
        raise ValueError(f"{name} cannot be {value!r}; the valid values are {choices}")


@dataclass(frozen=True)
class Options:
    """The keywords of `symbolic_translate`, and a predictor's own number of `threads`."""

    backend: str | Callable[..., Any] = "auto"
    full_graph: bool = False
    dynamic: bool | None = None
    freeze: bool = False
    precision: str = "fp32"
    fast_math: bool = False
    weights: str | None = None
    threads: int | None = field(default=None, repr=False)  # So it is in no key of the disk cache.

    def __post_init__(self) -> None:
        if not callable(self.backend):
            require("backend", self.backend, BACKENDS)
        require("full_graph", self.full_graph, (False, True))
        require("dynamic", self.dynamic, (None, False, True))
        require("freeze", self.freeze, (False, True))
        require("fast_math", self.fast_math, (False, True))
        require("precision", self.precision, PRECISIONS)
        require("weights", self.weights, (None, *WEIGHT_FORMATS))
        if self.weights:
            self.require_frozen()
        if self.rounds_weights and not self.is_native:
            raise ValueError(f"{self.rounds_weights} needs the backend 'native' or 'auto'")

    def require_frozen(self) -> None:
        """Raise if an option needs `freeze`. `install` waits, as predictors are always frozen."""
        if self.rounds_weights and not self.freeze:
            raise ValueError(
                f"{self.rounds_weights} needs freeze=True, as weights are converted only once"
            )

    @property
    def rounds_weights(self) -> str | None:
        """The option, as it is written, that converts frozen weights to fewer bits, if one does."""
        if self.precision == "int8":
            return "precision='int8'"
        return self.weights and f"weights={self.weights!r}"

    def unrounded(self) -> Options:
        """These options without those that need frozen weights and the native backend."""
        precision = "fp32" if self.precision == "int8" else self.precision
        return replace(self, precision=precision, weights=None)

    @property
    def is_native(self) -> bool:
        """Whether graphs go to the native backend, if they are on a CPU."""
        return self.backend in ("auto", "native")

    @property
    def captures_training(self) -> bool:
        """Whether the backend accepts graphs that contain backward passes and optimizer updates."""
        return self.backend in ("auto", "native", "eager")


def switch(name: str) -> bool:
    """Whether an on-off variable such as SOTJIT_STRICT is on."""
    value = os.environ.get(name, "").strip().lower() or "0"
    require(name, value, ("0", "1", "false", "true"))
    return value in ("1", "true")


def num_threads() -> int:
    """The number of threads from SOTJIT_NUM_THREADS or the host. `set_num_threads` overrides it."""
    return _threads_variable() or cores.default_threads()


def _threads_variable() -> int | None:
    if not (text := os.environ.get("SOTJIT_NUM_THREADS", "").strip()):
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"SOTJIT_NUM_THREADS cannot be {text!r}; the valid values are 1, 2, 3...")
    return int(text)


def cache_dir() -> Path:
    if chosen := os.environ.get("SOTJIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(system.CACHE_HOME), "sotjit")


def logger(topic: str) -> logging.Logger:
    """The logger of one of `LOG_TOPICS`. Its messages have the level INFO or lower."""
    return logging.getLogger(f"sotjit.{topic}")


def apply_environment() -> None:
    """Reject misspelt variables, and send the topics of SOTJIT_LOG to standard error."""
    for name in ("SOTJIT_DISABLE", "SOTJIT_STRICT", "SOTJIT_VERIFY", "SOTJIT_SELF_CHECK"):
        switch(name)
    _threads_variable()
    for topic in filter(None, map(str.strip, os.environ.get("SOTJIT_LOG", "").lower().split(","))):
        require("SOTJIT_LOG", topic, LOG_TOPICS)
        log = logger(topic)
        log.setLevel(logging.INFO)
        if not log.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
            log.addHandler(handler)
