"""The ways to turn the JIT on, and to steer it."""

from sotjit.api.control import Stats, add_break_graph_function, disable, reset, stats
from sotjit.api.decorator import symbolic_translate
from sotjit.api.to_static import install, uninstall

__all__ = [
    "Stats",
    "add_break_graph_function",
    "disable",
    "install",
    "reset",
    "stats",
    "symbolic_translate",
    "uninstall",
]
