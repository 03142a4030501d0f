"""Tells whether `saved_tensors_hooks` may be in force, which Paddle does not say.

Such hooks must see just the tensors that eager saves, so no graph that needs gradients runs then.
"""

from __future__ import annotations

import functools
import gc
import sys

from paddle.autograd import saved_tensors_hooks


def may_be_active() -> bool:
    return _has_instance(sys.getrefcount(saved_tensors_hooks))


@functools.lru_cache(8)
def _has_instance(references: int) -> bool:
    """Each instance refers to its class, so the slow search is needed only for a new count."""
    found = gc.get_referrers(saved_tensors_hooks)
    return any(type(referrer) is saved_tensors_hooks for referrer in found)
