"""An exact, fast tracing JIT for PaddlePaddle."""

from sotjit import psdb, testing
from sotjit.api import Stats, add_break_graph_function, disable, reset, stats, symbolic_translate
from sotjit.breaks import GraphBreakError
from sotjit.errors import InternalError, SotjitWarning
from sotjit.report.recording import Report, explain, record

__all__ = [
    "GraphBreakError",
    "InternalError",
    "Report",
    "SotjitWarning",
    "Stats",
    "add_break_graph_function",
    "disable",
    "explain",
    "psdb",
    "record",
    "reset",
    "stats",
    "symbolic_translate",
    "testing",
]
