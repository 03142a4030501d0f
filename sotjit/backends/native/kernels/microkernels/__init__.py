"""Microkernels: the innermost loops of a GEMM, which keep an `mr` by `nr` tile in registers.

`table` has one row for each microkernel, and selects among them. `interface` defines a row and the
calling convention. `floats` and `integers` write the loops, from the numbers in a row.
"""
