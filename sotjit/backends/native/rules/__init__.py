"""Lowering rules, by family. Importing a family fills the table."""

from sotjit.backends.native.rules import (
    layers,
    movement,
    pointwise,
    products,
    recurrent,
    reductions,
)
from sotjit.backends.native.rules.table import kept_by, lower, operands

__all__ = [
    "kept_by",
    "layers",
    "lower",
    "movement",
    "operands",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
]
