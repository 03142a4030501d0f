"""Makes an executable callable in this process."""

from __future__ import annotations

import functools
import operator
import sys
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from sotjit.backends.native.executable import formulas
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.llvm import linker
from sotjit.backends.native.runtime import _runner, output_pool, threads
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.host._signals import abort_if_interrupted
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import allocation_bytes, byte_offset, share_allocation_to

_CODES = {"bool": b"?", "int32": b"i", "int64": b"q", "float32": b"f", "float64": b"d"}
_new_holder = functools.partial(c_ops.empty, [1], paddle.uint8, paddle.CPUPlace())
_runner.configure(
    output_pool.maker,
    paddle.Tensor.data_ptr,
    paddle.Tensor.is_contiguous,
    allocation_bytes,
    byte_offset,
    share_allocation_to,
    paddle.Tensor.element_size,
    operator.attrgetter("shape", "strides"),
    _new_holder,
    _new_holder(),
)


def load(executable: Executable, is_abortable: bool = True) -> Callable[..., Any]:
    """A function of the tensors and then the symbols, which gives a tuple of the outputs.

    It gives None, having done nothing, if an input that it writes is strided or overlaps another.
    If it `is_abortable`, a signal ends a long loop in it even while a fragment defers handlers.
    Code for another CPU is not linked, and its function raises.
    """
    if not executable.target.runs_here:
        return functools.partial(_refuse, executable.target)
    threads.prepare()
    signature = executable.signature
    runner = _runner_of(executable, abort_if_interrupted if is_abortable else None)
    if signature.symbols == signature.scalars + signature.sizes:
        return runner
    tensors = [f"_{k}" for k in range(signature.tensors)]
    parameters = ", ".join([*tensors, *signature.symbols])
    arguments = ", ".join([*tensors, *signature.scalars, *signature.sizes])
    source = compile(f"lambda {parameters}: _run({arguments})", "<sotjit program>", "eval")
    return eval(source, sizes.NAMESPACE | {"_run": runner, "series": _series})


def _refuse(target: Target, *_: object) -> None:
    raise ValueError(f"this code is for {target}, but the CPU is {Target.host()}")


def _runner_of(executable: Executable, poll: Callable[[], object] | None = None) -> _runner.Runner:
    signature, relocations = executable.signature, executable.relocations
    dtypes = signature.output_dtypes
    words, code = array("q", executable.words), array("q", relocations.code)
    libraries = [linker.link(module) for module in executable.modules]
    for position, module in zip(code[::2], code[1::2]):
        words[position] = libraries[module].address
    return _runner.Runner(
        words.tobytes(),
        executable.formulas,
        relocations.numbers,
        relocations.addresses,
        executable.constants,
        tuple(map(_runner_of, executable.callees)),
        tuple(_CODES[x] if k in signature.numbers else sys.intern(x) for k, x in enumerate(dtypes)),
        labels_of(executable),
        functools.partial(_exact_values, executable.formulas, relocations.numbers, words[0]),
        poll,
        (libraries, output_pool.ReleaseOnDeath()),  # It only keeps these alive.
        signature.tensors + len(signature.scalars),
        len(signature.sizes),
    )


def labels_of(executable: Executable) -> tuple[str, ...]:
    """Those of its own launches, and then of its callees'."""
    return sum(map(labels_of, executable.callees), executable.labels)


def _series(dtype: str, numbers: Iterable[Any]) -> tuple[int, object]:
    """A scalar's value in each turn of a loop, as the address and the owner of an array."""
    values = array(_CODES[dtype].decode(), numbers)
    return values.buffer_info()[0], values


def _exact_values(
    rows: bytes, numbers: bytes, length: int, num_threads: int, *arguments: int
) -> bytes:
    """Evaluate an executable's size formulas with Python's unbounded integers.

    Only the results that the runner reads must fit in 64 bits, and the others are given as 0.
    """
    needed = {length, *array("q", numbers)[1::2]}
    values = formulas.evaluate(rows, arguments, num_threads)
    return array("q", [value if k in needed else 0 for k, value in enumerate(values)]).tobytes()
