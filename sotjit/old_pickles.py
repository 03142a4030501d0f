"""Opens pickles that name a module which has moved since they were written.

A pickle stores each class and function as a module's path and a name. Those of decorated functions
and Layers name `sotjit.config`, `sotjit.runtime.entries` and `sotjit.runtime.wrappers`, so these
three must not move. A Layer from `sotjit.shard`, or one that holds a `shard_guard`, also names the
placement markers, which have moved twice. A `GraphBreakError` and the breaks of a report name
their own classes.
"""

from __future__ import annotations

import sys
import types

from sotjit.directives import graph_breaks, placement

_PLACEMENT = {
    "_bare_layer": placement._bare_layer,
    "Guard": placement.MarkScope,
    "fp16_guard": placement.fp16_guard,
    "shard": placement.shard,
    "shard_guard": placement.shard_guard,
}
_MOVED: dict[str, dict[str, object]] = {
    "sotjit.placement": _PLACEMENT,  # Format 1.
    "sotjit.steering": {},
    "sotjit.steering.breaks": {
        "BreakInfo": graph_breaks.BreakInfo,
        "GraphBreakError": graph_breaks.GraphBreakError,
        "Line": graph_breaks.SourceLine,
    },
    "sotjit.steering.placement": _PLACEMENT,  # Format 2.
}

for _path, _names in _MOVED.items():
    sys.modules[_path] = types.ModuleType(_path)
    vars(sys.modules[_path]).update(_names)
