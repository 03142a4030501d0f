"""An exact, fast tracing JIT for PaddlePaddle."""

from sotjit import psdb
from sotjit.api import Stats, add_break_graph_function, disable, reset, stats, symbolic_translate
from sotjit.breaks import GraphBreakError
from sotjit.errors import InternalError, SotjitWarning

__all__ = [
    "GraphBreakError",
    "InternalError",
    "SotjitWarning",
    "Stats",
    "add_break_graph_function",
    "disable",
    "psdb",
    "reset",
    "stats",
    "symbolic_translate",
]
