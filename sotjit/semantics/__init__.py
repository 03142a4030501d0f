"""The rules that trace Python's protocols, its builtins and Paddle's API on symbolic values."""

from sotjit.semantics.paddle import (
    array_rules,
    einsum_rules,
    framework_rules,
    placement_rules,
    symbolic_list_rules,
    tensor_rules,
)
from sotjit.semantics.paddle.autograd import (
    backward_rules,
    optimizer_rules,
    pylayer_rules,
    recompute_rules,
)
from sotjit.semantics.python import (
    cache_rules,
    class_statement,
    mappings,
    polyfills,
    proxies,
    warning_rules,
)

__all__ = [
    "array_rules",
    "einsum_rules",
    "backward_rules",
    "cache_rules",
    "class_statement",
    "framework_rules",
    "mappings",
    "optimizer_rules",
    "placement_rules",
    "polyfills",
    "proxies",
    "pylayer_rules",
    "recompute_rules",
    "symbolic_list_rules",
    "tensor_rules",
    "warning_rules",
]
