"""The import hook of `sotjit run`: it switches sotjit on once the program has imported Paddle.

Every Python child runs this file, whatever its version. So it uses no recent syntax, and imports
nothing that `site` has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportHook:
    """A finder that loads nothing itself, but learns when Paddle and sotjit have been loaded."""

    def __init__(self, settings: "str | None", reporter: "str | None") -> None:
        self.settings = settings  # None once they have been applied.
        self.reporter = reporter  # The id of the process that prints or saves the report.
        self.package_parent: str | None = None  # Where the sotjit that started the run lies.
        self.loading: list[str] = []  # A program may import sotjit first, which imports Paddle.

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in ("paddle", "sotjit") or not (self.settings or self.loading):
            return None
        if name == "sotjit" and self.package_parent and self._is_built_for_this_python():
            from importlib.machinery import PathFinder

            finders, path = [PathFinder], [self.package_parent]
        else:
            finders = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[assignment]
        for finder in finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def _is_built_for_this_python(self) -> bool:
        from importlib.machinery import EXTENSION_SUFFIXES

        extension = "sotjit/runtime/_hook" + EXTENSION_SUFFIXES[0]
        return os.path.exists(os.path.join(self.package_parent or "", extension))

    def load(self, loader: "Any", module: "ModuleType") -> None:
        self.loading.append(module.__name__)
        try:
            _execute_uncollected(loader, module)
        finally:
            self.loading.pop()
        if self.settings and not self.loading and hasattr(sys.modules.get("paddle"), "Tensor"):
            self._activate(self.settings)

    def _activate(self, settings: str) -> None:
        self.settings = None
        self.loading.append("sotjit")
        try:
            from sotjit.cli.activation import activate

            activate(settings, self.reports())
        except Exception as error:  # This Python may lack sotjit, or have a Paddle that is too old.
            print(f"sotjit: {sys.executable} runs on plain Paddle: {error!r}", file=sys.stderr)
        finally:
            self.loading.pop()

    def reports(self) -> bool:
        return self.reporter == str(os.getpid())

    def explain_missing_report(self) -> None:
        if self.settings and self.reports():
            print("sotjit: no report, as the main process never imported Paddle", file=sys.stderr)


def _execute_uncollected(loader: "Any", module: "ModuleType") -> None:
    """Execute a module with the collector off, and put its objects in the oldest generation.

    Nearly all of Paddle's objects last. Not walking them again and again pays for part of sotjit's
    import.
    """
    import gc

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        loader.exec_module(module)
    finally:
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


class _WatchedLoader:
    """Wraps a module's loader, to tell the import hook when the module has been executed."""

    def __init__(self, loader: "Any", hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)  # `copy` makes empty ones.

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.load(self._loader, module)


if os.environ.get("SOTJIT_RUN_REPORTER") == "next":  # The launcher could not know this id.
    os.environ["SOTJIT_RUN_REPORTER"] = str(os.getpid())
hook = ImportHook(os.environ.get("SOTJIT_RUN"), os.environ.get("SOTJIT_RUN_REPORTER"))
sys.meta_path.insert(0, hook)
if hook.reports():
    __import__("atexit").register(hook.explain_missing_report)
