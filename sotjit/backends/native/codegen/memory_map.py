"""Gives each buffer of a program its place: a base address that the runner knows, and an offset."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.executable.formulas import Formulas, IntOrFormula
from sotjit.backends.native.schedule.arena import Region
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.graph.sizes import Size

_ABSOLUTE, ARENA, _CONSTANTS, _FIRST_INPUT = range(4)  # As in `runtime/program.h`.
_ALIGNMENT = 64
_CONSTANT_ALIGNMENT = 16


class MemoryMap:
    """The places of a program's buffers. `tensors` are the call's inputs and then its outputs."""

    def __init__(self, tensors: Sequence[Buffer], formulas: Formulas) -> None:
        self.formulas, self.constants = formulas, bytearray()
        self._starts: dict[Buffer | None, tuple[int, IntOrFormula]] = {None: (_ABSOLUTE, 0)}
        self._starts |= {buffer: (_FIRST_INPUT + k, 0) for k, buffer in enumerate(tensors)}

    def base_of(self, tensor: Buffer) -> int:
        return self._starts[tensor][0]

    def lay_out(
        self, base: int, regions: Sequence[Region], reserved: IntOrFormula = 0
    ) -> IntOrFormula:
        """Give the regions' buffers their offsets from `base`, after so many `reserved` bytes.

        Returns the offset of their end.
        """
        apply, reduce = self.formulas.apply, self.formulas.reduce
        floor = self._aligned(reserved)
        ends: list[IntOrFormula] = []
        for buffers, below in regions:
            if buffers[-1].space == "output":
                self._starts |= dict.fromkeys(buffers, self._starts[buffers[-1]])
                ends.append(floor)
                continue
            start = reduce("max", (ends[at] for at in below), 0) if below else floor
            self._starts |= dict.fromkeys(buffers, (base, start))
            ends.append(apply("add", start, self._aligned(buffers[0].nbytes)))
        covered = {at for region in regions for at in region.below}
        tops = dict.fromkeys(x for at, x in enumerate(ends) if at not in covered)
        return reduce("max", tops, 0) if tops else floor

    def _aligned(self, size: Size | IntOrFormula) -> IntOrFormula:
        apply = self.formulas.apply
        lines = apply("floordiv", apply("add", size, _ALIGNMENT - 1), _ALIGNMENT)
        return apply("mul", lines, _ALIGNMENT)

    def place(self, access: Access) -> tuple[int, IntOrFormula]:
        """The base, and the offset in bytes from it, of the first element of `access`."""
        buffer, offset, _ = access
        if buffer and buffer.space == "array" and buffer not in self._starts:
            self._starts[buffer] = _CONSTANTS, len(self.constants)
            self.constants += buffer.contents + bytes(-len(buffer.contents) % _CONSTANT_ALIGNMENT)
        base, start = self._starts[buffer]
        return base, self.formulas.apply("add", start, offset * (buffer.itemsize if buffer else 1))
