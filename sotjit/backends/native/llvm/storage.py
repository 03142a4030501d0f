"""Reads elements that are stored in fewer bits than they are computed with."""

from __future__ import annotations

from dataclasses import dataclass

from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type


@dataclass(frozen=True)
class WideningPointer(Pointer):
    """A pointer to elements of a narrow dtype, such as bfloat16, whose loads give float32."""

    dtype: str
    converts_halves: bool

    @classmethod
    def of(cls, pointer: Pointer, dtype: str, converts_halves: bool) -> WideningPointer:
        return cls(pointer.value, Type(arithmetic.ELEMENTS[dtype]), dtype, converts_halves)

    def load(self, lanes: int, mask: Register | None = None) -> Register:
        stored = super().load(lanes, mask)
        return arithmetic.cast(stored, self.dtype, "float32", self.converts_halves)
