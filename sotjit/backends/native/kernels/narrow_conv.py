"""Convolution and its weights' gradient for few output channels, too few for a GEMM's tile.

Two things keep the multipliers busy. First, a vector holds several partial sums of each output
channel, one for each of `depth` adjacent input channels. With 4 outputs and 8 lanes:

    weights   w[0,c] w[0,c+1]  w[1,c] w[1,c+1]  w[2,c] w[2,c+1]  w[3,c] w[3,c+1]
    input     x[c]   x[c+1]    x[c]   x[c+1]    x[c]   x[c+1]    x[c]   x[c+1]     one broadcast

Second, a *run* of pixels along the last axis is computed at once, so each broadcast serves several
taps. All else that a sum goes over is a table of *terms*: the other taps, and the input channels.

In a depthwise convolution each lane has an input channel of its own, so a plain load takes the
place of the broadcast.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Word
from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    at_most,
    ceil_div,
    largest,
    smallest,
)
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.kernels.windows import Run, pixels
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size, hint

_SHORT_RUN, _LONG_RUN = 8, 12  # Eight sums hide the latency of two units that multiply and add.
_MOST_TERMS = 8  # Of a tile of the weights' gradient. Each takes an address register.
# The weights' gradient is summed over ranges of pixels, each into a copy of its own.
_RANGE_PIXELS = 2048
_SPARE_ELEMENTS = 2**17  # The copies may take this much even for a small image.


class Windows(NamedTuple):
    """The windows of a convolution over an image that needs no more padding."""

    positions: Strided  # Of each window's first tap, by batch and output pixel.
    taps: Strided
    channels: Strided  # Of one group.
    groups: Strided


class _Tile(NamedTuple):
    """What is compiled into a kernel: the use of a vector's lanes, and the geometry of a run."""

    outputs: int  # The output channels in a vector.
    depth: int  # The input channels in a vector.
    taps: int
    stride: int  # From one window to the next in the image, in elements.
    dilation: int  # Likewise from one tap to the next.
    depthwise: bool

    def load(self, f: KernelBuilder, place: Pointer) -> Register:
        """Write the load of the inputs by which one vector of weights is multiplied."""
        if self.depthwise:
            is_whole, used = self.outputs == f.lanes, f.constant(INT, self.outputs)
            return place.load(f.lanes, None if is_whole else f.first_lanes(used, f.lanes))
        part = place.load(self.depth)
        return part.shuffle(part, [lane % self.depth for lane in range(f.lanes)])

    def readers(self, length: int) -> dict[int, list[tuple[int, int]]]:
        return Run(length, self.taps, self.stride, self.dilation).readers()


def _tile(vectors: Vectors, windows: Windows, outputs: Size, depthwise: bool) -> _Tile | None:
    """The tile that needs the fewest instructions, or None if the sizes are too symbolic."""
    (inputs,), lanes = windows.channels.shape, vectors.lanes
    taps = windows.taps.shape[-1]
    stride, dilation = windows.positions.strides[-1], windows.taps.strides[-1]
    if not all(isinstance(n, int) for n in (inputs, outputs, taps, stride, dilation)):
        return None
    is_adjacent = windows.channels.flat_stride == 1
    depths = [1 << k for k in range(lanes.bit_length() if is_adjacent else 1)]
    products = hint(inputs * windows.taps.size)

    def instructions(depth: int) -> int:
        """For one pixel. Halving the partial sums of a vector takes two shuffles and a sum."""
        blocks = -(-hint(outputs) // (lanes // depth))
        return blocks * (products // depth + 3 * depth.bit_length())

    depth = min((n for n in depths if inputs % n == 0), key=instructions)
    room = vectors.target.vector_registers - _LONG_RUN - 1
    shared = max(n for n in range(1, min(room, 11) + 1) if taps % n == 0)
    return _Tile(
        min(hint(outputs), lanes // depth), depth, shared, hint(stride), hint(dilation), depthwise
    )


def suits(vectors: Vectors, width: Size, outputs: Size, taps: Size) -> Condition:
    """Whether `add_conv` beats a GEMM, for lines of `width` pixels and `taps` along them."""
    most = (2 if hint(taps) > 1 else 1) * vectors.lanes
    return all_of(hint(outputs) <= most, at_most(_SHORT_RUN, width))


def suits_weight_grad(vectors: Vectors, width: Size, outputs: Size, taps: Size) -> Condition:
    """Like `suits`. It pays for more channels, as the GEMM would pack a copy of every window."""
    most = 8 * vectors.lanes if hint(taps) > 1 else vectors.lanes // 2
    return all_of(hint(outputs) <= most, at_most(_SHORT_RUN, width))


class NarrowConv(NamedTuple):
    """A convolution, cut into terms and into *blocks* of output channels that fit a vector.

    The last block of a group overlaps the one before it if the channels do not come out even.
    """

    vectors: Vectors
    tile: _Tile
    windows: Windows
    weights: Strided  # By group, output channel, input channel and tap.

    @classmethod
    def of(cls, vectors: Vectors, windows: Windows, weights: Strided) -> NarrowConv | None:
        if depthwise := weights.shape[1:3] == (1, 1) and windows.groups.flat_stride == 1:
            weights = weights.permute(1, 0, *range(2, len(weights.shape)))
        tile = _tile(vectors, windows, weights.shape[1], depthwise)
        return tile and cls(vectors, tile, windows, weights)

    def terms(self, channels: Strided, taps: Strided) -> Strided:
        """The layout of the terms in the image or the weights, from that of channels and taps."""
        depth, shared = self.tile.depth, self.tile.taps
        shape = *taps.shape[:-1], taps.shape[-1] // shared, channels.size // depth
        strides = *taps.strides[:-1], taps.strides[-1] * shared, channels.strides[0] * depth
        return Strided(shape, strides)

    @property
    def image_terms(self) -> Strided:
        return self.terms(self.windows.channels, self.windows.taps)

    @property
    def blocks(self) -> Size:
        return self.weights.shape[0] * ceil_div(self.weights.shape[1], self.tile.outputs)

    @property
    def packed_size(self) -> Size:
        """The elements of the packed weights: a vector for each block, term and tap of a run."""
        return self.blocks * self.image_terms.size * self.tile.taps * self.vectors.lanes

    @property
    def cycles(self) -> Size:
        return self.windows.positions.size * self.packed_size // (2 * self.vectors.lanes)

    def fields(self) -> dict[str, Word]:
        """The descriptor fields that all kernels here read."""
        groups, outputs = self.weights.shape[:2]
        return dict(
            blocks=self.blocks,
            group_blocks=self.blocks // groups,
            outputs=outputs,
            terms=self.image_terms.size,
        )

    def image_fields(self, out: Strided) -> dict[str, Word]:
        lines = self.windows.positions.axes(0, -1)
        return self.fields() | dict(
            x_terms=self.image_terms.offsets(),
            x_lines=lines.offsets(),
            x_group=self.windows.groups.strides[0],
            out_lines=pixels(out).axes(0, -1).offsets(),
            out_stride=out.strides[-1],
            lines=lines.size,
            width=out.shape[-1],
        )

    def add_repacking(self, plan: StagePlan, w: ArrayRef, packed: ArrayRef, copies: Size) -> None:
        """Add the stage that packs `w`, or with `copies`, that unpacks the sum of so many."""
        (group, output, channel, *_, tap), unpacks = self.weights.strides, copies != 0
        body = repack(
            plan.vectors,
            self.tile.outputs,
            self.tile.depth,
            unpacks,
            **self.fields(),
            places=self.terms(self.weights.axes(2, 3), self.weights.axes(3))
            .concat(one_axis(self.tile.taps, tap))
            .offsets(),
            count=self.image_terms.size * self.tile.taps,
            group=group,
            output=output,
            channel=channel,
            copies=copies,
        )
        plan.add(body, [w, packed], self.blocks, plan.num_threads(self.packed_size))


def _block(f: KernelBuilder, block: Register, outputs: int) -> tuple[Register, Register]:
    """Write code for a block's group, and for its first output channel within that."""
    first = (block % f["group_blocks"] * outputs).at_most(f["outputs"] - outputs)
    return block // f["group_blocks"], first


@kernel
def repack(f: KernelBuilder, outputs: int, depth: int, unpacks: bool) -> None:
    """The task that moves one block of weights between Paddle's layout and the packed one."""
    operands, _, block = f.stage()
    w, packed = f.operands(operands, 2)
    group, first = _block(f, block, outputs)
    start, lanes = w + (group * f["group"] + first * f["output"]), range(outputs * depth)
    offsets = [lane // depth * f["output"] + lane % depth * f["channel"] for lane in lanes]
    for i in f.range(0, f["count"]):
        place, slot = start + f.table("places")[i], packed + (block * f["count"] + i) * f.lanes
        if not unpacks:
            elements = [place[offset] for offset in offsets]
            slot.store(f.vector(elements + [f.constant(f.element, 0)] * (f.lanes - len(lanes))))
            continue
        total = f.variable(f.vector_type)
        for copy in f.range(0, f["copies"]):
            total.set(total + (slot + copy * f["blocks"] * f["count"] * f.lanes).load(f.lanes))
        # Where two blocks overlap, both tasks write the same numbers.
        for lane, offset in enumerate(offsets):
            place[offset] = total[lane]


def _runs(f: KernelBuilder, lengths: tuple[int, ...]) -> Iterator[tuple[Register, int]]:
    """Write the loops that cover a line with runs. It yields each one's start and length.

    Long runs are taken while they leave less waste. The last run overlaps the one before it.
    """
    width, short = f["width"], lengths[-1]
    done: Register | int = 0
    for long in lengths[:-1]:
        units = (width + 3) // 4  # Both lengths are multiples of 4.
        count = units // (long // 4)
        done = (width >= long).select(
            count - (units % (long // 4)).equals(1).cast("zext", "i64"), 0
        ) * long
        for column in f.range(0, done, long):
            yield column.at_most(width - long), long
    for column in f.range(done, width, short):
        yield column.at_most(width - short), short


@kernel
def convolve_runs(f: KernelBuilder, tile: _Tile, lengths: tuple[int, ...]) -> None:
    """The task that computes some lines of a convolution's result."""
    operands, _, task = f.stage()
    x, w, out = f.operands(operands, 3)
    term_size = tile.taps * f.lanes

    def write(source: Pointer, weights: Pointer, target: Pointer, length: int) -> None:
        sums = [f.variable(f.vector_type) for _ in range(length)]
        for term in f.range(0, f["terms"]):
            row, first = source + f.table("x_terms")[term], weights + term * term_size
            factors = [(first + tap * f.lanes).load(f.lanes) for tap in range(tile.taps)]
            for offset, users in tile.readers(length).items():
                value = tile.load(f, row + offset)
                for pixel, tap in users:
                    sums[pixel].add_product(value, factors[tap])
        for pixel, variable in enumerate(sums):
            total = variable.get()
            for _ in range(tile.depth.bit_length() - 1):
                even, odd = (total.shuffle(total, range(k, total.type.lanes, 2)) for k in (0, 1))
                total = even + odd
            (target + pixel * f["out_stride"]).store(total.shuffle(total, range(tile.outputs)))

    for line in f.range(task * f["lines"] // f["tasks"], (task + 1) * f["lines"] // f["tasks"]):
        place = f.table("out_lines")[line]
        for block in f.range(0, f["blocks"]):
            group, first = _block(f, block, tile.outputs)
            source = x + (
                f.table("x_lines")[line] + (first if tile.depthwise else group) * f["x_group"]
            )
            weights = w + block * f["terms"] * term_size
            target = out + (place + group * f["outputs"] + first)
            for start, length in _runs(f, lengths):
                write(
                    source + start * tile.stride, weights, target + start * f["out_stride"], length
                )
        with f.when(f["epilogue"].differs(0)):
            span = f.table("line_pixels"), f["width"], place, 0, f["channels"]
            f.invoke(f["epilogue"], out, operands + 3, *span)


def add_conv(
    plan: StagePlan,
    conv: NarrowConv,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    epilogue: Epilogue | None = None,
    frozen: bool = False,
) -> None:
    """Add the stages of a convolution. `arrays` are the image, the weights and the result."""
    (x, w, out), size = arrays, conv.packed_size
    if frozen:
        fill = lambda once, source, target: conv.add_repacking(once, source, target, 0)
        packed = plan.packed(("by run", conv.weights, conv.tile[:3]), size, fill)
    else:
        conv.add_repacking(plan, w, packed := plan.temporary(one_axis(size)), 0)
    width, lengths = out.layout.shape[-1], tuple[int, ...]((_LONG_RUN, _SHORT_RUN))
    if isinstance(width, int):
        longest = min(16, plan.vectors.target.vector_registers - conv.tile.taps - 1, width)
        fits = range(longest, _SHORT_RUN - 1, -1)
        best = min(fits, key=lambda n: ceil_div(width, n) * n)
        lengths = (best,) if ceil_div(width, best) * best < width + 4 else lengths
    num_threads = plan.num_threads(conv.cycles)
    tasks = smallest(num_tasks_for(num_threads), conv.windows.positions.axes(0, -1).size)
    body = convolve_runs(
        plan.vectors,
        conv.tile,
        lengths,
        **conv.image_fields(out.layout),
        tasks=tasks,
        epilogue=epilogue_closure(plan.vectors, epilogue),
        line_pixels=out.layout.axes(-1).offsets(),
        channels=out.layout.shape[1],
    )
    plan.add(body, [x, packed, out, *plan.extras], tasks, num_threads)


@kernel
def correlate_runs(f: KernelBuilder, tile: _Tile, height: int) -> None:
    """The task that sums `height` terms of one block of the weights' gradient over some lines.

    It stores them, packed, in the copy of the gradient that belongs to that range of lines.
    """
    operands, _, task = f.stage()
    x, dout, packed = f.operands(operands, 3)
    strip, block = task % f["strips"], task // f["strips"] % f["blocks"]
    copy = task // (f["strips"] * f["blocks"])
    group, first = _block(f, block, tile.outputs)
    top = (strip * height).at_most(f["terms"] - height)
    rows = [
        x + (f.table("x_terms")[top + i] + (first if tile.depthwise else group) * f["x_group"])
        for i in range(height)
    ]
    sums = [[f.variable(f.vector_type) for _ in range(tile.taps)] for _ in rows]
    spread = [min(lane // tile.depth, tile.outputs - 1) for lane in range(f.lanes)]

    def write(corner: Register, grads: Pointer, length: int) -> None:
        factors: dict[int, Register] = {}
        starts = [row + corner for row in rows]
        for offset, users in tile.readers(length).items():
            for pixel in (pixel for pixel, _ in users if pixel not in factors):
                grad = (grads + pixel * f["out_stride"]).load(tile.outputs)
                factors[pixel] = grad.shuffle(grad, spread)
            for start, totals in zip(starts, sums):
                value = tile.load(f, start + offset)
                for pixel, tap in users:
                    totals[tap].add_product(value, factors[pixel])

    whole = f["width"] & -_SHORT_RUN
    for line in f.range(copy * f["lines"] // f["copies"], (copy + 1) * f["lines"] // f["copies"]):
        corner = f.table("x_lines")[line]
        grads = dout + (f.table("out_lines")[line] + group * f["outputs"] + first)
        for start, stop, length in (0, whole, _SHORT_RUN), (whole, f["width"], 1):
            for column in f.range(start, stop, length):
                write(corner + column * tile.stride, grads + column * f["out_stride"], length)
    slot = packed + ((copy * f["blocks"] + block) * f["terms"] + top) * (tile.taps * f.lanes)
    for k, total in enumerate(total for totals in sums for total in totals):
        (slot + k * f.lanes).store(total)


def add_weight_grad(
    plan: StagePlan, conv: NarrowConv, arrays: tuple[ArrayRef, ArrayRef, ArrayRef]
) -> None:
    """Add the stages of the weights' gradient. `arrays` are the image and the two gradients."""
    (x, dout, dw), terms, taps = arrays, conv.image_terms.size, conv.tile.taps
    room = (plan.vectors.target.vector_registers - taps - 2) // taps
    most = max(min(room, _MOST_TERMS), 1) if isinstance(terms, int) else 1
    height = hint(ceil_div(terms, ceil_div(terms, most))) if most > 1 else 1
    strips, positions = ceil_div(terms, height), conv.windows.positions
    # Ranges also keep the image in the cache and the sums short, whatever the number of threads.
    pixel_bytes = hint(conv.tile.stride + dout.layout.shape[1]) * plan.itemsize
    length = min(plan.vectors.tuning.b_block_bytes // pixel_bytes + 1, _RANGE_PIXELS)
    affordable = largest(_SPARE_ELEMENTS, dout.layout.size // 2) // conv.packed_size + 1
    copies = smallest(ceil_div(positions.size, length), positions.axes(0, -1).size, affordable)
    packed = plan.temporary(one_axis(copies * conv.packed_size))
    fields = conv.image_fields(dout.layout)
    body = correlate_runs(plan.vectors, conv.tile, height, **fields, strips=strips, copies=copies)
    plan.add(body, [x, dout, packed], copies * conv.blocks * strips, plan.num_threads(conv.cycles))
    conv.add_repacking(plan, dw, packed, copies)
