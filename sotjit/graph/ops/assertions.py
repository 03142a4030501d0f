"""The op that stands for a program's own test of its data, such as `assert (x > 0).all()`."""

from __future__ import annotations

import paddle

from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require


def assertion(x: paddle.Tensor, expected: bool) -> paddle.Tensor:
    """Fail the graph unless the one bool in `x` is as expected. CPython then raises the error."""
    if x.item() is not expected:
        raise ValueError("the program's test of its data has failed")
    return x.clone()


# The rule is never certain, so tracing runs the test, and goes on only with data that passes it.
@op("assertion", (), fallible=True, shields=True, gradient="", saves="", static=False)
def asserted(env: ShapeEnv, x: Meta, expected: bool) -> Meta:
    require(x.dtype == "bool")
    return x
