"""Writes the descriptor of a chain of loops, in the form that `runtime/launches.c` reads."""

from __future__ import annotations

from dataclasses import replace

from sotjit.backends.native.codegen import loop_kernels, short_rows
from sotjit.backends.native.executable.descriptors import (
    Address,
    Code,
    Table,
    Word,
    length_prefixed,
    select_address,
)
from sotjit.backends.native.executable.planning import Condition, all_of, less
from sotjit.backends.native.kernels.registry import dims
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.tiling import TILE_ALIGNMENT, LoopChain
from sotjit.graph.sizes import Size, hint

_NOT_ARITHMETIC = ("load", "const", "iota", "cast")
_MOST_STAGED = 3  # Each takes up to 36 KB of the stack.
_MANY_ROWS = 64  # So many traced rows are taken to be enough for the threads of any call.


def descriptor(chain: LoopChain) -> Address:
    """The list of chains that a launch runs. Usually that is just `chain`.

    In a call with fewer rows than threads, as for a small batch of images, each loop runs by itself
    instead. The chain's local buffers then have room for all rows.
    """
    if len(chain.loops) == 1:
        return length_prefixed([_alone(chain)])
    together = length_prefixed([_chain_table(chain)])
    if (is_short := _has_fewer_rows(chain, chain.threads)) is False:
        return together
    apart = [_alone(LoopChain([loop], loop.extents[0], chain.target)) for loop in chain.loops]
    return select_address(is_short, length_prefixed(apart), together)


def _alone(chain: LoopChain) -> Address:
    """The chain of one loop. If it has too few images for the threads, they share each image."""
    (loop,), by_images = chain.loops, _chain_table(chain)
    if len(loop.extents) <= 2:
        return by_images
    inner = LoopChain([loop], loop.extents[1], chain.target, axis=1)
    shares = all_of(_has_fewer_rows(chain, inner.threads), less(chain.rows, inner.rows))
    return by_images if shares is False else select_address(shares, _chain_table(inner), by_images)


def _has_fewer_rows(chain: LoopChain, threads: Size) -> Condition:
    return threads != 1 and hint(chain.rows) < _MANY_ROWS and less(chain.rows, threads)


def _chain_table(chain: LoopChain) -> Table:
    """The runner's `LoopChain` struct, followed by a `Loop` struct for each loop."""
    loops = (word for loop in chain.loops for word in _loop_words(chain, loop))
    counts = len(chain.loops), len(chain.operands)
    return Table([chain.threads, chain.rows, chain.tile, *counts, *loops])


def _loop_words(chain: LoopChain, loop: Loop) -> list[Word]:
    # A loop kernel runs over two axes, so a flat loop gets an outer one of length 1.
    unit, padding = chain.unit(loop), [1] * (len(loop.extents) == 1)
    cut_anywhere = padding and chain.tile != chain.rows and chain.cut % TILE_ALIGNMENT != 0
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
