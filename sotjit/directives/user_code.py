"""Tells installed code from the user's own, and finds the user's line that leads into it."""

from __future__ import annotations

import functools
import importlib.metadata
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from sotjit.directives import markers
from sotjit.directives.graph_breaks import BreakInfo, Reason, SourceLine

_SITE_FOLDERS = ("site-packages", "dist-packages")
_SCRIPTS = sysconfig.get_path("scripts") + os.sep


@functools.lru_cache(maxsize=4096)
def installed_path(filename: str) -> PurePath | None:
    """An installed file's path from its package's folder on, or None if it is not installed."""
    path, searched = PurePath(filename), [PurePath(x) for x in sys.path if isinstance(x, str)]
    for folder in path.parents:
        inside = path.relative_to(folder)
        if folder.name in _SITE_FOLDERS:
            return inside
        if folder in searched and inside.parts[0] in _recorded(folder):
            return inside
    return None


@functools.cache
def _recorded(folder: PurePath) -> set[str]:
    """The top-level names that `pip install --target` has put in a folder, by its RECORD files."""
    try:
        found = importlib.metadata.distributions(path=[str(folder)])
        rows = [row for each in found for row in (each.read_text("RECORD") or "").splitlines()]
    except (OSError, ValueError):
        return set()
    return {row.partition(",")[0].partition("/")[0] for row in rows}


def package_of(filename: str) -> str | None:
    path = installed_path(filename)
    return path.parts[0].removesuffix(".py") if path else None


def caller_of(filename: str, traced: Iterable[tuple[str, int]] = ()) -> SourceLine | None:
    """The innermost line of the user's code on the stack, if `filename` is in an installed package.

    `traced` has the lines of the symbolic frames, outermost first, which continue the real stack.
    """
    if not installed_path(filename):
        return None
    real = traceback.walk_stack(sys._getframe())
    lines = [*reversed([*traced]), *((frame.f_code.co_filename, lineno) for frame, lineno in real)]
    users = [SourceLine(*line) for line in lines if _is_users(line[0])]
    # Code with no source, such as a dataclass's `__init__`, is mostly nobody's own.
    return next((line for line in users if linecache.getline(*line)), users[0] if users else None)


def _is_users(filename: str) -> bool:
    is_launcher = filename.startswith(_SCRIPTS)
    return not (is_launcher or markers.is_library_file(filename) or installed_path(filename))


def for_user(info: BreakInfo, reason: Reason, traced: Iterable[tuple[str, int]]) -> BreakInfo:
    """Add the user's calling line to a break inside a package, with a hint that applies there."""
    caller, hint = caller_of(info.filename, traced), reason.hint
    if caller and reason.needs_edit:
        hint = (
            f"This code belongs to {package_of(info.filename)}, and costs only time. To avoid it, "
            "leave the call undecorated, and decorate the Layers inside it that have no break."
        )
    return replace(info, caller=caller, hint=hint)
