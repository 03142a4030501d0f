"""Writes LLVM IR, and turns it into machine code."""
