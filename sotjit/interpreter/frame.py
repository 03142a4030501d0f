"""The interpreter's frame: CPython's local slots and value stack, holding symbolic values."""

from __future__ import annotations

from typing import Any

from sotjit.cpython.decode import Listing
from sotjit.directives import markers
from sotjit.directives.graph_breaks import Origin
from sotjit.values.base import Object, Value, new_serial


class Frame:
    """One activation of a function in the symbolic interpreter. None in a slot stands for NULL."""

    break_frame: Frame | None = None  # This frame or the caller in which a break would happen.
    resumable = False  # A graph break can suspend this frame.
    loop: Origin | None = None  # The first backward jump since the last tensor op.
    keeps_handled: Value | None = None  # For a generator that yielded in an `except` block.
    namespace: Any = None  # For the body of a class.
    instruction_count = 0  # The interpreter's count at the start of the current instruction.
    changes_user_state = True  # False if it changes only a library's own state.
    summary_builder: Any = None  # Set if the call is being summarised.

    def __init__(self, function: Object, listing: Listing, slots: list[Any]) -> None:
        self.function, self.listing, self.instructions = function, listing, listing.instructions
        self.locals = slots + [None] * (len(listing.slot_names) - len(slots))
        self.stack: list[Any] = []
        self.index = 0  # The instruction that is running,
        self.next = 0  # and the one to run after it.
        self.is_library, self.serial = markers.is_library(code := listing.code), new_serial()
        self.filename = code.co_filename
        self.is_in_library_file = markers.is_library_file(self.filename)

    @property
    def lineno(self) -> int:
        return self.listing.lineno(self.index)

    @property
    def line(self) -> tuple[str, int]:
        return self.filename, self.lineno

    @property
    def globals(self) -> Any:
        return self.function.field("__globals__")

    @property
    def builtins(self) -> Any:
        return getattr(self.function, "builtins", None) or self.function.field("__builtins__")

    @property
    def delegate(self) -> Value | None:
        """For a generator suspended in `yield from`, the iterator that it delegates to."""
        return self.stack[-1] if self.instructions[self.index - 1].op == "SEND" else None

    def push(self, value: Value | None) -> None:
        self.stack.append(value)

    def pop(self) -> Any:
        return self.stack.pop()

    def pop_many(self, count: int) -> list[Any]:
        cut = len(self.stack) - count
        values = self.stack[cut:]
        del self.stack[cut:]
        return values

    def jump(self) -> None:
        self.next = self.instructions[self.index].target  # type: ignore[assignment]
