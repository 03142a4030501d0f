"""Command-line option types that the benchmarks share."""

import argparse
import functools
from collections.abc import Collection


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
