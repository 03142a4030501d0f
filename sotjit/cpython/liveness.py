"""Liveness analysis of a code object's local variables."""

from __future__ import annotations

from sotjit.cpython.decode import ENDS_BLOCK, Listing, per_listing

_READS = ("LOAD_FAST", "LOAD_FAST_AND_CLEAR", "DELETE_FAST", "MAKE_CELL")
_SEE_ALL_LOCALS = frozenset(
    "locals vars dir eval exec breakpoint set_trace _getframe currentframe f_locals".split()
)


def is_live(listing: Listing, index: int, slot: int) -> bool:
    """Whether a local slot may still be read from instruction `index` on, handlers included."""
    return bool(_live_sets(listing)[index] >> slot & 1)


@per_listing
def _live_sets(listing: Listing) -> list[int]:
    code, instructions = listing.code, listing.instructions
    if _SEE_ALL_LOCALS.intersection(code.co_names):
        return [-1] * len(instructions)
    cells = (*code.co_cellvars, *code.co_freevars)
    always = sum(1 << slot for slot, name in enumerate(listing.slot_names) if name in cells)
    always |= "__class__" in cells  # super() reads the first argument.
    live = [always] * (len(instructions) + 1)
    changed = True
    while changed:
        changed = False
        for index, instruction in reversed(list(enumerate(instructions))):
            bits = always if instruction.op in ENDS_BLOCK else live[index + 1]
            if instruction.target is not None:
                bits |= live[instruction.target]
            if instruction.op == "STORE_FAST":
                bits &= ~(1 << instruction.arg) | always
            elif instruction.op in _READS:
                bits |= 1 << instruction.arg
            if instruction.handler:
                bits |= live[instruction.handler.target]
            changed |= bits != live[index]
            live[index] = bits
    return live
