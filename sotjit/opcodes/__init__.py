"""A handler for each instruction of `cpython.decode`, by family."""

from sotjit.opcodes import calls, containers, control, exceptions, names, patterns, stack
from sotjit.opcodes.registry import HANDLERS

__all__ = ["HANDLERS", "calls", "containers", "control", "exceptions", "names", "patterns", "stack"]
