"""Python's protocols, its builtins, and the rules for Paddle's API."""

from sotjit.semantics import (
    class_statement,
    mappings,
    paddle_rules,
    placement_rules,
    polyfills,
    tensor_rules,
    warning_rules,
)

__all__ = [
    "class_statement",
    "mappings",
    "paddle_rules",
    "placement_rules",
    "polyfills",
    "tensor_rules",
    "warning_rules",
]
