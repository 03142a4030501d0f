"""The `sotjit` command.

The time that `sotjit run` takes to start is added to the user's program. So this package imports
what only other commands need, and even `sotjit.config`, on first use.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from sotjit.cli import launcher, programs
from sotjit.cli.arguments import parse


def main(arguments: Sequence[str] | None = None) -> int:
    parser, options = parse(sys.argv[1:] if arguments is None else arguments)
    _check_environment(parser)
    if options.command == "run":
        _run(parser, options)
    from sotjit.cli import commands  # It imports Paddle, which `run` must leave to the script.

    if options.command == "info":
        return commands.info()
    if options.command == "cache":
        return commands.cache(options.action == "clear")
    if options.command == "export":
        return commands.export(options)
    return commands.compare(options)


def _check_environment(parser: argparse.ArgumentParser) -> None:
    if any(name.startswith("SOTJIT_") and name != "SOTJIT_CACHE_DIR" for name in os.environ):
        from sotjit import config

        try:
            config.apply_environment()
        except ValueError as error:
            parser.error(str(error))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    try:
        command = programs.command_line(options.program)
    except programs.CannotStart as error:
        parser.exit(2, f"sotjit: {error}\n")
    try:
        launcher.launch(command, _settings(parser, options))
    except OSError as error:
        # The file exists, so what is missing is the program that its first line names.
        reason = (
            "its interpreter is missing" if type(error) is FileNotFoundError else error.strerror
        )
        parser.exit(2, f"sotjit: can't run {command[0]!r}: {reason}\n")


def _settings(parser: argparse.ArgumentParser, options: argparse.Namespace) -> launcher.Settings:
    if options.html and not os.path.isdir(os.path.dirname(options.html)):
        parser.error(f"--html: there is no folder {os.path.dirname(options.html)}")
    if options.weights and not options.freeze:
        parser.error("--weights needs --freeze, as the matrices are converted only once")
    if options.precision == "int8" and options.auto and not options.freeze:
        parser.error("--auto --precision int8 needs --freeze, as weights are converted only once")
    if options.now and not options.auto:
        parser.error("--now needs --auto, as nothing else waits to be compiled")
    names = "auto", "now", "freeze", "precision", "fast_math", "weights"
    install = {name: getattr(options, name) for name in names}
    return launcher.Settings(install, options.explain, options.html)
