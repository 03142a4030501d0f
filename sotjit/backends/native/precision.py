"""Decides which nodes store their results in half precision.

Arithmetic, sums and gradients stay in float32. `half_storage.py` is the pass that does the
rounding.
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.graph.ir import Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr

HALF_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "mixed": "float16"}


def is_half(node: Node, precision: str) -> bool:
    return node.marks.half if precision == "mixed" else precision in HALF_DTYPES


def rounded(value: Expr, dtype: str) -> Expr:
    """Round a float32 value to `dtype` and back, with a straight-through gradient."""
    if value.dtype != "float32":
        return value
    return p.custom(p.cast(p.cast(p.detach(value), dtype), "float32"), [value], lambda g: [g])


def leaving_guard(nodes: Sequence[Node], precision: str) -> set[Var]:
    """Return the results of half-precision nodes that a full-precision node reads."""
    made = {var for node in nodes if is_half(node, precision) for var in node.outputs}
    read = (var for node in nodes if not is_half(node, precision) for var in node.inputs)
    return {var for var in read if var in made}
