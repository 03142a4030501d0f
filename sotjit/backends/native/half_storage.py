"""The pass that stores values in half precision, for the nodes that `precision.py` has marked."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.autograd import rematerialize
from sotjit.backends.native.schedule import fusion
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable


def store_in_half(computation: Computation) -> Computation:
    """Round the values that are marked half as they are stored to memory.

    A kernel writes float32, so its result is rounded only if it outlives the call, as a residual or
    an output. Broadcast statistics, such as a variance, are never rounded.
    """
    if (dtype := computation.half_dtype) is None:
        return computation
    roots, _, plans = rematerialize.stored_by(computation)
    lasting = set(map(p.under_reshapes, computation.output_values))
    lasting.update(*(plan.saved for plan in plans.values()))
    statistics = {p.viewed(x) for x in reachable(computation.results) if fusion.is_broadcast(x)}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        stored = value in lasting or (value in roots and value.kind is Kind.POINTWISE)
        if stored and value.half and value.dtype == "float32" and value not in statistics:
            return p.cast(p.cast(value.with_args(args), dtype), "float32")
        return None

    return computation.rewritten(rule)
