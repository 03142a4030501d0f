"""Lowering rules, by family. Importing a family fills the table."""

from sotjit.prims.lowerings import (
    indexing,
    layers,
    movement,
    optimizers,
    pointwise,
    products,
    recurrent,
    reductions,
    resampling,
    scans_and_sorts,
)
from sotjit.prims.lowerings.registry import Lowering, dtypes_of, lower, operands

__all__ = [
    "Lowering",
    "dtypes_of",
    "indexing",
    "layers",
    "lower",
    "movement",
    "operands",
    "optimizers",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "resampling",
    "scans_and_sorts",
]
