"""For each op, a function that draws a call of it: a callable, and then its arguments.

Each module here has a `SAMPLES` dict for one family of ops.
"""

import importlib
import pkgutil

from paddle import _C_ops

_NEWER = "linear_v2 nansum random slogdet_v2 std trunc_divide var"  # An older Paddle lacks these.
ABSENT = {name for name in _NEWER.split() if not hasattr(_C_ops, name)}
SAMPLES = {
    name: draw
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, draw in importlib.import_module(module.name).SAMPLES.items()
    if name not in ABSENT
}
