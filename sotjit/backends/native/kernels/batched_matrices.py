"""Finds each operand's matrix for one item of a batch, through a table in the descriptor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder
from sotjit.backends.native.kernels.matmul import batch_of
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register


def places_of(arrays: Sequence[ArrayRef], out: Strided) -> Table:
    """For each array, the offsets of its matrices in the batch, and the stride of their rows."""
    return Table([x for _, _, a, _ in arrays for x in (batch_of(a, out).offsets(), a.strides[-2])])


class Matrix(NamedTuple):
    start: Pointer
    stride: Register

    def row(self, number: Register) -> Pointer:
        return self.start + number * self.stride


def matrices_of(f: KernelBuilder, operands: Pointer, count: int, item: Register) -> list[Matrix]:
    """The matrices of one batch item, which the field `places` locates."""
    places = f.table("places")
    return [
        Matrix(operand + places[2 * i].pointer(INT)[item], places[2 * i + 1])
        for i, operand in enumerate(f.operands(operands, count))
    ]
