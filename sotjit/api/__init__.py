"""The ways to turn the JIT on, and to steer it."""

from sotjit.api.control import Stats, add_break_graph_function, disable, reset, stats
from sotjit.api.decorator import symbolic_translate
from sotjit.api.installing import install, uninstall
from sotjit.api.loading import Model, load
from sotjit.api.threads import get_num_threads, set_num_threads
from sotjit.api.weights import drop_originals

__all__ = [
    "Model",
    "Stats",
    "add_break_graph_function",
    "disable",
    "drop_originals",
    "get_num_threads",
    "install",
    "load",
    "reset",
    "set_num_threads",
    "stats",
    "symbolic_translate",
    "uninstall",
]
