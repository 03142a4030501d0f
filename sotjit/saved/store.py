"""Keeps a saved model's program and its compiled fragments in the disk cache."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import paddle
from paddle.base import core

from sotjit.backends import native
from sotjit.backends.native.llvm import cache
from sotjit.config import Options
from sotjit.graph.records import Op


@functools.cache
def _versions() -> bytes:
    """Ours is the source itself, so that no edit of a checkout meets its old entries."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for file in sorted([*package.rglob("*.py"), *package.rglob("_runner*.so")]):
        digest.update(file.read_bytes())
    others = sys.version, paddle.__version__, paddle.__git_commit__, np.__version__
    return digest.digest() + repr((*others, llvmlite.__version__)).encode()


def key_of(program: bytes, options: Options) -> str:
    """The weights are inputs of the code, so it does not depend on them."""
    setting = repr((options, native.target_for(options))).encode()
    return hashlib.sha256(_versions() + setting + program).hexdigest()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, core.CPUPlace):
            return core.CPUPlace, ()
        return (Op, ()) if isinstance(value, Op) else NotImplemented  # Only compiling reads these.


def save(key: str, entry: object) -> None:
    _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(entry)
    cache.store(key, data.getvalue())


def load(key: str) -> Any:
    """None unless this user's own, undamaged entry is there."""
    data = cache.load(key)
    return pickle.loads(data) if data else None
