"""The kernel of the `dft` primitive: a mixed-radix FFT of many signals at once.

Each lane of a vector holds another signal, so the butterflies need no shuffles, and the rounding of
one signal never depends on its neighbours. A task takes as many signals as there are lanes:

1. It copies them into scratch, where each point is a vector of real parts and one of imaginary.
2. It runs one pass of Stockham's algorithm for each factor of the length, between two buffers.
3. It copies the result out, scaled.

A real signal of even length is transformed as a complex one of half the length, whose points are
its pairs of elements. One more pass untangles that spectrum, or tangles it for a real result. The
passes use the exponent's negative sign, and the copies conjugate for the positive one. The length
is factored at run time, so one compile serves all.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from sotjit.backends.native.executable.planning import ceil_div, smallest
from sotjit.backends.native.kernels import packing
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.butterflies import Complex, butterfly
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Transform

_RADICES = (8, 4, 2, 3, 5)  # These have butterflies of their own, and are tried in this order.
_CYCLES_PER_POINT = 16  # For one vector of signals.


def _load(f: KernelBuilder, points: Pointer, index: Register | int) -> Complex:
    start = points + index * (2 * f.lanes)
    return Complex(start.load(f.lanes), (start + f.lanes).load(f.lanes))


def _store(f: KernelBuilder, points: Pointer, index: Register | int, point: Complex) -> None:
    start = points + index * (2 * f.lanes)
    start.store(point.real)
    (start + f.lanes).store(point.imag)


def _root(roots: Pointer, index: Register) -> tuple[Register, Register]:
    return roots[index * 2], roots[index * 2 + 1]


@kernel
def stockham_pass(f: KernelBuilder, radix: int) -> None:
    """One pass of the FFT.

    The source has `done` interleaved transforms of `radix * rest` points that are still to do.
    `spacing` rows of the roots are one such point's share of a turn.
    """
    source, target, roots = f.pointers(3)
    _, rest, done, spacing = f.integers(4)
    for j in f.range(0, rest):
        twiddles = [_root(roots, j * k * spacing) for k in range(1, radix)]
        for q in f.range(0, done):
            loaded = [_load(f, source, (j + rest * i) * done + q) for i in range(radix)]
            for k, point in enumerate(butterfly(loaded)):
                point = point.rotated(*twiddles[k - 1]) if k else point
                _store(f, target, (j * radix + k) * done + q, point)


@kernel
def odd_pass(f: KernelBuilder) -> None:
    """`stockham_pass` for any odd radix, with the odd butterfly as loops. It spoils its source."""
    source, target, roots = f.pointers(3)
    radix, rest, done, spacing = f.integers(4)
    apart, end = rest * done, radix // 2 + 1
    for first in f.range(0, apart):
        j, q = first // done, first % done
        for i in f.range(1, end):
            low, high = first + apart * i, first + apart * (radix - i)
            one, other = _load(f, source, low), _load(f, source, high)
            _store(f, source, low, one.plus(other))
            _store(f, source, high, one.minus(other).turned())
        for k in f.range(0, end):
            sums = [f.variable(f.vector_type, x) for x in (*_load(f, source, first), 0, 0)]
            at = f.variable(INT)
            for i in f.range(1, end):
                at.set((at + k < radix).select(at + k, at + k - radix))
                cosine, sine = _root(roots, at * (rest * spacing))
                terms = (_load(f, source, first + apart * n) for n in (i, radix - i))
                for total, x, factor in zip(sums, chain(*terms), (cosine, cosine, sine, sine)):
                    total.add_product(x, factor)
            even, odd = Complex(*sums[:2]), Complex(*sums[2:])
            # Bin 0 has no mirror image, and is just stored twice.
            for n, point in (
                (k, even.plus(odd)),
                (k.equals(0).select(k, radix - k), even.minus(odd)),
            ):
                twiddle = _root(roots, j * n * spacing)
                _store(f, target, (j * radix + n) * done + q, point.rotated(*twiddle))


@kernel
def untangle(f: KernelBuilder) -> None:
    """Turn the transform of a real signal's `half` pairs into its first `half + 1` bins."""
    (points, roots), (half,) = f.pointers(2), f.integers(1)
    real, imag = _load(f, points, 0)
    zero = f.constant(f.vector_type, 0)
    _store(f, points, 0, Complex(real + imag, zero))
    _store(f, points, half, Complex(real - imag, zero))
    for k in f.range(1, half // 2 + 1):
        low, high = _load(f, points, k), _load(f, points, half - k).conj()
        even, odd = low.plus(high), low.minus(high).turned().rotated(*_root(roots, k))
        _store(f, points, k, even.plus(odd).scaled(0.5))
        _store(f, points, half - k, even.minus(odd).scaled(0.5).conj())


@kernel
def tangle(f: KernelBuilder) -> None:
    """Turn `half + 1` bins into points whose transform has the real parts of theirs, in pairs."""
    (points, roots), (half,) = f.pointers(2), f.integers(1)
    first, last = _load(f, points, 0).real, _load(f, points, half).real
    _store(f, points, 0, Complex(first + last, first - last))
    for k in f.range(1, half // 2 + 1):
        low, high = _load(f, points, k), _load(f, points, half - k).conj()
        even, odd = low.plus(high), low.minus(high).turned().rotated(*_root(roots, k))
        _store(f, points, k, even.minus(odd).scaled(0.5))
        _store(f, points, half - k, even.plus(odd).scaled(0.5).conj())


@kernel
def copy_signals(f: KernelBuilder, out: bool) -> None:
    """Copy one plane of up to a vector of signals into scratch, or `out` of it.

    In scratch, an element's vector lies `apart` elements after the one before. Each is multiplied
    by the first of `factors`, or by the second if its position is above 0 and below `inner`.
    """
    (array, scratch, factors), (offsets,) = f.pointers(3), f.pointers(1, INT)
    signals, count, apart, inner = f.integers(4)
    outer_factor, inner_factor, stride = factors[0], factors[1], f["stride"]
    # Spare lanes repeat the last signal, so they store what it does.
    starts = [offsets[(signals - 1).at_most(lane)] for lane in range(f.lanes)]
    rows, run = [array + start for start in starts], packing.run_length(f)
    in_line = (f.vector(starts) - starts[0]).equals(f.constant(INT.vector(f.lanes), range(f.lanes)))

    def weighted(vector: Register, k: Register) -> Register:
        return vector * ((k > 0) & (k < inner)).select(inner_factor, outer_factor)

    def fetch(k: Register) -> Register:
        return weighted((scratch + k * apart).load(f.lanes), k)

    def put(k: Register, vector: Register) -> None:
        (scratch + k * apart).store(weighted(vector, k))

    for is_apart in f.either((in_line ^ 1).any()):
        if not is_apart:
            for k in f.range(0, count):
                place = rows[0] + k * stride
                place.store(fetch(k)) if out else put(k, place.load(f.lanes))
            continue
        whole = stride.equals(1).select(count & -run, 0)
        for k in f.range(0, whole, run):
            if out:
                vectors = [fetch(k + i) for i in range(run)]
                packing.store_transposed(f, [row + k for row in rows], 0, vectors)
            else:
                for i, vector in enumerate(packing.load_transposed(f, rows, k)):
                    put(k + i, vector)
        for k in f.range(whole, count):
            if out:
                vector = fetch(k)
                for lane, row in enumerate(rows):
                    row[k * stride] = vector[lane]
            else:
                put(k, f.vector([row[k * stride] for row in rows]))


def _passes(f: KernelBuilder, points: Register) -> Iterator[tuple[Register, Register, Register]]:
    """Write a loop over the factors of `points`, with each one's closure and cofactor."""
    left = f.variable(INT, points)
    with f.repeat(lambda: left > 1):
        radix, closure = f.variable(INT), f.variable(INT, f["any_radix"])
        for each in reversed(_RADICES):
            divides = (left % each).equals(0)
            radix.set(divides.select(each, radix))
            closure.set(divides.select(f[f"radix{each}"], closure))
        with f.when(radix.equals(0)):
            radix.set(7)
            with f.repeat(lambda: (left % radix).differs(0)):
                radix.set(radix + 2)
        left.set(left // radix)
        yield closure.get(), radix.get(), left.get()


@kernel
def transform_signals(f: KernelBuilder, sources: int, targets: int, power: float) -> None:
    """The task that transforms its share of the signals, from and to so many planes."""
    operands, scratch, task = f.stage()
    x, roots, out = f.operands(operands, 3)
    n, given, wanted, lanes = f["length"], f["given"], f["wanted"], f.lanes
    is_halved = (n & 1).equals(0) & (sources != targets)
    is_halved &= (wanted if sources == 1 else given) <= n // 2 + 1
    points = is_halved.select(n // 2, n)
    buffers = scratch, scratch + (points + 1) * (2 * lanes)
    size = n.cast("sitofp", f.element.element)
    scale = 1 / (size.intrinsic("sqrt") if power == 0.5 else size) if power else 1
    flip, factors = (
        f.constant(f.element, 0) - f["sign"].cast("sitofp", f.element.element),
        f.array(f.element, 2),
    )

    def copy(side: str, array: Pointer, buffer: Pointer, planes: int, first: Register) -> None:
        apart = is_halved.select(lanes, 2 * lanes) if planes == 1 else 2 * lanes
        inner = f["mirrored"] * ((n + 1) // 2) if planes == 2 else 0
        for plane in range(planes):
            factor = (flip if plane else f.constant(f.element, 1)) * (
                scale if side == "wanted" else 1
            )
            factors[0], factors[1] = factor, factor * 2
            f.invoke(
                f[f"copy_{side}"],
                *(array + f[f"{side}_plane"] * plane, buffer + plane * lanes, factors),
                *(f.table(f"{side}_signals") + first, f["signals"] - first, f[side], apart, inner),
            )

    groups = (f["signals"] + lanes - 1) // lanes
    for group in f.range(task * groups // f["tasks"], (task + 1) * groups // f["tasks"]):
        filled = given * 2 if sources == 2 else is_halved.select(given, 0)
        for k in f.range(filled, points * 2):
            (buffers[0] + k * lanes).store(f.constant(f.vector_type, 0))
        copy("given", x, buffers[0], sources, group * lanes)
        if targets == 1:
            with f.when(is_halved):
                f.invoke(f["tangle"], buffers[0], roots, points)
        source, target = (f.variable(each.value.type, each.value) for each in buffers)
        for closure, radix, rest in _passes(f, points):
            done, before, after = points // (radix * rest), source.get(), target.get()
            f.invoke(closure, before, after, roots, radix, rest, done, n // (radix * rest))
            source.set(after)
            target.set(before)
        result = Pointer(source.get(), f.element)
        if sources == 1:
            with f.when(is_halved):
                f.invoke(f["untangle"], result, roots, points)
        copy("wanted", out, result, targets, group * lanes)


@implements(prims.DFT)
def dft(
    vectors: Vectors, x: Strided, roots: Strided, out: Strided, *, attrs: Transform
) -> PlannedLaunch:
    plan = StagePlan(vectors, [x, roots, out])
    axis, length = attrs.axis, attrs.length
    given, wanted = (each.axes(1, axis).concat(each.axes(axis + 1)) for each in (x, out))
    groups = ceil_div(given.size, vectors.lanes)
    num_threads = smallest(plan.num_threads(groups * length * _CYCLES_PER_POINT), groups)
    tasks = smallest(num_tasks_for(num_threads), groups)
    body = transform_signals(
        vectors,
        hint(x.shape[0]),
        hint(out.shape[0]),
        attrs.power,
        **{f"radix{radix}": stockham_pass(vectors, radix) for radix in _RADICES},
        any_radix=odd_pass(vectors),
        tangle=tangle(vectors),
        untangle=untangle(vectors),
        copy_given=copy_signals(vectors, False, stride=x.strides[axis]),
        copy_wanted=copy_signals(vectors, True, stride=out.strides[axis]),
        given=x.shape[axis],
        given_plane=x.strides[0],
        given_signals=given.offsets(),
        wanted=out.shape[axis],
        wanted_plane=out.strides[0],
        wanted_signals=wanted.offsets(),
        length=length,
        sign=attrs.sign,
        mirrored=attrs.mirrored,
        signals=given.size,
        tasks=tasks,
    )
    plan.add(body, plan.operands, tasks, num_threads, 4 * (length + 1) * vectors.lanes)
    return plan.finish()
