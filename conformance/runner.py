"""Runs a case plain and decorated, each in a forked child, and gives the verdict.

The fork lets a case crash, hang or change the process's state safely. The parent must run no
tensor op: that could start threads, which a forked child lacks and would wait for.
"""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import IO, NoReturn

import sotjit
from conformance import facts
from conformance.facts import Fact
from conformance.forced_auto import SWITCHES, Switch, forced

Decorator = Callable[[Callable[..., object]], Callable[..., object]]
Case = Callable[[Decorator], object]  # Given a decorator, it returns the values to compare.

COUNTERS = ("graphs", "breaks", "fallbacks")


class Status(StrEnum):
    EQUAL = auto()
    WRONG = auto()
    RAISED = auto()
    CRASHED = auto()
    HUNG = auto()
    INVALID = auto()  # It fails without sotjit.


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str = ""
    counted: tuple[str, ...] = ()  # Those of `COUNTERS` that were above zero.


@dataclass(frozen=True)
class Observation:
    facts: list[Fact]
    counted: tuple[str, ...]


def _outcome(case: Case, decorator: Decorator) -> Observation | Verdict:
    try:
        found = list(facts.describe(case(decorator), "result"))
    except BaseException as error:
        last_line = str(error).strip().rpartition("\n")[2]
        return Verdict(Status.RAISED, f"{type(error).__name__}: {facts.shorten(last_line, 150)}")
    return Observation(found, tuple(name for name in COUNTERS if getattr(sotjit.stats(), name)))


def _run_child(
    case: Case, decorator: Decorator, seconds: int, result: IO[bytes], printed: IO[bytes]
) -> NoReturn:
    status = 1
    try:
        signal.alarm(seconds)
        os.dup2(printed.fileno(), 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with tempfile.TemporaryDirectory() as folder:  # Some examples write files.
            os.chdir(folder)
            pickle.dump(_outcome(case, decorator), result)
        result.flush()
        sys.stdout.flush()
        status = 0
    finally:
        os._exit(status)


def _observe(case: Case, decorator: Decorator, seconds: int) -> Observation | Verdict:
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as printed:
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            _run_child(case, decorator, seconds, result, printed)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGALRM:
            return Verdict(Status.HUNG, f"no result after {seconds} s")
        if code or not result.tell():
            how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return Verdict(Status.CRASHED, how)
        result.seek(0)
        printed.seek(0)
        outcome = pickle.load(result)
        if isinstance(outcome, Verdict):
            return outcome
        text = Fact("stdout", "text", repr(printed.read().decode(errors="replace")))
        return Observation([*outcome.facts, text], outcome.counted)


def judge(case: Case, seconds: int, auto: bool = False) -> Verdict:
    """Runs a case plain and decorated, and compares the two. Each run may take `seconds`.

    With `auto` it is not decorated, and runs once for each way to force `--auto`'s switch.
    """
    eager = _observe(case, _plain, seconds)
    if isinstance(eager, Verdict):
        return Verdict(Status.INVALID, eager.reason)
    if not auto:
        return _compare(eager, _observe(case, sotjit.symbolic_translate, seconds))
    counted: set[str] = set()
    for switch in SWITCHES:
        verdict = _compare(eager, _observe(partial(_under_auto, switch, case), _plain, seconds))
        if verdict.status is not Status.EQUAL:
            return Verdict(verdict.status, f"{verdict.reason} ({switch})")
        counted.update(verdict.counted)
    return Verdict(Status.EQUAL, counted=tuple(name for name in COUNTERS if name in counted))


def _plain(function: Callable[..., object]) -> Callable[..., object]:
    return function


def _under_auto(switch: Switch, case: Case, decorator: Decorator) -> object:
    with forced(switch):
        return case(decorator)


def _compare(eager: Observation, compiled: Observation | Verdict) -> Verdict:
    if isinstance(compiled, Verdict):
        return compiled
    if difference := facts.first_difference(eager.facts, compiled.facts):
        return Verdict(Status.WRONG, difference)
    return Verdict(Status.EQUAL, counted=compiled.counted)
