"""Runs read_pages.py with one OCR package, on plain Paddle or under `sotjit run`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.ocr_packages import read_pages


class Reading(NamedTuple):
    lines: list[list[str]]
    seconds: list[float]
    output: str


def read(package: str, on_sotjit: bool, *flags: str) -> Reading:
    """Reads the pages in a new process with an empty cache. `flags` go to `sotjit run`."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "pages.json")
        script = [read_pages.__file__, package, result]
        command = (
            ["-m", "sotjit", "run", *flags, *script] if on_sotjit else [*script, "--no-onednn"]
        )
        # Paddle's predictor has one thread unless its config says otherwise, which wins here too.
        variables = {"SOTJIT_CACHE_DIR": folder, "SOTJIT_STRICT": "1", "SOTJIT_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, "-P", *command],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{package} failed:\n{done.stderr[-2000:]}")
        found = json.loads(result.read_text())
    return Reading([x["lines"] for x in found], [x["seconds"] for x in found], done.stdout)
