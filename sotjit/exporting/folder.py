"""Writes an export's folder. It appears whole or not at all, and replaces only an export."""

from __future__ import annotations

import contextlib
import errno
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sotjit.backends.native.target import Target
from sotjit.exporting import builds, coverage, linking, weights_file
from sotjit.exporting.description import Description
from sotjit.exporting.probes import Probe
from sotjit.exporting.sources import Source
from sotjit.exporting.targets import platform_of


def write(
    source: Source, folder: Path, targets: Mapping[str, Target], examples: Sequence[Probe]
) -> None:
    """Compile a source for the targets, and put the result in `folder`."""
    sites = coverage.cover(source, targets, examples)
    weights, name = weights_file.WeightsFile(), c_name(folder)
    built = [builds.build_for(target, sites, weights) for target in targets]
    with _staged(folder) as stage:
        description = Description(source, built, weights.header)
        linking.link(description, name, stage / f"lib{name}.so", platform_of(targets))
        weights.write(stage / weights_file.NAME)
        (stage / f"{name}.h").write_text(linking.named("api.h", name), "utf-8")
        shutil.copyfile(linking.STANDALONE / "package.py", stage / "__init__.py")


def c_name(folder: Path) -> str:
    """What the library's files and functions are called: the folder's name, as an identifier."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", folder.name).strip("_")
    return name if name[:1].isalpha() else f"exported_{name}".rstrip("_")


def require_replaceable(folder: Path) -> None:
    """Raise unless the folder is missing, is empty, or has only the files of an export."""
    if not folder.exists():
        return
    if folder == Path.cwd() or folder.is_mount():
        cause = "The working directory or a mount point cannot be replaced; name a folder in it"
        raise OSError(errno.EBUSY, cause, str(folder))
    names = {x.name for x in folder.iterdir()} - {"__pycache__"}
    headers = [x.removesuffix(".h") for x in names if x.endswith(".h")]
    own = ({"__init__.py", weights_file.NAME, f"lib{x}.so", f"{x}.h"} for x in headers)
    if names and not (names in own and weights_file.is_one(folder / weights_file.NAME)):
        raise FileExistsError(errno.EEXIST, "It has files that are not an export's", str(folder))


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A new folder that takes the place of `folder` if the block succeeds.

    No file is overwritten, so a process that has mapped the old ones keeps running.
    """
    nearest = next(x for x in folder.parents if x.exists())
    with tempfile.TemporaryDirectory(prefix=".sotjit-", dir=nearest) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        require_replaceable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
