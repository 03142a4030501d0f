"""Writes the descriptor of a chain of loops, in the form that `runtime/launches.c` reads."""

from __future__ import annotations

from dataclasses import replace

from sotjit.backends.native.codegen import loop_kernels, short_rows
from sotjit.backends.native.executable.descriptors import Code, Table, Word
from sotjit.backends.native.kernels.registry import dims
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.tiling import TILE_ALIGNMENT, LoopChain
from sotjit.graph.sizes import hint

_NOT_ARITHMETIC = ("load", "const", "iota", "cast")
_MOST_STAGED = 3  # Each takes up to 36 KB of the stack.


def descriptor(chain: LoopChain) -> Table:
    """The runner's `LoopChain` struct, followed by a `Loop` struct for each loop."""
    loops = (word for loop in chain.loops for word in _loop_words(chain, loop))
    return Table([chain.threads, chain.rows, chain.tile, len(chain.loops), *loops])


def _loop_words(chain: LoopChain, loop: Loop) -> list[Word]:
    # A loop kernel runs over two axes, so a flat loop gets an outer one of length 1.
    unit, padding = chain.unit(loop), [1] * (len(loop.extents) == 1)
    cut_anywhere = padding and chain.tile != chain.rows and chain.tile % TILE_ALIGNMENT != 0
    granule = unit if cut_anywhere else loop.extents[-1]
    staged = _staged(loop)
    if short := short_rows.kernel_for(loop, chain.target):
        code = Code(loop_kernels.NAME, short_rows.write, (short,))
    else:
        kernel = loop_kernels.kernel_for(_as_staged(loop, staged), granule, chain.target)
        code = Code(loop_kernels.NAME, loop_kernels.write, (kernel,))
    extents = padding + loop.extents
    written = {store.operand for store in loop.stores}
    overwritten = {store.operand for store in loop.stores if not store.combine}
    itemsizes = [each.buffer.itemsize if each.buffer else 1 for each in loop.operands]
    strides = [[n * size for n in each.strides] for each, size in zip(loop.operands, itemsizes)]
    return [
        code,
        *(
            len(extents),
            len(loop.operands),
            len(padding) + chain.axis,
            unit,
            loop.blocked,
            loop.copies,
        ),
        *(sum(1 << k for k in each) for each in (staged - overwritten, staged & written)),
        *extents,
        *[0] * len(padding * len(itemsizes)),
        *(stride for axis in zip(*strides) for stride in axis),
        *(each.buffer in chain.local for each in loop.operands),
    ]


def _staged(loop: Loop) -> set[int]:
    """The transposed operands that the runner copies to or from contiguous rows, block by block."""
    if not loop.blocked or min(map(hint, loop.extents[-2:])) < 4:
        return set()
    buffers = {k: loop.operands[k].buffer for k in loop.transposed if k not in loop.indirect}
    return set([k for k, x in buffers.items() if x and x.itemsize >= 4 and k < 63][:_MOST_STAGED])


def _as_staged(loop: Loop, staged: set[int]) -> Loop:
    """The loop as its kernel sees it, which only asks whether a row is contiguous."""
    operands = [
        x._replace(strides=(*x.strides[:-1], 1)) if k in staged else x
        for k, x in enumerate(loop.operands)
    ]
    return replace(loop, operands=operands)


def label(chain: LoopChain) -> str:
    """The chain's name in a profile, such as "loop over ?x64: add, tanh"."""
    reductions = (store.combine for loop in chain.loops for store in loop.stores)
    ops = dict.fromkeys([*(each.op for loop in chain.loops for each in loop.body), *reductions])
    words = ", ".join(op for op in ops if op and op not in _NOT_ARITHMETIC) or "copy"
    return f"loop over {dims(chain.loops[0].extents)}: {words}"
