"""`sotjit run`: becomes the user's program, with an environment that switches sotjit on later.

    sotjit run --auto train.py
    -> SOTJIT_RUN='{"install": {"auto": true, ...}, ...}' PYTHONPATH=.../bootstrap python train.py

In each Python process that inherits these, `bootstrap/` puts a hook on imports. Once the program
has imported Paddle, with whatever flags it has set by then, the hook calls `activation.activate`.
"""

from __future__ import annotations

import json
import os
import site
import subprocess
import sys
from typing import Any, NamedTuple, NoReturn

from sotjit.host import system

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")


class Settings(NamedTuple):
    install: dict[str, Any]  # The keywords of `sotjit.install`.
    explain: bool
    html: str | None


def launch(command: list[str], settings: Settings) -> NoReturn:
    """Run the command in place of this process."""
    reporter = str(os.getpid()) if system.KEEPS_PROCESS_ID else "next"
    own_path = os.environ.get("PYTHONPATH")
    variables = {
        "SOTJIT_RUN": json.dumps(settings._asdict()),
        # No child reports, as its output may be another program's input.
        "SOTJIT_RUN_REPORTER": reporter if settings.explain or settings.html else "",
        "PYTHONPATH": _BOOTSTRAP + os.pathsep + own_path if own_path else _BOOTSTRAP,
    }
    system.become(command, os.environ | variables)


def interpreter_flags() -> list[str]:
    """The command-line flags that this Python was started with, to pass on to the program."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That function leaves out the rest, which a child should not inherit.
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return [*flags, "-i"] if sys.flags.interactive else flags


def can_start_hook() -> bool:
    """Whether a Python with this one's flags runs `bootstrap/`, or the installed `.pth` file."""
    if sys.flags.no_site:
        return False
    is_installed = any(
        os.path.exists(os.path.join(x, "sotjit.pth")) for x in site.getsitepackages()
    )
    return is_installed or not sys.flags.ignore_environment
