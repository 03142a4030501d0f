"""What the attention kernels share: scaling and masking scores, and Paddle's softmax of them."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.kernels.arrays import ArrayRef
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors
from sotjit.backends.native.kernels.matmul import readable_rows
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.graph.sizes import Size
from sotjit.paddle_compat import versions
from sotjit.prims.attributes import Attention

FLOOR = -64.0  # Paddle's softmax raises the shifted scores to this.


def softmax_fields(
    vectors: Vectors, attrs: Attention, keys: Size, stride: Size, mask: ArrayRef | None
) -> dict[str, Word]:
    """The descriptor fields that `softmax` reads, for rows of scores that lie `stride` apart."""
    # Paddle's AVX loop, which takes eight floats at a time, raises a NaN to the floor too.
    has_avx_loop = vectors.dtype == "float32" and versions.HAS_AVX_SOFTMAX
    return dict(
        stride=stride,
        scale=struct.unpack("q", struct.pack("d", attrs.scale))[0],
        fills=attrs.fills,
        mask_stride=mask.layout.strides[-2] if mask else 0,
        nan_blind_keys=keys // 8 * 8 if has_avx_loop else 0,
    )


def score_scale(f: KernelBuilder) -> Register:
    scale = f["scale"].cast("bitcast", "double")
    return scale if f.element.bits == 64 else scale.cast("fptrunc", "float")


def softmax(
    f: KernelBuilder, scores: Pointer, rows: Register, keys: Register, masks: Sequence[Pointer]
) -> None:
    """Write code that scales and masks a block of scores, and takes each row's softmax in place."""
    scale = score_scale(f)
    for i in f.range(0, rows):
        row, top, total = (
            scores + i * f["stride"],
            f.variable(f.vector_type, -math.inf),
            f.variable(f.vector_type),
        )
        # Rows are padded to whole vectors, so only the reductions need to mind the tail.
        for j, tail in f.vector_range(0, keys):
            score = (row + j).load(f.lanes, tail) * scale
            for mask in masks:
                bias = (mask + i * f["mask_stride"] + j).load(f.lanes, tail)
                score = (bias.differs(0) & f["fills"].differs(0)).select(bias, score + bias)
            (row + j).store(score)
            top.set(top.at_least(score if tail is None else tail.select(score, -math.inf)))
        first = row[0]  # Paddle's maximum keeps a NaN only if it comes first.
        peak = first.differs(first).select(first, top.reduce(Register.at_least)).splat(f.lanes)
        for j, tail in f.vector_range(f["nan_blind_keys"].at_most(keys), keys):
            shifted = (row + j).load(f.lanes, tail) - peak
            is_nan = shifted.differs(shifted)
            total.set((is_nan if tail is None else is_nan & tail).select(math.nan, total))
        for j, tail in f.vector_range(0, keys):
            shifted = (row + j).load(f.lanes) - peak
            weight = vmath.exp_moderate(f.constant(f.vector_type, FLOOR).at_least(shifted))
            (row + j).store(weight)
            total.set(total + (weight if tail is None else tail.select(weight, 0)))
        factor = (1 / total.reduce(operator.add)).splat(f.lanes)
        for j in f.range(0, keys, f.lanes):
            (row + j).store((row + j).load(f.lanes) * factor)


def spread_mask(plan: StagePlan, mask: ArrayRef, scores: tuple[Size, ...]) -> ArrayRef:
    """The mask broadcast to the shape of the scores, copied if its keys are not adjacent."""
    shape = (*mask.layout.shape[:-1], scores[-1])
    rows = readable_rows(plan, mask.view(mask.layout.broadcast(shape)))
    return rows.view(rows.layout.broadcast(scores))
