"""Runs a chain of convolutions band by band, so that what passes between them stays in the cache.

Each *link* of a chain is a convolution that was planned as one stage, with a task for each of the
result's `Bands`. The chain's own task calls those for one band after another. A tensor that only
the chain uses is *local*: each thread holds one band of it in its scratch. A link does not know
that, as it is given the address at which the whole tensor would start.

`schedule/conv_chains.py` chooses the chains.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table, Word
from sotjit.backends.native.executable.planning import largest, smallest
from sotjit.backends.native.kernels import depthwise, integer_gemm
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Gemm
from sotjit.backends.native.kernels.gemm_stages import add_gemm
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import Packing, PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.tasks import Bands, block_bounds, num_tasks_for
from sotjit.backends.native.kernels.windows import Window, has_adjacent_channels, pixels
from sotjit.backends.native.llvm.irbuilder import PTR
from sotjit.graph.sizes import Size
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive


class Link(NamedTuple):
    """One convolution of a chain: its task's closure and arrays, and its packed weight."""

    body: Table
    arrays: Sequence[ArrayRef]
    scratch: Size
    num_threads: Size
    packing: Packing
    bands: Bands


class _LinkPlan(StagePlan):
    """A plan that keeps its only stage as a `Link`."""

    bands: Bands
    link: Link | None = None

    def add(
        self,
        body: Table,
        arrays: Sequence[ArrayRef],
        tasks: Size,
        num_threads: Size,
        scratch: Size = 0,
        rounds: Size = 1,
    ) -> None:
        assert self.link is None and self._packing
        self.link = Link(body, arrays, scratch, num_threads, self._packing, self.bands)


def can_link(vectors: Vectors, prim: Primitive, layouts: Sequence[Strided], attrs: Conv) -> bool:
    """Whether a convolution with these operands is one stage, and needs no copy of them."""
    (x, w, out, *factors), window = layouts, Window(*attrs.window)
    if not all(map(has_adjacent_channels, (x, out))) or any(y.flat_stride != 1 for y in factors):
        return False
    if prim is prims.INTEGER_CONV:
        return integer_gemm.takes_rows(vectors, x, w, out, window)
    if attrs.groups > 1:
        return depthwise.suits(vectors, w, attrs.groups)
    return window.is_pointwise(x, w, out)


def link(
    vectors: Vectors,
    prim: Primitive,
    layouts: Sequence[Strided],
    attrs: Conv,
    epilogue: Epilogue | None,
) -> Link:
    """Plan a depthwise or 1x1 convolution that has a frozen weight, and that `can_link`."""
    plan, window = _LinkPlan(vectors, layouts, extra_count(epilogue)), Window(*attrs.window)
    x, w, out = layouts[:3]
    plan.bands = Bands.of(out.shape)
    if prim is prims.INTEGER_CONV:
        integer_gemm.add_conv(plan, window, epilogue, frozen=True)
    elif attrs.groups > 1:
        depthwise.add_depthwise(plan, window, epilogue, frozen=True)
    else:
        rows = window.positions(x, out)
        product = Gemm(rows, x.axes(1, 2), w.axes(1, 2), w.axes(0, 1), pixels(out))
        image, weight, result = plan.operands
        add_gemm(plan, (image, weight, result), product, None, epilogue, frozen=True)
    assert plan.link
    return plan.link


@kernel
def run_bands(f: KernelBuilder, arrays: int) -> None:
    """The task that runs all links for some bands.

    `links` has each one's closure and the position of its first array. For each of the `arrays`,
    `locals` has its channels if it is local and else 0, and then its band's place in the scratch.
    """
    operands, scratch, task = f.stage()
    moved, locals_ = f.array(PTR, arrays), f.table("locals")
    for band in f.range(task * f["bands"] // f["tasks"], (task + 1) * f["bands"] // f["tasks"]):
        first = block_bounds(f, band)[0]
        for k in f.range(0, arrays):
            channels, place = locals_[2 * k], locals_[2 * k + 1]
            start = scratch + (place - first * channels)
            moved[k] = channels.equals(0).select(operands[k], start.value)
        for k in f.range(0, f["link_count"]):
            body, at = f.table("links")[2 * k], f.table("links")[2 * k + 1]
            f.invoke(body, moved + at, scratch, band)


def join(
    vectors: Vectors,
    links: Sequence[tuple[Link, int]],
    local: Mapping[int, int],
    channels: Sequence[Size],
) -> PlannedLaunch:
    """The launch of a chain, from each link and the position of its first operand in that launch.

    `local` maps the position of each local operand to an index into `channels`.
    """
    bands, plan = links[0][0].bands, StagePlan(vectors, [])
    sizes = largest(*(x.scratch for x, _ in links)), *(bands.band_rows * n for n in channels)
    places = list(itertools.accumulate(map(vectors.padded_stride, sizes)))
    arrays, bodies = list[ArrayRef](), list[Word]()
    for each, first in links:
        bodies += each.body, len(arrays)
        arrays += (x._replace(operand=first + x.operand) for x in each.arrays)
    indices = (local.get(x.operand) for x in arrays)
    num_threads = largest(*(x.num_threads for x, _ in links))
    tasks = smallest(bands.total, num_tasks_for(num_threads))
    body = run_bands(
        vectors,
        len(arrays),
        **bands.grid(1).fields(),
        bands=bands.total,
        tasks=tasks,
        links=Table(bodies),
        link_count=len(links),
        locals=Table(
            [n for k in indices for n in ((0, 0) if k is None else (channels[k], places[k]))]
        ),
    )
    plan.add(body, arrays, tasks, num_threads, places[-1])
    return plan.finish()
