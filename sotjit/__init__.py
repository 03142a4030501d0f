"""An exact, fast tracing JIT for PaddlePaddle."""

import importlib
import os
import sys
from typing import TYPE_CHECKING


def _is_launcher() -> bool:
    """Whether this process is `sotjit run`, which only starts the script's and needs no Paddle."""
    if sys.argv[1:2] != ["run"]:
        return False
    program = sys.argv[0]
    if program == "-m":  # Python is still looking for the module.
        program = sys.orig_argv[-len(sys.argv) :][0].removeprefix("-m")
    return os.path.basename(program) in ("sotjit", "sotjit.exe")


if not _is_launcher():
    # These two refuse a system or a Paddle on which the rest would fail.
    from sotjit.host import system  # noqa: F401
    from sotjit.paddle_compat import versions  # noqa: F401

    # isort: split
    from sotjit.runtime import gc_pause

    # Our many new objects would set off collections that also walk through all of Paddle's.
    with gc_pause.paused():
        from sotjit import old_pickles, psdb  # noqa: F401
        from sotjit.api import (
            Model,
            Stats,
            add_break_graph_function,
            disable,
            drop_originals,
            get_num_threads,
            install,
            load,
            reset,
            set_num_threads,
            stats,
            symbolic_translate,
            uninstall,
        )
        from sotjit.directives.graph_breaks import GraphBreakError
        from sotjit.directives.placement import fp16_guard, shard, shard_guard
        from sotjit.errors import ExportError, InternalError, SotjitWarning
        from sotjit.report.recording import Report, explain, record

if TYPE_CHECKING:
    from sotjit import parallel, testing
    from sotjit.api.exporting import export
else:

    def __getattr__(name: str) -> object:
        """Import these three on first use. They fill no registry, and nothing else needs them."""
        if name == "export":
            return importlib.import_module(f"{__name__}.api.exporting").export
        if name not in ("parallel", "testing"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ExportError",
    "GraphBreakError",
    "InternalError",
    "Model",
    "Report",
    "SotjitWarning",
    "Stats",
    "add_break_graph_function",
    "disable",
    "drop_originals",
    "explain",
    "export",
    "fp16_guard",
    "get_num_threads",
    "install",
    "load",
    "parallel",
    "psdb",
    "record",
    "reset",
    "set_num_threads",
    "shard",
    "shard_guard",
    "stats",
    "symbolic_translate",
    "testing",
    "uninstall",
]
