"""Tries the private calls that `bridge` relies on, before any real gradient does."""

from __future__ import annotations

import functools
import traceback
from typing import Any

import numpy as np
import paddle

from sotjit.paddle_compat.autograd import bridge


@functools.cache
def failure() -> str | None:
    """Why the bridge to autograd fails on this Paddle, or None if it works."""
    try:
        with paddle.enable_grad():
            found = _gradients()
    except Exception as error:
        return traceback.format_exception_only(error)[0].partition("\n")[0]
    return None if found == [[30, 48], [6, 12]] else f"a trial gave the gradients {found}"


def _gradients() -> list[list[float]]:
    """Return the gradients of `3 * x * y` through a bridge, summed over two backward passes."""
    x, w = (paddle.to_tensor(np.array(data, "float32"), place="cpu") for data in ([1, 2], [5, 8]))
    x.stop_gradient = w.stop_gradient = False

    def differentiate(seed: Any, x: Any, y: Any) -> list[Any]:
        return [seed.detach() * other.detach() for other in (y, x)]

    backward = bridge.Backward(differentiate, (0, 1))
    trial = bridge.Bridge(2, (0, 1), (0, 1), lambda k, _: bridge.select(backward, (0, 1), k))
    bridge.attach([trial], tensors := [x, w * 1, x.detach() * w.detach()], ())
    loss = (tensors[2] * 3).sum()
    runs = [paddle.grad(loss, [x, w], retain_graph=retain) for retain in (True, False)]
    return [(first + second).tolist() for first, second in zip(*runs)]
