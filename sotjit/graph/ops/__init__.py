"""One record for each op. Importing a family fills the table."""

from sotjit.graph.ops import (
    arithmetic,
    creation,
    images,
    indexing,
    layers,
    linalg,
    movement,
    pointwise,
    products,
    random,
    reductions,
    slices,
    unrecorded,
    updates,
)
from sotjit.graph.ops.table import OPS

__all__ = [
    "OPS",
    "arithmetic",
    "creation",
    "images",
    "indexing",
    "layers",
    "linalg",
    "movement",
    "pointwise",
    "products",
    "random",
    "reductions",
    "slices",
    "unrecorded",
    "updates",
]
