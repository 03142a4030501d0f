"""The `sotjit` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from sotjit import config
from sotjit.cli import launcher
from sotjit.cli.arguments import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        config.apply_environment()
    except ValueError as error:
        parser.error(str(error))
    if options.command == "run":
        launcher.launch(_program(parser, options), _settings(parser, options))
    from sotjit.cli import commands  # It imports Paddle, which `run` must leave to the script.

    if options.command == "info":
        return commands.info()
    if options.command == "cache":
        return commands.cache(options.action == "clear")
    return commands.compare(options)


def _program(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    """The command line that `sotjit run` replaces its process with."""
    argv = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not argv:
        parser.error("run needs a script")
    try:
        if argv[0] != "-":  # Standard input.
            os.stat(argv[0])  # Opening it would use up a pipe.
    except OSError as error:
        parser.exit(2, f"sotjit: can't open file {argv[0]!r}: {error.strerror}\n")
    if not launcher.can_start_hook():
        parser.error(
            "run cannot work under Python's -S, and under -E or -I only if pip installed it"
        )
    ending = ["--"] if argv[0].startswith("-") and argv[0] != "-" else []
    return [sys.executable, *launcher.interpreter_flags(), *ending, *argv]


def _settings(parser: argparse.ArgumentParser, options: argparse.Namespace) -> launcher.Settings:
    if options.html and not os.path.isdir(os.path.dirname(options.html)):
        parser.error(f"--html: there is no folder {os.path.dirname(options.html)}")
    if options.weights and not options.freeze:
        parser.error("--weights needs --freeze, as the matrices are converted only once")
    if options.now and not options.auto:
        parser.error("--now needs --auto, as nothing else waits to be compiled")
    install = {name: getattr(options, name) for name in ("auto", "now", "freeze", "fast_math", "weights")}
    return launcher.Settings(install, options.explain, options.html)
