"""Finds the program that `sotjit run` is to start.

train.py --epochs 3      ->  python train.py --epochs 3
-m http.server           ->  python -m http.server
gunicorn app:app         ->  /venv/bin/gunicorn app:app
.venv/bin/gunicorn a:b   ->  .venv/bin/gunicorn a:b, on the Python of that environment
"""

from __future__ import annotations

import os
import shutil
import sys

from sotjit.cli import launcher


class CannotStart(Exception):
    """The program cannot be started, for the reason in the message."""


def command_line(words: list[str]) -> list[str]:
    """The command line for the words that follow the options of `sotjit run`."""
    if words in ([], ["--"], ["-m"]):
        raise CannotStart("run needs a script, a command, or -m and a module")
    if words[0].startswith("-m"):
        return _python(words)
    name, *arguments = words[1:] if words[0] == "--" else words
    if name == "-":  # Standard input.
        return _python([name, *arguments])
    if not _is_script(name) and (command := _find_command(name)):
        return [command, *arguments]
    try:
        os.stat(name)  # Opening it would use up a pipe.
    except OSError as error:
        hint = "" if os.sep in name or name.endswith(".py") else ", and no such command is on PATH"
        raise CannotStart(f"can't open file {name!r}: {error.strerror}{hint}") from None
    if _has_own_interpreter(name):
        return [name if os.sep in name else os.path.join(os.curdir, name), *arguments]
    return _python(["--", name, *arguments] if name.startswith("-") else [name, *arguments])


def _python(arguments: list[str]) -> list[str]:
    if not launcher.can_start_hook():
        raise CannotStart(
            "run cannot work under Python's -S, and under -E or -I only if pip installed it"
        )
    return [sys.executable, *launcher.interpreter_flags(), *arguments]


def _is_script(name: str) -> bool:
    """Whether it is a file, or a folder that Python can run. Other folders hide no command."""
    if os.path.isdir(name):
        return any(os.path.exists(os.path.join(name, f"__main__.{x}")) for x in ("py", "pyc"))
    return os.path.exists(name)


def _find_command(name: str) -> str | None:
    """Search PATH. This Python's folder goes first if PATH lacks it, as activating would put it."""
    folders, own = os.get_exec_path(), os.path.dirname(sys.executable)
    return shutil.which(name, path=os.pathsep.join(folders if own in folders else [own, *folders]))


def _has_own_interpreter(path: str) -> bool:
    """Whether a file is a binary, a shell script, or the console script of some environment.

    Any other Python file runs on this Python whatever its first line says, as in `python file`.
    """
    if sys.platform == "win32":  # There the name decides.
        return path.lower().endswith((".exe", ".bat", ".cmd"))
    if path.endswith(".py") or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    try:
        with open(path, "rb") as file:
            line = os.fsdecode(file.readline(4096))
    except OSError:  # A binary need not be readable.
        return True
    if not line.startswith("#!"):
        return line.startswith("\x7fELF")
    if "python" not in line:
        return True
    folder = os.path.dirname(line[2:].split()[0])
    return os.path.realpath(folder) == os.path.dirname(os.path.realpath(path))
