"""The members of `paddle.Tensor` as sotjit found them, which rules are keyed by."""

from __future__ import annotations

import paddle

MEMBERS = dict(vars(paddle.Tensor))


def set_stop_gradient(x: paddle.Tensor, value: bool) -> paddle.Tensor:
    """Set `x.stop_gradient` and return `x`, so that a graph can record it as an in-place op."""
    x.stop_gradient = value
    return x
