"""Rules for Python's protocols and builtins."""
