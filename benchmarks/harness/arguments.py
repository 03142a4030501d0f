"""Command-line option types that the benchmarks share."""

import argparse
import functools
import subprocess
import sys
from collections.abc import Collection

from benchmarks.harness import catalog


def _names(valid: Collection[str], text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in valid]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(valid)}")
    return list(dict.fromkeys(text.split(",")))


def add_names(parser: argparse.ArgumentParser, *flags: str, valid: Collection[str]) -> None:
    """Adds an option that takes a comma-separated subset of `valid`. The default is all of it."""
    kind, text = functools.partial(_names, valid), f"comma-separated, of: {', '.join(valid)}"
    parser.add_argument(*flags, type=kind, default=list(valid), help=text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is none of 1, 2, 3...")
    return int(text)


def _has_torch(python: str) -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    try:
        return subprocess.run([python, "-c", probe]).returncode == 0
    except OSError:
        return False


def drop_torch_if_missing(options: argparse.Namespace) -> None:
    if any(map(catalog.is_torch, options.engines)) and not _has_torch(options.torch_python):
        print(f"{options.torch_python} has no torch; see --torch-python", file=sys.stderr)
        options.engines = [engine for engine in options.engines if not catalog.is_torch(engine)]
