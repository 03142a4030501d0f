"""Keeps nodes eager if their compiled code could not be joined to Paddle's autograd."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sotjit.backends import fallbacks
from sotjit.graph import tapes
from sotjit.graph.ir import Node
from sotjit.paddle_compat.autograd import self_test


def joinable(nodes: Sequence[Node]) -> Sequence[Node]:
    """Return the nodes that may be compiled.

    Those that may give or take a sparse gradient stay eager. If the bridge fails its self-test, so
    do all those with gradients.
    """
    if sparse := _with_sparse_gradients(nodes):
        nodes = [node for node in nodes if node not in sparse]
    tracked = [
        node for node in nodes if any(var and not var.meta.stop_gradient for var in node.outputs)
    ]
    if not (tracked and (failure := self_test.failure())):
        return nodes
    reason = f"gradients run eagerly, as sotjit cannot join this Paddle's autograd ({failure})"
    hint = "Use a version of Paddle that sotjit is tested with."
    fallbacks.announce(fallbacks.Fallback(tracked[0], reason, hint, warns=True))
    return list(itertools.filterfalse(set(tracked).__contains__, nodes))


def _with_sparse_gradients(nodes: Sequence[Node]) -> set[Node]:
    """The ops that give a sparse gradient, and those before them, which may pass it on."""
    results = [var for node in nodes if node.op.sparse_gradient for var in node.outputs if var]
    return set(tapes.history_of(nodes, results)) if results else set()
