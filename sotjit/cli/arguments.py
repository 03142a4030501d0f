"""The grammar of the command line."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence

_RUN_FLAGS_WITH_VALUES = "--html", "--weights", "--precision"


def parse(words: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """The parser, for errors, and the options. Those of `run` have the words of its `program`."""
    parser = make_parser()
    # argparse never sees the program's words, as it would reject `--f` as ambiguous even there.
    start = _program_start(words) if words and words[0] == "run" else len(words)
    options = parser.parse_args(words[:start])
    options.program = list(words[start:])
    return parser, options


def _program_start(words: Sequence[str]) -> int:
    """The index of the first word after `run` that is neither its option nor an option's value."""
    index = 1
    while index < len(words):
        word = words[index]
        if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
            break
        index += 2 if any(name.startswith(word) for name in _RUN_FLAGS_WITH_VALUES) else 1
    return index


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sotjit", description="A tracing JIT for PaddlePaddle.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a program with its to_static functions, predictors or hot code on sotjit",
        usage="sotjit run [options] (script.py | -m module | command) [args ...]",
        description="Run a script, a module as `python -m` does, or a command such as a console "
        "script. All that follows its name is passed on to it.",
    )
    run.add_argument("--auto", action="store_true", help="also compile hot functions and loops")
    run.add_argument("--now", action="store_true", help="with --auto, do not wait for it to pay")
    run.add_argument("--explain", action="store_true", help="print the report at exit")
    run.add_argument("--html", metavar="FILE", type=os.path.abspath, help="save the report")
    run.add_argument("--freeze", action="store_true", help="promise that weights do not change")
    run.add_argument("--fast-math", action="store_true", help="allow errors relative to a tile")
    timing = commands.add_parser("bench", help="compare a saved model with Paddle's own predictor")
    export = commands.add_parser("export", help="compile a saved model to run with no Paddle")
    export.add_argument("-o", "--output", metavar="FOLDER", required=True, help="the new package")
    export.add_argument(
        "--target",
        metavar="NAME",
        action="append",
        help="once for each CPU to hold code for; by default avx2 and avx512, or neon on ARM",
    )
    export.add_argument("--freeze", action="store_true", help="as for run; an export always is")
    export.add_argument(
        "--static", action="store_true", help="take only the sizes of --shape, as dynamic=False"
    )
    for command, purpose in (timing, "to time"), (export, "that must work, and to tune for"):
        command.add_argument("model", help="its folder, its prefix, or its .json or .pdmodel file")
        command.add_argument(
            "--shape",
            metavar="[NAME=]1,3,640,640",
            type=_shape,
            action="append",
            default=[],
            help=f"the sizes {purpose}; once for each input that has open sizes besides its batch",
        )
        command.add_argument("--fast-math", action="store_true", help="as for run")
    for command in run, export:
        command.add_argument(
            "--weights",
            metavar="FORMAT",
            choices=_Choices("WEIGHT_FORMATS"),
            help="for frozen matrices: %(choices)s",
        )
    for command in run, timing, export:
        command.add_argument(
            "--precision",
            metavar="NAME",
            choices=_Choices("PRECISIONS"),
            default="fp32",
            help="what to compute in: %(choices)s",
        )
    commands.add_parser("info", help="show versions, CPU features and the usable backends")
    kernels = commands.add_parser("cache", help="show the disk cache, or clear it")
    kernels.add_argument("action", nargs="?", choices=["clear"])
    return parser


class _Choices:
    """A flag's choices, which are looked up in `config` only if it or `--help` is given."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __iter__(self) -> Iterator[str]:
        from sotjit import config

        return iter(getattr(config, self.name))


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"sotjit {version_of('sotjit')}")
        parser.exit()


def _shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, is_named, sizes = text.rpartition("=")
    if not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{sizes!r} is not a list of sizes, such as 1,3,640,640")
    return name if is_named else None, tuple(map(int, sizes.split(",")))


def version_of(distribution: str) -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"
