"""Decoding and emitting bytecode: the only Python code that knows the CPython version."""
