"""A model that sotjit has exported. It needs NumPy, and the other files of this folder.

    model = Model(threads=2)
    (output,) = model(array)

This file is the same in every export. It reads the model's names and shapes from the library.
"""

from __future__ import annotations

import ctypes
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Model", "Spec"]

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ELF_MACHINES = {b"\x3e\0": "x86_64", b"\xb7\0": "aarch64"}

# These follow the C header.
_MAX_RANK = 9
_DTYPES = (
    *("", "bool", "int32", "int64", "float32", "float64", "float16", "bfloat16"),
    *("int8", "uint8", "int16", "complex64", "complex128"),
)
_EXCEPTIONS = (None, ValueError, TypeError, ValueError, ValueError, OSError, OSError, MemoryError)
_WORD, _ADDRESS, _COUNT = ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t
_TYPE_FIELDS = ("dtype", _WORD), ("rank", _WORD), ("shape", _WORD * _MAX_RANK)
_Error = ctypes.c_char * 1024

_ARRAY_DTYPES = [np.dtype("uint16" if x == "bfloat16" else x or "void") for x in _DTYPES]
_CODES = {dtype: code for code, dtype in enumerate(_ARRAY_DTYPES)}


class _Tensor(ctypes.Structure):
    _fields_ = [*_TYPE_FIELDS, ("data", _ADDRESS), ("bytes", _COUNT), ("owner", _ADDRESS)]


class _Spec(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("is_used", _WORD), *_TYPE_FIELDS]


class _Signature(ctypes.Structure):
    _fields_ = [
        ("input_count", _COUNT),
        ("output_count", _COUNT),
        ("inputs", ctypes.POINTER(_Spec)),
        ("outputs", ctypes.POINTER(_Spec)),
    ]


class Spec(NamedTuple):
    """A tensor's declared dtype and shape. An open size is None."""

    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


def _require_this_cpu(library: str) -> None:
    """Refuse a library for another architecture, which the loader would report as missing."""
    with open(library, "rb") as file:
        wanted, own = _ELF_MACHINES.get(file.read(20)[18:]), os.uname().machine
    if wanted not in (None, own):
        raise OSError(f"{library} was exported for {wanted}, but this CPU is {own}")


def _spelled_by_inode(path: str) -> str:
    """The same path, with the file's number in the way that its slashes are written.

    The loader knows a library by its path, and would take a new export for the one before.
    """
    detour = f"{os.stat(path).st_ino:b}".replace("0", "/").replace("1", "/.")
    return f"{os.path.dirname(path)}{detour}/{os.path.basename(path)}"


class _Library:
    """The functions of the folder's shared library, whose names begin as its own does."""

    def __init__(self) -> None:
        files = [x for x in os.listdir(_FOLDER) if x.startswith("lib") and x.endswith(".so")]
        if len(files) != 1:
            raise OSError(f"{_FOLDER} must hold one shared library, but it has {len(files)}")
        _require_this_cpu(path := os.path.join(_FOLDER, files[0]))
        library = ctypes.CDLL(_spelled_by_inode(path))

        def function(name: str, result: Any, *parameters: Any) -> Any:
            prototype = ctypes.CFUNCTYPE(result, *parameters)
            return prototype((f"{files[0][3:-3]}_model_{name}", library))

        status, text = ctypes.c_int, ctypes.c_char_p
        self.signature = function("signature", ctypes.POINTER(_Signature))().contents
        self.open = function("open", status, text, ctypes.c_int, _ADDRESS, _ADDRESS)
        self.target = function("target", text, _ADDRESS)
        self.threads = function("threads", ctypes.c_int, _ADDRESS)
        self.run = function("run", status, _ADDRESS, _ADDRESS, _COUNT, _ADDRESS, _COUNT, _ADDRESS)
        self.release = function("release", None, ctypes.POINTER(_Tensor))
        self.close = function("close", None, _ADDRESS)


class _Output:
    """The library's memory for one result. It is freed with the last array that views it."""

    def __init__(self, tensor: _Tensor, release: Any) -> None:
        self._tensor, self._release = tensor, release
        self.__array_interface__ = {
            "shape": tuple(tensor.shape[: tensor.rank]),
            "typestr": _ARRAY_DTYPES[tensor.dtype].str,
            "data": (tensor.data, False),
            "version": 3,
        }

    def __del__(self) -> None:
        self._release(self._tensor)


class Model:
    """Call it with NumPy arrays, by position or by name, to get a list of its outputs.

    Any number of threads may call it at once. A call uses at most `threads` threads, and by default
    one for each core. `target` names the code that was picked for this CPU.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads cannot be {threads!r}; the valid values are 1, 2, 3...")
        self._library = library = _Library()
        self._handle, self._asked, error = _ADDRESS(), threads, _Error()
        path, count = os.fsencode(os.path.join(_FOLDER, "weights.bin")), min(threads or 0, 2**30)
        _check(library.open(path, count, ctypes.byref(self._handle), error), error)
        weakref.finalize(self, library.close, self._handle).atexit = False  # Daemons may be in it.
        self.target: str = library.target(self._handle).decode()
        self.threads: int = library.threads(self._handle)
        inputs = library.signature.inputs[: library.signature.input_count]
        outputs = library.signature.outputs[: library.signature.output_count]
        self.input_specs = {_text(x.name): _spec_of(x) for x in inputs}
        self.input_names = list(self.input_specs)
        self.unused_inputs = {_text(x.name) for x in inputs if not x.is_used}
        self.output_specs = [_spec_of(x) for x in outputs]
        self.output_names = [_text(x.name) for x in outputs]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.input_specs.items())
        return f"<exported model ({inputs}) -> {', '.join(self.output_names)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._asked,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        names, library, error = self.input_names, self._library, _Error()
        arrays = [*map(self._array, names, self._bind(args, kwargs))]
        inputs = (_Tensor * len(arrays))(*map(_tensor_of, arrays))
        outputs = (_Tensor * len(self.output_names))()
        _check(library.run(self._handle, inputs, len(inputs), outputs, len(outputs), error), error)
        return [np.asarray(_Output(tensor, library.release)) for tensor in outputs]

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        names = self.input_names
        if len(args) == len(names) and not kwargs:
            return args
        rest = names[len(args) :]
        faults = [f"got {len(args)} inputs"] * (len(args) > len(names))
        faults += (f"has no input {x!r}" for x in kwargs if x not in names)
        faults += (f"got the input {x!r} twice" for x in kwargs if x not in rest)
        faults += (
            f"lacks the input {x!r}" for x in rest if x not in {*kwargs, *self.unused_inputs}
        )
        if faults:
            known = ", ".join(map(repr, names)) or "none"
            raise TypeError(f"the model {faults[0]}; its inputs are {known}")
        return [*args, *map(kwargs.get, rest)]

    def _array(self, name: str, value: Any) -> np.ndarray | None:
        if name in self.unused_inputs:
            return None
        if not isinstance(value, (np.ndarray, np.generic)):
            raise TypeError(f"the input {name!r} must be a NumPy array, not {type(value).__name__}")
        if (dtype := value.dtype.newbyteorder("=")) not in _CODES:
            found = Spec(str(dtype), value.shape)
            raise TypeError(f"the input {name!r} must be {self.input_specs[name]}, not {found}")
        return np.require(np.asarray(value), dtype, ["C", "A"])


def _tensor_of(array: np.ndarray | None) -> _Tensor:
    if array is None:
        return _Tensor()
    shape, address = array.shape[:_MAX_RANK], array.ctypes.data
    return _Tensor(_CODES[array.dtype], array.ndim, shape, address, array.nbytes)


def _spec_of(spec: _Spec) -> Spec:
    return Spec(_DTYPES[spec.dtype], tuple(None if n < 0 else n for n in spec.shape[: spec.rank]))


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _check(status: int, error: Any) -> None:
    if exception := _EXCEPTIONS[status]:
        raise exception(_text(error.value))
