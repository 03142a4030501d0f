"""Notes where a trace leaves a `try` or `with` block, as an interrupt may be raised there."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import NamedTuple

from sotjit.cpython.liveness import is_live
from sotjit.graph.ir import Var
from sotjit.interpreter.frame import Frame
from sotjit.steering import markers
from sotjit.values.tensors import Tensor


class BlockExit(NamedTuple):
    step: int  # The first one outside the block.
    instruction: int  # The last one inside it.
    nodes: int  # How many the graph has by then.
    needed: list[Var]  # The results that the block's `except` or `finally` may read.


def block_exit(frame: Frame, inside: int, nodes: int) -> Iterator[BlockExit]:
    """Nothing for a block whose handler does the same whether or not there is an exception."""
    handler = frame.instructions[inside].handler
    assert handler
    first, second = (x.op for x in frame.instructions[handler.target : handler.target + 2])
    if (
        first != "PUSH_EXC_INFO"
        or frame.index == handler.target
        or len(frame.stack) < handler.depth
    ):
        return
    if second != "WITH_EXCEPT_START":
        live = (x for k, x in enumerate(frame.locals) if is_live(frame.listing, handler.target, k))
        needed = [x.var for x in live if isinstance(x, Tensor) and not x.source]
        yield BlockExit(frame.step, inside, nodes, needed)
    elif not _is_paddles(frame.stack[handler.depth - 1]):
        yield BlockExit(frame.step, inside, nodes, [])


def _is_paddles(exit_method: object) -> bool:
    function = getattr(exit_method, "fields", {}).get("__func__")
    real = function and function.real
    return type(real) is types.FunctionType and markers.keeps_own_books(real.__code__)
