"""Depth-first tiling: runs a convolution and the 1x1 convolutions after it a band at a time.

    before:  a = depthwise(x) for all pixels;  b = conv1x1(a) for all pixels;  y = conv1x1(b) + a
    after:   for each band of lines:  a = depthwise(x);  b = conv1x1(a);  y = conv1x1(b) + a

Each finds its input in the cache, and `a` and `b`, which only they need, shrink to one band. Only
the first of a chain may read neighbouring pixels, so nothing is computed twice.
`kernels/conv_chains.py` runs a chain.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.conv_chains import can_link
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.tasks import Bands
from sotjit.backends.native.kernels.windows import channels_last
from sotjit.backends.native.schedule.launches import KernelCall, StoredTensor
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.tiling import LoopChain
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv

_FEWEST_BANDS = 8  # Threads share whole bands.


@dataclass(eq=False)
class ConvChain:
    """Convolutions that run as one launch. Each after the first is 1x1, and reads the last."""

    calls: list[KernelCall]
    local: Sequence[Buffer] = ()  # The results that nothing else reads. They get no memory.
    local_channels: Sequence[Size] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [x for call in self.calls for x in call.buffers if x not in self.local]

    @property
    def written(self) -> list[Buffer]:
        return [x for call in self.calls for x in call.written]


def _layout(tensor: StoredTensor) -> Strided:
    return Strided(tensor.shape, tensor.access.strides)


def _fills_its_buffer(tensor: StoredTensor) -> bool:
    """Whether a tensor is all of its buffer, with its channels last."""
    (buffer, offset, strides), dense = tensor.access, channels_last(tensor.shape)
    is_dense = all(n == 1 or a == b for n, a, b in zip(tensor.shape, strides, dense.strides))
    return bool(is_dense and offset == 0 and buffer and buffer.size == dense.size)


def _may_start(call: KernelCall, target: Target) -> bool:
    """Whether a call is a depthwise or 1x1 convolution with a small enough weight."""
    if call.prim not in (prims.CONV, prims.INTEGER_CONV) or call.dtype != "float32":
        return False
    assert isinstance(call.attrs, Conv)
    (x, w, *factors), out = map(_layout, call.inputs), _layout(call.outputs[0])
    weight_bytes = hint(w.size) * (2 if call.prim is prims.INTEGER_CONV else 4)
    return (
        can_link(Vectors(call.dtype, target), call.prim, [x, w, out, *factors], call.attrs)
        and hint(out.size) > 0
        and weight_bytes <= target.tuning.band_weight_bytes
    )


def _follows(call: KernelCall, earlier: Sequence[KernelCall], target: Target) -> bool:
    """Whether a call that may start a chain needs only the same band of the `earlier` results."""
    assert isinstance(call.attrs, Conv)
    x, out, written = call.inputs[0], call.outputs[0], {y for each in earlier for y in each.written}
    kinds = call.epilogue.extra_kinds if call.epilogue else ()
    return (
        call.attrs.groups == 1
        and x == earlier[-1].outputs[0]
        and _fills_its_buffer(x)
        and x.shape[2:] == out.shape[2:]
        and all(n == 1 for n in call.attrs.window.strides)
        and all(
            kind == "full" and _fills_its_buffer(out) and extra.buffer.size == math.prod(out.shape)
            for kind, extra in zip(kinds, call.extras)
            if extra.buffer and extra.buffer in written
        )
        and 4 * hint(math.prod(x.shape)) >= target.tuning.band_image_bytes
        and hint(Bands.of(x.shape).total) >= _FEWEST_BANDS
    )


def chain_convs(
    launches: Sequence[LoopChain | KernelCall],
    is_frozen: Callable[[KernelCall], bool],
    target: Target,
) -> list[LoopChain | ConvChain | KernelCall]:
    """The launches, with neighbouring convolutions of large images joined into chains."""
    result: list[LoopChain | ConvChain | KernelCall] = []
    calls: list[KernelCall] = []  # The chain that the next call may join.
    for launch in launches:
        if not (
            isinstance(launch, KernelCall) and _may_start(launch, target) and is_frozen(launch)
        ):
            result.append(launch)
            calls = []
        elif calls and _follows(launch, calls, target):
            calls = [*calls, launch]
            result[-1] = ConvChain(calls)
        else:
            result.append(launch)
            calls = [launch]
    uses = collections.Counter(x for launch in result for x in set(launch.buffers))
    for chain in (x for x in result if isinstance(x, ConvChain)):
        made = {call.written[0]: call.outputs[0].shape[1] for call in chain.calls[:-1]}
        chain.local = [x for x in made if x.space == "arena" and uses[x] == 1]
        chain.local_channels = [made[x] for x in chain.local]
    return result
