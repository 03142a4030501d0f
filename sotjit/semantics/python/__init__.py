"""Python's protocols and builtins, on symbolic values."""
