"""Tries the private calls that `autograd` relies on, before any real gradient does."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.backends import autograd, fallbacks
from sotjit.graph.ir import Node


def joinable(nodes: Sequence[Node]) -> Sequence[Node]:
    """The nodes that may be compiled: all, or if the trial fails, those that need no gradient."""
    tracked = [
        node for node in nodes if any(var and not var.meta.stop_gradient for var in node.outputs)
    ]
    if not (tracked and (failure := _failure())):
        return nodes
    reason = f"gradients run eagerly, as sotjit cannot join this Paddle's autograd ({failure})"
    hint = "Use a version of Paddle that sotjit is tested with."
    fallbacks.announce(fallbacks.Fallback(tracked[0], reason, hint, warns=True))
    return list(itertools.filterfalse(set(tracked).__contains__, nodes))


@functools.cache
def _failure() -> str | None:
    try:
        with paddle.enable_grad():
            found = _gradients()
    except Exception as error:
        return traceback.format_exception_only(error)[0].partition("\n")[0]
    return None if found == [[30, 48], [6, 12]] else f"a trial gave the gradients {found}"


def _gradients() -> list[list[float]]:
    """Those of 3 * x * y after two backward passes, where y is no leaf."""
    x, w = (paddle.to_tensor(np.array(data, "float32"), place="cpu") for data in ([1, 2], [5, 8]))
    x.stop_gradient = w.stop_gradient = False

    def differentiate(seed: Any, x: Any, y: Any) -> list[Any]:
        return [seed.detach() * other.detach() for other in (y, x)]

    backward = autograd.Backward(differentiate, (0, 1))
    bridge = autograd.Bridge(2, (0, 1), (0, 1), lambda k, _: autograd.select(backward, (0, 1), k))
    autograd.attach([bridge], tensors := [x, w * 1, x.detach() * w.detach()], ())
    loss = (tensors[2] * 3).sum()
    passes = [paddle.grad(loss, [x, w], retain_graph=retain) for retain in (True, False)]
    return [(first + second).tolist() for first, second in zip(*passes)]
