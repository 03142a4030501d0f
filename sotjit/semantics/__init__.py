"""Python's protocols, its builtins, and the rules for Paddle's API."""

from sotjit.semantics import mappings, paddle_rules, polyfills, tensor_rules, warning_rules

__all__ = ["mappings", "paddle_rules", "polyfills", "tensor_rules", "warning_rules"]
