"""An exact, fast tracing JIT for PaddlePaddle."""

from sotjit import parallel, psdb, testing
from sotjit.api import Stats, add_break_graph_function, disable, reset, stats, symbolic_translate
from sotjit.breaks import GraphBreakError
from sotjit.errors import InternalError, SotjitWarning
from sotjit.placement import fp16_guard, shard, shard_guard
from sotjit.report.recording import Report, explain, record
from sotjit.to_static import install, uninstall

__all__ = [
    "GraphBreakError",
    "InternalError",
    "Report",
    "SotjitWarning",
    "Stats",
    "add_break_graph_function",
    "disable",
    "explain",
    "fp16_guard",
    "install",
    "parallel",
    "psdb",
    "record",
    "reset",
    "shard",
    "shard_guard",
    "stats",
    "symbolic_translate",
    "testing",
    "uninstall",
]
