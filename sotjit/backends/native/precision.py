"""Half-precision storage. Arithmetic, sums and gradients stay in float32."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from sotjit.backends.native.schedule import fusion
from sotjit.graph.ir import Node
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind


def half_dtype(precision: str) -> str:
    return "bfloat16" if precision == "bf16" else "float16"


def is_half(node: Node, precision: str) -> bool:
    return node.marks.half if precision == "mixed" else precision != "fp32"


def store_in_half(
    results: Iterable[Expr], roots: Collection[Expr], lasting: Collection[Expr], dtype: str
) -> dict[Expr, Expr]:
    """The same values, with those `roots` that are marked half rounded on their way to memory.

    A compound primitive writes float32, so its result is rounded only if it is `lasting`: saved for
    the backward pass, or returned. Broadcast statistics, such as a variance, are never rounded.
    """
    values = p.reachable(results)
    statistics = {p.viewed(value) for value in values if fusion.spreads(value)}
    new: dict[Expr, Expr] = {}
    for value in values:
        new[value] = value.with_args(new[arg] for arg in value.args) if value.args else value
        stored = value in lasting or (value in roots and value.kind is Kind.POINTWISE)
        if stored and value.half and value.dtype == "float32" and value not in statistics:
            new[value] = p.cast(p.cast(new[value], dtype), "float32")
    return new
