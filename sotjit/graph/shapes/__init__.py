"""Shape rules over symbolic sizes. table.py says what a rule must do."""

from sotjit.graph.shapes import basic, indexing, layers
from sotjit.graph.shapes.table import RULES, SYMBOLIC_PARAMETERS

__all__ = ["RULES", "SYMBOLIC_PARAMETERS", "basic", "indexing", "layers"]
