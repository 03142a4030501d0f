"""Lowering rules, by family. Importing a family fills the table."""

from sotjit.backends.native.rules import layers, movement, pointwise, products, reductions
from sotjit.backends.native.rules.table import kept_by, lower

__all__ = [
    "kept_by",
    "layers",
    "lower",
    "movement",
    "pointwise",
    "products",
    "reductions",
]
