"""The kernels: generated code for each primitive that is not a plain loop, such as GEMM or sort.

Each module registers its own kernels. `registry` explains how, and what a kernel is given.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
