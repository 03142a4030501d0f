"""Turns a code object's line events on and off. runtime/line_events.c receives them."""

from __future__ import annotations

import functools
import sys
from types import CodeType
from typing import Any

from sotjit.runtime import _hook

_TOOL_IDS = 5, 4, 3  # The one that Python sets aside for optimizers, and the two that are free.


def watch(code: CodeType, table: list[Any]) -> None:
    _hook.set_lines(code, table)
    _monitor(code, True)


def unwatch(code: CodeType) -> None:
    _monitor(code, False)
    _hook.set_lines(code, None)


if sys.version_info >= (3, 12):

    def _monitor(code: CodeType, is_on: bool) -> None:
        if (tool := _tool()) is not None:
            sys.monitoring.set_local_events(tool, code, sys.monitoring.events.LINE * is_on)

    @functools.cache
    def _tool() -> int | None:
        tool = next((x for x in _TOOL_IDS if sys.monitoring.get_tool(x) is None), None)
        if tool is not None:
            sys.monitoring.use_tool_id(tool, "sotjit")
            sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, _hook.on_line)
        return tool

else:

    def _monitor(code: CodeType, is_on: bool) -> None:
        """In 3.11 the table itself is the switch."""
