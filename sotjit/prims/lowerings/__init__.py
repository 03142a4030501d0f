"""The lowerings of ops to primitives, by family. Importing a family registers its rules."""

from sotjit.prims.lowerings import (
    activations,
    ctc,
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
    "activations",
    "ctc",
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
