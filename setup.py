"""Builds the C extensions; everything else is in pyproject.toml."""

import compileall
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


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
    runpy.run_path("sotjit/host/system.py")
except ImportError as refusal:
    raise SystemExit(refusal) from None

setup(
    ext_modules=[extension(main) for main in sorted(Path("sotjit").rglob("_*.c"))],
    cmdclass={"build_ext": BuildWithBytecode, "build_py": BuildWithStartupHook},
)
