"""PIR, the IR of Paddle's static programs: reading a program, building one, and running it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import pir
from paddle.base import core, framework, libpaddle

from sotjit.host import locks
from sotjit.paddle_compat.framework import FLAGS

T = TypeVar("T")
Program: Any = pir.Program
Value: Any = pir.Value
static_ops: Any = libpaddle.pir.ops  # Each adds its op to the program that is being built.

# An op's gradient ops, and their decomposition into ops that can be differentiated again.
has_vjp, call_vjp = core.has_vjp, core.call_vjp
has_decomposed_vjp, call_decomposed_vjp = core.has_decomp_vjp, core.call_decomp_vjp

_IN_ORDER = "FLAGS_enable_pir_in_executor_trace_run"
_NOTHING = core.eager.Tensor(np.zeros(1, "float32"), core.CPUPlace(), name="sotjit_nothing")
_lock = locks.fork_safe_lock()  # PIR has one insertion point, and Paddle has one set of flags.


def read_program(path: Path) -> Program:
    core.deserialize_pir_program(bytes(path), program := core.pir.Program())
    return program


def inplace_operands(op: Any) -> dict[int, int]:
    """For each result that the op writes in place, the position of that operand."""
    return dict(core.pir.get_op_inplace_info(op))


def scope_value(name: str) -> np.ndarray | None:
    """A copy of a variable of the global scope, or None if it has no value."""
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return np.array(variable.get_tensor())


def statically(build: Callable[[], T]) -> T:
    """Call `build` so that Paddle's ops add to a static program, and return its result.

    It runs on a new thread that has no eager tracer, as `enable_static` would affect all threads.
    """
    outcome = Future[T]()

    def work() -> None:
        core._switch_tracer(None)
        before = pir.get_current_insertion_point()
        try:
            outcome.set_result(build())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            pir.set_insertion_point(before)

    # Not a pool's thread: `submit` needs a lock that a fork may take before it waits for ours.
    with _lock:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    return outcome.result()


class StaticProgram:
    """A program that is built inside `statically`, and then called with a tensor for each feed."""

    def __init__(self) -> None:
        self.program = pir.Program()
        self.block = self.program.global_block()
        self.feeds: list[str] = []
        self.fetches = 0
        self.executor: Any = None
        pir.set_insertion_point_to_block_end(self.block)

    def feed(self, shape: Sequence[int], dtype: Any) -> Any:
        self.feeds.append(f"feed{len(self.feeds)}")
        return static_ops.data(self.feeds[-1], list(shape), dtype, core.Place())

    def fetch(self, value: Any) -> None:
        pir.set_insertion_point_to_block_end(self.block)
        static_ops.fetch(value, f"fetch{self.fetches}", self.fetches).persistable = True
        self.fetches += 1

    def __call__(self, *tensors: Any) -> list[Any]:
        with _lock:
            if self.executor is None:
                self._prepare()
            for name, tensor in zip(self.feeds, tensors):
                dense = tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()
                core.set_feed_variable(self.scope, dense.get_tensor(), name, 0)
            # Otherwise each executor starts five threads, which a forked child would wait for.
            before, FLAGS[_IN_ORDER] = FLAGS[_IN_ORDER], True
            try:
                results = self.executor.run(self.feeds, False)._move_to_list()
            finally:
                FLAGS[_IN_ORDER] = before
                for name in self.feeds:  # The scope must not keep the caller's memory.
                    core.set_feed_variable(self.scope, _NOTHING.get_tensor(), name, 0)
            # The next run writes to the same memory.
            return [core.eager.Tensor(result, result._place()).clone() for result in results]

    def _prepare(self) -> None:
        if framework.in_cinn_mode():
            libpaddle.pir.apply_cinn_pass(self.program)
        place, self.scope = core.Place(), core.Scope()
        place.set_place(core.CPUPlace())  # Also where new tensors go to a GPU by default.
        self.plan = core.Plan([core.Job("default")], {"default": self.program})
        self.executor = core.StandaloneExecutor(place, self.plan, self.scope)
