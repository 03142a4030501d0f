"""Lowering rules, by family. Importing a family fills the table."""

from sotjit.prims.lowerings import (
    indexing,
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
from sotjit.prims.lowerings.table import Lowering, dtypes_of, lower, operands

__all__ = [
    "Lowering",
    "dtypes_of",
    "indexing",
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
