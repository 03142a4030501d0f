"""Resharding: converts a tensor from one layout to another, differentiably.

Inside a plan, the gradient of a shard that several ranks hold is the sum of their local gradients.
That is the adjoint of what the ranks really do, so local ops need no special care. Only the plan's
inputs and outputs need a correction: `enter` sums, and `leave` divides.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import paddle

from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import share_data_to
from sotjit.parallel import ranks
from sotjit.parallel.layouts import Layout


def cut(tensor: paddle.Tensor, held: Layout, wanted: Layout) -> paddle.Tensor:
    """Slice this rank's shard in the layout `wanted` from its larger shard in `held`."""
    if held == wanted:
        return tensor
    rank, index = ranks.position()[0], []
    for size, old, new in zip(tensor.shape, held.dims, wanted.dims):
        length = size // new.ways
        start = new.part(rank) * length
        index.append(slice(None) if old == new else slice(start, start + length))
    return tensor[tuple(index)].clone().contiguous()


def assemble(tensor: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    """Gather the whole tensor from every rank's shard, with no gradient for the communication.

    All resharding goes through this, as Gloo has no all-to-all or reduce-scatter.
    """
    devices = ranks.position()[1]
    if layout.pieces == 1:
        return tensor
    if math.prod(split.ways for split in layout.summed) == devices:
        return ranks.total(tensor)
    pieces = {layout.piece(rank): part for rank, part in enumerate(ranks.collect(tensor))}
    splits = (*layout.dims, *layout.summed)

    def join(prefix: tuple[int, ...]) -> paddle.Tensor:
        if len(prefix) == len(splits):
            return pieces[prefix]
        parts = [join((*prefix, part)) for part in range(splits[len(prefix)].ways)]
        if len(parts) > 1 and len(prefix) < len(layout.dims):
            return paddle.concat(parts, len(prefix))
        return functools.reduce(operator.add, parts)

    return join(())


def make_whole(tensor: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    """Gather the whole tensor from every rank's shard, with a gradient back to the shard."""
    data = assemble(tensor, layout)
    if data is tensor or tensor.stop_gradient:
        return data
    rank, devices = ranks.position()
    margins = []
    for size, split in zip(tensor.shape, layout.dims):
        margins += [size * split.part(rank), size * (split.ways - 1 - split.part(rank))]
    # Padding has the gradient that is wanted, so its result is given the other ranks' data.
    carrier = c_ops.pad(tensor, margins, 0.0) if any(margins) else tensor.clone()
    share_data_to(data, carrier)
    return _with_hook(carrier, lambda grad: ranks.total(grad) / (devices // layout.pieces))


def enter(tensor: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    """Wrap a plan's input so that its gradient is summed over ranks with the same shard."""
    rank, devices = ranks.position()

    def sum_of_copies(grad: paddle.Tensor) -> paddle.Tensor:
        parts = enumerate(ranks.collect(grad))
        return paddle.add_n([part for r, part in parts if layout.piece(r) == layout.piece(rank)])

    if layout.pieces == devices:
        return tensor
    return _with_hook(tensor, ranks.total if layout.pieces == 1 else sum_of_copies)


def leave(tensor: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    """Wrap a plan's output so that the gradients of ranks with the same shard are averaged."""
    copies = ranks.position()[1] // layout.pieces
    return tensor if copies == 1 else _with_hook(tensor, lambda grad: grad / copies)


def _with_hook(
    tensor: paddle.Tensor, hook: Callable[[paddle.Tensor], paddle.Tensor]
) -> paddle.Tensor:
    if tensor.stop_gradient or not paddle.is_grad_enabled():
        return tensor
    hooked = c_ops.reshape(tensor, tensor.shape)
    hooked.register_hook(hook)
    return c_ops.reshape(hooked, tensor.shape)  # Hooks of the user's must come first.
