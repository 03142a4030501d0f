"""The handlers for the instructions of `cpython.decode`, in one module for each family."""

from sotjit.opcodes import calls, containers, control, exceptions, names, patterns, stack
from sotjit.opcodes.registry import HANDLERS

__all__ = ["HANDLERS", "calls", "containers", "control", "exceptions", "names", "patterns", "stack"]
