"""One record for each op. Importing a family fills the table."""

from sotjit.graph.ops import (
    arithmetic,
    creation,
    images,
    indexing,
    layers,
    linalg,
    movement,
    no_schema,
    pointwise,
    products,
    random,
    reductions,
    slices,
    updates,
)
from sotjit.graph.ops.registry import OPS

__all__ = [
    "OPS",
    "arithmetic",
    "creation",
    "images",
    "indexing",
    "layers",
    "linalg",
    "movement",
    "no_schema",
    "pointwise",
    "products",
    "random",
    "reductions",
    "slices",
    "updates",
]
