"""The commands that work in this process: `info`, `bench`, `export` and `cache`."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from pathlib import Path

import paddle

from sotjit import api, config, disk_cache
from sotjit.api import exporting, get_num_threads, symbolic_translate
from sotjit.backends.native.target import Target
from sotjit.cli.arguments import version_of
from sotjit.errors import ExportError
from sotjit.report.phrases import count
from sotjit.report.recording import record
from sotjit.saved import bench
from sotjit.saved.program import Unsupported

_VECTOR_FEATURES = ("sse4", "avx", "fma", "f16c", "neon", "dotprod", "fullfp16")


def compare(options: argparse.Namespace) -> int:
    settings = config.Options(
        freeze=True,
        precision=options.precision,
        fast_math=options.fast_math,
        threads=get_num_threads(),
    )
    try:
        text, agrees = bench.compare(options.model, options.shape, settings)
    except (OSError, ValueError, Unsupported) as error:
        print(f"sotjit: {error}", file=sys.stderr)
        return 2
    print(text)
    return int(not agrees)


def export(options: argparse.Namespace) -> int:
    try:
        examples = []
        if options.shape:
            specs = api.load(options.model, full_graph=True).input_specs
            examples.append(bench.shapes_for(specs, options.shape))
        exporting.export(
            options.model,
            options.output,
            targets=options.target,
            examples=examples,
            dynamic=False if options.static else None,
            precision=options.precision,
            fast_math=options.fast_math,
            weights=options.weights,
        )
    except (OSError, ValueError, ImportError, Unsupported, ExportError) as error:
        print(f"sotjit: {error}", file=sys.stderr)
        return 2
    for file in sorted(Path(options.output).iterdir()):
        print(f"{file}  {file.stat().st_size:,} bytes")
    return 0


def info() -> int:
    features = [name[1:] for name in Target.host().features.split(",") if name.startswith("+")]
    rows = {
        "sotjit": version_of("sotjit"),
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "paddle": f"{paddle.__version__} on {paddle.get_device()}",
        **{name: version_of(name) for name in ("numpy", "bytecode", "llvmlite")},
        "CPU": Target.host(),
        "features": " ".join(sorted(f for f in features if f.startswith(_VECTOR_FEATURES))),
        "threads": get_num_threads(),
        "backends": ", ".join(_probe(name) for name in config.BACKENDS if name != "auto"),
        "cache": disk_cache.folder(),
        **{name: value for name, value in sorted(os.environ.items()) if name.startswith("SOTJIT_")},
    }
    for name, value in rows.items():
        print(f"{name:<9} {value}")
    return 0


def _probe(backend: str) -> str:
    """Try a backend on a small graph, and return its name, with the reason if it is unusable."""
    try:
        with record() as report:
            symbolic_translate(lambda x: x * 2 + 1, backend=backend)(paddle.ones([4]))
    except Exception as error:
        return f"{backend} (unusable: {error})"
    if report.graphs:
        return backend
    return f"{backend} (unusable: {report.fallbacks[0].reason if report.fallbacks else 'disabled'})"


def cache(clear: bool) -> int:
    entries = disk_cache.entries()
    if not clear:
        size = f"{disk_cache.size() / 2**20:.1f} MiB of at most {disk_cache.LIMIT_BYTES >> 20} MiB"
        print(f"{disk_cache.folder()}: {count(entries, 'file')}, {size}")
        if reason := disk_cache.why_ignored():
            print(f"It is ignored, as {reason}.")
        elif disk_cache.is_read_only():
            print("It is read-only for this user, so each process compiles what it lacks.")
        return 0
    disk_cache.clear()
    left = disk_cache.entries()
    print(f"{disk_cache.folder()}: removed {count(entries - left, 'file')}")
    if left:
        print(f"sotjit: could not remove {count(left, 'file')}", file=sys.stderr)
    return int(left > 0)
