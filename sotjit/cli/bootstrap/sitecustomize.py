"""Python runs this at start-up, as `sotjit run` has put this folder on PYTHONPATH.

It starts the import hook, leaves `sys.path` as it would have been, and gives way to the
`sitecustomize` that it hides. `site` ignores the ImportError if there is none.
"""

import os
import sys

import _sotjit_autostart  # type: ignore

_folder = os.path.dirname(__file__)
if _sotjit_autostart.hook.package_parent is None:  # In nested runs, the innermost comes first.
    _sotjit_autostart.hook.package_parent = os.path.normpath(os.path.join(_folder, "../../.."))
sys.path[:] = [entry for entry in sys.path if entry != _folder]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
