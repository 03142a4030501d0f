"""The schemas of Paddle's ops, by family. Importing a family registers its ops in `OPS`."""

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
