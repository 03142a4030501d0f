"""Links an export's shared library: the JIT's C runner, `standalone/`, the kernels and the data."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from sotjit.backends.native import runtime
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.target import Target
from sotjit.errors import ExportError
from sotjit.exporting.description import Description
from sotjit.exporting.targets import Platform

STANDALONE = Path(__file__).with_name("standalone")
_RUNNER = Path(runtime.__file__).parent
_NEEDS_PYTHON = "_runner.c", "inputs.c", "output_blocks.c"
# Worker threads never end, so the library must stay loaded.
_FLAGS = "-O2", "-fPIC", "-fvisibility=hidden", "-shared", "-Wl,-z,defs", "-Wl,-z,nodelete"


def require_compiler() -> None:
    if sys.platform == "win32":
        raise ExportError("a model cannot be exported on Windows")
    if importlib.util.find_spec("ziglang") is None:
        raise ImportError(
            'an export is linked with Zig; install it with the extra "sotjit[export]"'
        )


def compiler(platform: Platform) -> list[str]:
    """The command of Zig's C compiler, which links against an old glibc on any system."""
    return [sys.executable, "-m", "ziglang", "cc", "-target", platform.zig_target, "-s"]


def named(file: str, name: str) -> str:
    """The text of `api.h` or `api.c` for the library `name`."""
    return (STANDALONE / file).read_text("utf-8").replace("NAME_", f"{name}_")


def link(description: Description, name: str, library: Path, platform: Platform) -> None:
    sources = [x for x in sorted(_RUNNER.glob("*.c")) if x.name not in _NEEDS_PYTHON]
    sources += (x for x in sorted(STANDALONE.glob("*.c")) if x.name != "api.c")
    data = objects.object_code(description.ir, Target.of(platform.triple, "generic", ""), {})
    files = {"api.c": named("api.c", name).encode(), "description.o": data}
    files |= {f"{k}.o": module.code for k, module in enumerate(description.modules.values())}
    with tempfile.TemporaryDirectory(prefix="sotjit-") as work:
        for file, contents in files.items():
            Path(work, file).write_bytes(contents)
        command = [*compiler(platform), *_FLAGS]
        command += f"-I{_RUNNER}", f"-I{STANDALONE}", *map(str, sources)
        command += *files, "-lm", "-lpthread", f"-Wl,-soname,{library.name}"
        command += "-o", str(library.absolute())
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise ExportError(f"the library could not be linked:\n{done.stderr.strip()}")
