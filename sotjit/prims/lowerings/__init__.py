"""Lowering rules, by family. Importing a family fills the table."""

from sotjit.prims.lowerings import (
    layers,
    movement,
    pointwise,
    products,
    recurrent,
    reductions,
    resampling,
    sequences,
    updates,
)
from sotjit.prims.lowerings.table import Lowering, lower, operands

__all__ = [
    "Lowering",
    "layers",
    "lower",
    "movement",
    "operands",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "resampling",
    "sequences",
    "updates",
]
