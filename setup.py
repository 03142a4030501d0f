"""Builds the C extensions; everything else is in pyproject.toml."""

import compileall
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# The folder of the Python for Windows to build for, if any. Setting it elsewhere cross-compiles.
WINDOWS_PYTHON = sys.base_prefix if sys.platform == "win32" else os.environ.get("WINDOWS_PYTHON")


def extension(main: Path) -> Extension:
    """`_name.c` is a module. The C files beside it whose names have no underscore are its parts."""
    sources = [main, *sorted(main.parent.glob("[!_]*.c"))]
    return Extension(
        ".".join(main.with_suffix("").parts),
        [source.as_posix() for source in sources],
        depends=[header.as_posix() for header in sorted(main.parent.glob("*.h"))],
    )


class BuildWithBytecode(build_ext):
    """pip writes no bytecode for an editable install. Where Python may not either, as in many
    containers, every process would compile the whole package again."""

    def run(self) -> None:
        super().run()
        if self.inplace:
            compileall.compile_dir("sotjit", quiet=1)


class BuildForWindows(BuildWithBytecode):
    """Compiles with Zig, as MSVC lacks arrays of variable length and GCC's vector types."""

    def get_ext_filename(self, fullname: str) -> str:
        version = self.import_library().stem.removeprefix("python")
        return os.path.join(*fullname.split(".")) + f".cp{version}-win_amd64.pyd"

    def import_library(self) -> Path:
        return next(Path(WINDOWS_PYTHON, "libs").glob("python3??.lib"))

    def build_extension(self, ext: Extension) -> None:
        built = Path(self.build_temp, Path(self.get_ext_filename(ext.name)).name)
        built.parent.mkdir(parents=True, exist_ok=True)  # The linker leaves other files there too.
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        command += "-shared", "-s", "-O3", "-fwrapv", "-DNDEBUG", "-DMS_WIN64="
        command += f"-I{Path(WINDOWS_PYTHON, 'include')}", *ext.sources, str(self.import_library())
        subprocess.run([*command, "-o", str(built)], check=True)
        self.mkpath(os.path.dirname(target := self.get_ext_fullpath(ext.name)))
        shutil.copy(built, target)


class BuildWithStartupHook(build_py):
    """Puts the hook of `sotjit run` where Python finds it even in a child that lacks PYTHONPATH."""

    def run(self) -> None:
        super().run()
        install = self.get_finalized_command("install")
        folder = Path(install.install_lib if self.editable_mode else self.build_lib)
        shutil.copy("sotjit/cli/bootstrap/_sotjit_autostart.py", folder)
        line = 'import os; "SOTJIT_RUN" in os.environ and __import__("_sotjit_autostart")\n'
        (folder / "sotjit.pth").write_text(line)


try:
    runpy.run_path("sotjit/host/supported.py")
except ImportError as refusal:
    raise SystemExit(refusal) from None

setup(
    ext_modules=[extension(main) for main in sorted(Path("sotjit").rglob("_*.c"))],
    cmdclass={
        "build_ext": BuildForWindows if WINDOWS_PYTHON else BuildWithBytecode,
        "build_py": BuildWithStartupHook,
    },
)
