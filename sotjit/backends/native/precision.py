"""Half-precision storage. Arithmetic, sums and gradients stay in float32."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.autograd import rematerialize
from sotjit.backends.native.schedule import fusion
from sotjit.graph.ir import Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind

HALF_DTYPES = {"fp32": None, "fp16": "float16", "bf16": "bfloat16", "mixed": "float16"}


def is_half(node: Node, precision: str) -> bool:
    return node.marks.half if precision == "mixed" else precision != "fp32"


def rounded(value: Expr, dtype: str) -> Expr:
    """With a gradient that passes unchanged."""
    if value.dtype != "float32":
        return value
    return p.custom(p.cast(p.cast(p.detach(value), dtype), "float32"), [value], lambda g: [g])


def leaving_guard(nodes: Sequence[Node], precision: str) -> set[Var]:
    """The results that are in half precision for some node that is not."""
    made = {var for node in nodes if is_half(node, precision) for var in node.outputs}
    read = (var for node in nodes if not is_half(node, precision) for var in node.inputs)
    return {var for var in read if var in made}


def store_in_half(computation: Computation) -> Computation:
    """Round the roots that are marked half on their way to memory.

    A compound primitive writes float32, so its result is rounded only if it lasts: if it is saved
    for the backward pass, or returned. Broadcast statistics, such as a variance, are never rounded.
    """
    if (dtype := computation.half_dtype) is None:
        return computation
    roots, _, starts = rematerialize.stored_by(computation)
    lasting = set(map(p.under_reshapes, computation.output_values))
    lasting.update(*(start.saved for start in starts.values()))
    statistics = {p.viewed(x) for x in p.reachable(computation.results) if fusion.is_broadcast(x)}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        stored = value in lasting or (value in roots and value.kind is Kind.POINTWISE)
        if stored and value.half and value.dtype == "float32" and value not in statistics:
            return p.cast(p.cast(value.with_args(args), dtype), "float32")
        return None

    return computation.rewritten(rule)
