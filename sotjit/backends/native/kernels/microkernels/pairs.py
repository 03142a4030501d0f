"""The operands of GEMMs whose instruction multiplies pairs of bfloat16, and adds in float32.

Two neighbours along the depth share one word, in the weights and in the inputs. So the loops of
`floats.py` serve, over half the depth.
"""

from __future__ import annotations

from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.microkernels.interface import FloatPanel, Microkernel
from sotjit.backends.native.llvm import halves
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type

_HALF = Type("i16")


def _rounded(x: Register) -> Register:
    return halves.narrow(x, "bfloat16", False)


def pack_panel(f: KernelBuilder, micro: Microkernel, source: FloatPanel, panel: Pointer) -> None:
    """Write code that stores a panel of float32 weights with each two rows interleaved."""
    order = [lane // 2 + lane % 2 * f.lanes for lane in range(2 * f.lanes)]
    for k in f.range(0, source.depth, 2):
        for column in range(0, micro.nr, f.lanes):
            places = (source.elements + (k + i) * micro.nr + column for i in range(2))
            first, second = (_rounded(place.load(f.lanes)) for place in places)
            (panel.to(_HALF) + k * micro.nr + 2 * column).store(first.shuffle(second, order))


@kernel
def round_rows(f: KernelBuilder) -> None:
    """The task that rounds some rows of inputs to bfloat16, and pads each to whole vectors."""
    operands, _, task = f.stage()
    source, _, target = f.operands(operands, 3)
    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        start, pairs = source + f.table("starts")[row], (target + row * f["stride"]).to(_HALF)
        for k, mask in f.vector_range(0, f["depth"]):
            (pairs + k).store(_rounded((start + k).load(f.lanes, mask)))
