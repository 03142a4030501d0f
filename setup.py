"""Builds the C extensions; everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(".".join(source.with_suffix("").parts), [source.as_posix()])
        for source in sorted(Path("sotjit").rglob("_*.c"))
    ]
)
