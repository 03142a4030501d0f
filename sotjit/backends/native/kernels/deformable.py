"""The kernels of deformable convolution and of its gradient.

For one image at a time, the bilinear samples of each window become a row of a matrix, which a GEMM
multiplies with the weight. The gradient samples them again, so no such matrix is ever saved.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.gemm_stages import add_gemm
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.matmul import gemm_of, transposed
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.prims.lowerings.deformable import DEFORM, DEFORM_GRAD


class _Pixel(NamedTuple):
    """One of the four pixels around a tap."""

    offset: Register
    exists: Register
    shares: tuple[Register, Register]  # Along y and x. Their product is the pixel's weight.
    signs: tuple[int, int]  # The slopes of the shares, as the tap moves.


def _pixels(f: KernelBuilder, tap: Pointer, group: Register) -> list[_Pixel]:
    sides: list[Sequence[tuple[Register, Register, Register, int]]] = []
    for axis, size in enumerate((f["height"], f["width"])):
        is_inside = (tap[axis] > -1) & (tap[axis] < size.cast("sitofp", f.element.element))
        at = is_inside.select(tap[axis], 0)
        share, low = at - (floor := at.intrinsic("floor")), floor.cast("fptosi", "i64")
        before = low, is_inside & (low >= 0), 1 - share, -1
        sides.append((before, (low + 1, is_inside & (low + 1 < size), share, 1)))
    pixels = []
    for (y, has_y, share_y, sign_y), (x, has_x, share_x, sign_x) in itertools.product(*sides):
        offset = ((y * f["width"] + x) * f["groups"] + group) * f["depth"]
        pixels.append(_Pixel(offset, has_y & has_x, (share_y, share_x), (sign_y, sign_x)))
    return pixels


def _address(pixel: _Pixel, image: Pointer, otherwise: Pointer) -> Pointer:
    place = pixel.exists.select((image + pixel.offset).value, otherwise.value)
    return Pointer(place, image.element)


@kernel
def sample_taps(f: KernelBuilder, differentiates: bool) -> None:
    """The task that writes the samples of some taps of one image into the matrix.

    If it `differentiates`, the matrix holds the samples' gradients first. It passes those on to the
    image and the taps.
    """
    operands, zeros, task = f.stage()
    image, taps, matrix, *gradients = f.operands(operands, 5 if differentiates else 3)
    for at, mask in f.vector_range(0, f["depth"]):
        for row in (zeros, zeros + f["depth"]):  # The second takes the gradients of missing pixels.
            (row + at).store(f.constant(f.vector_type, 0), mask)
    for number in f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"]):
        tap, samples = taps + 3 * number, matrix + number * f["depth"]
        pixels, factor = _pixels(f, tap, number % f["groups"]), tap[2]
        weights = [operator.mul(*pixel.shares) for pixel in pixels]
        sources = [_address(pixel, image, zeros) for pixel in pixels]
        targets = [_address(x, gradients[0], zeros + f["depth"]) for x in pixels if differentiates]
        dots = [f.variable(f.vector_type) for _ in targets]
        for at, mask in f.vector_range(0, f["depth"]):
            values = [(source + at).load(f.lanes, mask) for source in sources]
            for target, dot, value, weight in zip(targets, dots, values, weights):
                g = (samples + at).load(f.lanes, mask)
                dot.set(g.fma(value, dot))
                (target + at).store(g.fma(weight * factor, (target + at).load(f.lanes, mask)), mask)
            terms = [value * weight for value, weight in zip(values, weights)]
            (samples + at).store(sum(terms[1:], terms[0]) * factor, mask)
        slopes = [[x.shares[1 - k] * x.signs[k] * factor for x in pixels] for k in range(2)]
        for k, by_pixel in enumerate([*slopes, weights] if differentiates else []):
            terms = [dot * slope for dot, slope in zip(dots, by_pixel)]
            gradients[1][3 * number + k] = sum(terms[1:], terms[0]).reduce(operator.add)


def _add_sampling(plan: StagePlan, image: ArrayRef, taps: ArrayRef, *others: ArrayRef) -> None:
    """Add the stage of `sample_taps`. `others` are the matrix, and any gradients to write."""
    (height, width, channels), (places, window, groups, _) = image.layout.shape, taps.layout.shape
    count, differentiates = places * window * groups, len(others) > 1
    # Taps may share pixels, so one task adds up the image's gradient.
    tasks = 1 if differentiates else smallest(plan.num_threads(others[0].layout.size), count)
    sizes = dict(height=height, width=width, groups=groups, depth=channels // groups, count=count)
    body = sample_taps(plan.vectors, differentiates, tasks=tasks, **sizes)
    plan.add(body, [image, taps, *others], tasks, tasks, 2 * channels)


def _multiply(plan: StagePlan, a: ArrayRef, b: ArrayRef, c: ArrayRef, adds: bool = False) -> None:
    add_gemm(plan, (a, b, c), gemm_of(a.layout, b.layout, c.layout), accumulate=adds)


def _of_image(array: ArrayRef) -> ArrayRef:
    return array.at(0, 0, advance=1)


@contextlib.contextmanager
def _dense_results(plan: StagePlan, *arrays: ArrayRef) -> Iterator[list[ArrayRef]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(plan.writable(x, *x.as_dense)) for x in arrays]


@implements(DEFORM)
def deform(
    vectors: Vectors, images: Strided, taps: Strided, weight: Strided, out: Strided
) -> PlannedLaunch:
    plan = StagePlan(vectors, [images, taps, weight, out])
    inputs = [_of_image(plan.readable(x, *x.as_dense)) for x in plan.operands[:2]]
    matrix = plan.temporary(Strided.dense((taps.shape[1], weight.shape[0])))
    with _dense_results(plan, plan.operands[3]) as (result,), plan.loop(images.shape[0]):
        _add_sampling(plan, *inputs, matrix)
        _multiply(plan, matrix, plan.operands[2], _of_image(result))
    return plan.finish()


@implements(DEFORM_GRAD)
def deform_grad(vectors: Vectors, *layouts: Strided) -> PlannedLaunch:
    """Plan the gradient, from the layouts of its four arguments and its three results."""
    plan = StagePlan(vectors, layouts)
    images, taps, weight, g, *results = plan.operands
    inputs = [_of_image(plan.readable(x, *x.as_dense)) for x in (images, taps)]
    matrix = plan.temporary(Strided.dense((taps.layout.shape[1], weight.layout.shape[0])))
    with _dense_results(plan, *results) as (by_images, by_taps, by_weight):
        plan.copy(None, by_images)
        plan.copy(None, by_weight)
        with plan.loop(images.layout.shape[0]):
            _multiply(plan, _of_image(g), weight.view(transposed(weight.layout)), matrix)
            _add_sampling(plan, *inputs, matrix, _of_image(by_images), _of_image(by_taps))
            _multiply(plan, matrix.view(transposed(matrix.layout)), _of_image(g), by_weight, True)
    return plan.finish()
