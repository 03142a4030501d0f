"""The grammar of the command line."""

from __future__ import annotations

import argparse
import importlib.metadata
import os

from sotjit import config


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sotjit", description="A tracing JIT for PaddlePaddle.")
    parser.add_argument("--version", action="version", version=f"sotjit {version_of('sotjit')}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a script with its to_static functions, predictors or Layers on sotjit",
        usage="sotjit run [options] script.py [args ...]",
    )
    run.add_argument("--auto", action="store_true", help="also compile hot functions and loops")
    run.add_argument("--now", action="store_true", help="with --auto, do not wait for it to pay")
    run.add_argument("--explain", action="store_true", help="print the report at exit")
    run.add_argument("--html", metavar="FILE", type=os.path.abspath, help="save the report")
    run.add_argument("--freeze", action="store_true", help="promise that weights do not change")
    run.add_argument("--fast-math", action="store_true", help="allow errors relative to a tile")
    run.add_argument("--weights", choices=config.WEIGHT_FORMATS, help="for frozen matrices")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    timing = commands.add_parser("bench", help="compare a saved model with Paddle's own predictor")
    timing.add_argument("model", help="its folder, its prefix, or its .json or .pdmodel file")
    timing.add_argument(
        "--shape",
        metavar="[NAME=]1,3,640,640",
        type=_shape,
        action="append",
        default=[],
        help="once for each input that has open sizes besides its batch",
    )
    timing.add_argument("--fast-math", action="store_true", help="as for run")
    commands.add_parser("info", help="show versions, CPU features and the usable backends")
    kernels = commands.add_parser("cache", help="show the disk cache, or clear it")
    kernels.add_argument("action", nargs="?", choices=["clear"])
    return parser


def _shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, is_named, sizes = text.rpartition("=")
    if not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{sizes!r} is not a list of sizes, such as 1,3,640,640")
    return name if is_named else None, tuple(map(int, sizes.split(",")))


def version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"
