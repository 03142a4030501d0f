"""Switches sotjit on in a process of `sotjit run` that has just imported Paddle."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys

from sotjit.api import install
from sotjit.cli.launcher import Settings
from sotjit.host import system
from sotjit.report.recording import record


def activate(encoded_settings: str, reports: bool) -> None:
    settings = Settings(**json.loads(encoded_settings))
    install(**settings.install)
    if reports:
        _report_at_exit(settings)


def _report_at_exit(settings: Settings) -> None:
    recording, process = contextlib.ExitStack(), os.getpid()
    report = recording.enter_context(record())
    system.register_at_fork(after_in_child=recording.close)

    @atexit.register
    def finish() -> None:
        recording.close()
        if os.getpid() != process:
            return
        try:
            if settings.explain:
                _print_at_exit(str(report))
        finally:
            if settings.html:
                report.save_html(settings.html)


def _print_at_exit(text: str) -> None:
    """Print safely at exit, when `sys.stdout` may be closed or unable to encode the text."""
    stream = sys.__stdout__ if getattr(sys.stdout, "closed", False) else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
