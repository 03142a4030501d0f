"""Records where a trace leaves `try` and `with` blocks, so interrupts can be raised in them."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sotjit.cpython.decode import ExceptionHandler, Listing
from sotjit.cpython.liveness import is_live
from sotjit.directives import markers
from sotjit.directives.graph_breaks import Origin
from sotjit.graph.ir import Var
from sotjit.interpreter.frame import Frame
from sotjit.values.tensors import Tensor

_INTERRUPTS = {"KeyboardInterrupt", "BaseException"}
_CLASS_LOADS = {"LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "BUILD_TUPLE"}


class BlockExit(NamedTuple):
    """A point where the trace leaves a `try` or `with` block, and an interrupt can be raised."""

    instruction_count: int  # At the first instruction outside the block.
    instruction: int  # The index of the last instruction inside it.
    nodes: int  # How many nodes the graph has by then.
    needed: list[Var]  # The results that the block's `except` or `finally` may read.


def block_exit(frame: Frame, inside: int, nodes: int) -> Iterator[BlockExit]:
    """Yield the `BlockExit` for the block that `frame` has just left, if it needs one.

    `inside` is the last instruction in the block. A library's own `with`, such as `no_grad`, needs
    none, as it does the same whether or not there is an exception.
    """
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
        yield BlockExit(frame.instruction_count, inside, nodes, needed)
    elif not _is_library_exit(frame.stack[handler.depth - 1]):
        yield BlockExit(frame.instruction_count, inside, nodes, [])


def _is_library_exit(exit_method: object) -> bool:
    function = getattr(exit_method, "fields", {}).get("__func__")
    real = function and function.real
    return type(real) is types.FunctionType and markers.changes_library_state(real.__code__)


@dataclass
class TryRegion:
    """One execution of a `try` block that has `except` clauses, and the nodes that it added."""

    handler: tuple[Listing, int]
    catches_interrupt: bool
    frame: Frame
    first: int  # How many nodes the graph has at its start,
    last: int = 0  # and at its end.
    end: Origin | None = None


class TryRegions:
    """Tracks which `try` blocks the trace is inside, and which finished ones contain ops."""

    def __init__(self) -> None:
        self.open: dict[tuple[int, int], TryRegion] = {}  # By the frame's serial and the handler.
        self.with_ops: list[TryRegion] = []  # The finished regions that added nodes.

    def cross(
        self,
        frame: Frame,
        before: ExceptionHandler | None,
        nodes: int,
        origin: Callable[[], Origin],
    ) -> None:
        """Open and close regions as the frame moves to an instruction with another handler.

        `before` is the exception handler of the previous instruction.
        """
        listing = frame.listing
        old = {*_enclosing(listing, before)}
        new = {*_enclosing(listing, frame.instructions[frame.index].handler)}
        for target in old - new:
            if (region := self.open.pop((frame.serial, target), None)) and region.first < nodes:
                region.last, region.end = nodes, origin()
                self.with_ops.append(region)
        for target in new:
            if (key := (frame.serial, target)) not in self.open:
                if classes := _caught_classes(listing, target):
                    catches_interrupt = any(type(x) is not str or x in _INTERRUPTS for x in classes)
                    self.open[key] = TryRegion((listing, target), catches_interrupt, frame, nodes)


def innermost_try(listing: Listing, index: int) -> int | None:
    """The handler of the innermost `try` block around an instruction. A `with` does not count."""
    for target in _enclosing(listing, listing.instructions[index].handler):
        first, second = (x.op for x in listing.instructions[target : target + 2])
        if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
            return target
    return None


def _enclosing(listing: Listing, handler: ExceptionHandler | None) -> Iterator[int]:
    """The first instruction of an exception handler, and of each handler that encloses it."""
    while handler:
        yield handler.target
        handler = listing.instructions[handler.target].handler


def _caught_classes(listing: Listing, target: int) -> set[str | int]:
    """The exception classes that the `except` clauses at instruction `target` name.

    Each is a name or a local variable's slot. The set is empty for `finally` and `with`.
    """
    names: set[str | int] = set()
    code, at = listing.instructions, target + 1
    while code[target].op == "PUSH_EXC_INFO":
        if code[at].op == "POP_TOP":  # A bare `except`.
            return names | {"BaseException"}
        loads = [*itertools.takewhile(lambda each: each.op in _CLASS_LOADS, code[at:])]
        at += len(loads)
        if code[at].op != "CHECK_EXC_MATCH":
            break
        names |= {each.arg for each in loads if each.op != "BUILD_TUPLE"}
        at = next(each.target for each in code[at:] if each.target is not None)
    return names
