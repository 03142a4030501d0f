"""The storage formats of frozen weight matrices. Products and lookups still compute in float32."""

from __future__ import annotations

from typing import NamedTuple

BLOCK = 32  # The number of elements of a column that share one bfloat16 scale.
_WIDEST_PANEL = 64  # Columns. Kernels may read whole panels, whatever their target.
_WORD_BITS, _SCALE_BITS = 32, 16


class WeightFormat(NamedTuple):
    """How the elements of a packed weight matrix are stored: as floats, or quantized in blocks."""

    name: str
    bits: int  # Of an element.
    dtype: str | None = None  # Without one, elements are integers with a block's and a row's scale.
    # For integers: the candidates for what a block's largest magnitude maps to. The best fit wins.
    peaks: tuple[float, ...] = ()
    rounds_inputs: bool = False  # A product may round its other operand to `dtype` too.
    is_streamed: bool = False  # The model is too large to stay in the CPU's caches between calls.

    def __str__(self) -> str:
        return f"{self.name}, streamed" if self.is_streamed else self.name

    def column_words(self, depth: int) -> int:
        block_bits = BLOCK * self.bits + _SCALE_BITS
        bits = depth * self.bits if self.dtype else _rounded_up(depth, BLOCK) // BLOCK * block_bits
        return -(-bits // _WORD_BITS) | 1  # So that panels start in different sets of the cache.

    def row_scales(self, depth: int) -> int:
        """The number of 32-bit words that the per-row scales of a packed matrix take."""
        return 0 if self.dtype else _rounded_up(depth, BLOCK)

    def words(self, depth: int, columns: int) -> int:
        """The size of a packed matrix in 32-bit words, including its scales and padding."""
        panels = _rounded_up(columns, _WIDEST_PANEL) * self.column_words(depth)
        return self.row_scales(depth) + panels


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


FORMATS = {
    each.name: each
    for each in (
        WeightFormat("fp32", 32, "float32"),
        WeightFormat("fp16", 16, "float16"),
        WeightFormat("bf16", 16, "bfloat16"),
        WeightFormat("int8", 8, peaks=(127,)),
        WeightFormat("int4", 4, peaks=(7, 7.3, 7.6, 7.9, 8.2, 8.5, 8.8)),
    )
}
