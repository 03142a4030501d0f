"""Keeps compiled programs in the disk cache, under keys that only this very version makes."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import paddle

from sotjit import disk_cache
from sotjit.graph.schema import OpSchema
from sotjit.paddle_compat import versions
from sotjit.prims import primitives
from sotjit.prims.build import Expr, renumber

_BINARIES = ".so", ".pyd"


def _versions() -> bytes:
    """A hash of sotjit's source, followed by the versions of its dependencies."""
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for folder, children, names in os.walk(package):  # `rglob` would double the time.
        children[:] = sorted(name for name in children if name != "__pycache__")
        for name in sorted(names):
            if name.endswith(".py") or (name.startswith("_runner") and name.endswith(_BINARIES)):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    others = sys.version, paddle.__version__, paddle.__git_commit__, np.__version__
    return digest.digest() + repr((*others, llvmlite.__version__)).encode()


# Not on first use, as by then an upgrade may have replaced the files of the code that runs.
_VERSIONS = _versions()


def key_of(*facts: object) -> str:
    """The cache key for an entry.

    The `repr` of the facts must cover all that the entry depends on.
    """
    return hashlib.sha256(_VERSIONS + repr((versions.uses_old_ir(), facts)).encode()).hexdigest()


def _blank() -> Expr:
    return object.__new__(Expr)


class _Pickler(pickle.Pickler):
    """Pickles each `Expr` as an empty object, for `dumps` to fill in, as recursing along a long
    chain of them would overflow the stack.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blanks: list[Expr] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Expr:
            self.blanks.append(value)
            return _blank, ()
        if type(value) is primitives.Primitive:
            return primitives.named, (value.name,)
        if isinstance(value, paddle.CPUPlace):
            return paddle.CPUPlace, ()
        return (
            (OpSchema, ()) if isinstance(value, OpSchema) else NotImplemented
        )  # Only compiling reads these.


def save(key: str, entry: object) -> None:
    disk_cache.store(key, dumps(entry))


def dumps(entry: object) -> bytes:
    pickler = _Pickler(data := io.BytesIO())
    pickler.dump(entry)
    for value in pickler.blanks:  # Each may add more.
        pickler.dump((value, *(getattr(value, name) for name in Expr.__slots__)))
    pickler.dump(None)
    return data.getvalue()


def load(key: str) -> Any:
    """The entry that is stored under a key, or None if it is missing, damaged or another user's."""
    return loads(data) if (data := disk_cache.load(key)) else None


def loads(data: bytes) -> Any:
    unpickler, values = pickle.Unpickler(io.BytesIO(data)), []
    entry = unpickler.load()
    for value, *fields in iter(unpickler.load, None):
        values.append(value)
        for name, field in zip(Expr.__slots__, fields):
            setattr(value, name, field)
    renumber(values)
    return entry
