"""Keeps gradients eager if compiled code cannot be joined to this Paddle's autograd."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sotjit.backends import fallbacks
from sotjit.graph.ir import Node
from sotjit.paddle_compat.autograd import self_test


def joinable(nodes: Sequence[Node]) -> Sequence[Node]:
    """Return the nodes that may be compiled.

    That is all of them, unless the bridge fails its self-test. Then those with gradients stay
    eager.
    """
    tracked = [
        node for node in nodes if any(var and not var.meta.stop_gradient for var in node.outputs)
    ]
    if not (tracked and (failure := self_test.failure())):
        return nodes
    reason = f"gradients run eagerly, as sotjit cannot join this Paddle's autograd ({failure})"
    hint = "Use a version of Paddle that sotjit is tested with."
    fallbacks.announce(fallbacks.Fallback(tracked[0], reason, hint, warns=True))
    return list(itertools.filterfalse(set(tracked).__contains__, nodes))
