"""The kernels of Cholesky factorisation, triangular solves and Gaussian elimination.

Each task copies a matrix into its scratch memory, with every row padded to whole vectors. It then
works on whole rows, so no operand needs a particular layout and no loop needs a mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table, Word
from sotjit.backends.native.executable.planning import ceil_div, round_up, smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size
from sotjit.prims.lowerings.linalg import CHOLESKY, DETERMINANT, SOLVE, SUBSTITUTE, Triangle

_PANEL = 4  # How many vectors are summed side by side, to hide the latency of each sum.


class _Matrix(NamedTuple):
    """A strided matrix, as a kernel addresses it."""

    start: Pointer
    down: Register
    across: Register | int

    def at(self, row: Register | int, column: Register | int = 0) -> Pointer:
        return self.start + (self.down * row + self.across * column)

    def from_column(self, column: Register) -> _Matrix:
        return self._replace(start=self.at(0, column))


def _fields(name: str, x: Strided, rows_reversed: bool, columns_reversed: bool) -> dict[str, Word]:
    """The fields of a descriptor from which `_matrices` finds the matrices of an operand."""
    (rows, columns), (down, across) = x.axes(-2)
    start = rows_reversed * (rows - 1) * down + columns_reversed * (columns - 1) * across
    return {
        f"{name}_starts": x.axes(0, -2).offsets(start),
        f"{name}_down": -down if rows_reversed else down,
        f"{name}_across": -across if columns_reversed else across,
    }


def _matrices(
    f: KernelBuilder, operands: Pointer, names: Sequence[str], index: Register
) -> list[_Matrix]:
    return [
        _Matrix(each + f.table(f"{name}_starts")[index], f[f"{name}_down"], f[f"{name}_across"])
        for name, each in zip(names, f.operands(operands, len(names)))
    ]


def _share(f: KernelBuilder, task: Register) -> Iterator[Register]:
    return f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"])


def _load(f: KernelBuilder, source: _Matrix, target: _Matrix, columns: Register) -> None:
    """Copy a matrix into the scratch memory, and pad its rows with zeros."""
    for row in f.range(0, f["order"]):
        for column in f.range(0, columns, f.lanes):
            vector = f.load_strided(
                source.at(row, column), f.coerce(source.across, INT), columns - column
            )
            target.at(row, column).store(vector)


def _store(f: KernelBuilder, source: _Matrix, target: _Matrix, columns: Register) -> None:
    for row in f.range(0, f["order"]):
        for contiguous in f.either(f.coerce(target.across, INT).equals(1)):
            if contiguous:
                for column, mask in f.vector_range(0, columns):
                    (target.at(row) + column).store(source.at(row, column).load(f.lanes), mask)
                continue
            for column in f.range(0, columns):
                target.at(row, column)[0] = source.at(row, column)[0]


def _subtract_earlier_rows(
    f: KernelBuilder, rows: _Matrix, row: Register, width: Register, weights: _Matrix
) -> None:
    """Subtract from one of the `rows` each earlier one k, times `weights[row, k]`."""
    wide = width - width % (_PANEL * f.lanes)
    for column in f.range(0, wide, _PANEL * f.lanes):
        columns = [column + k * f.lanes for k in range(_PANEL)]
        sums = [f.variable(f.vector_type) for _ in columns]
        for k in f.range(0, row):
            weight = weights.at(row, k)[0]
            for total, at in zip(sums, columns):
                total.set(rows.at(k, at).load(f.lanes).fma(weight, total))
        for total, at in zip(sums, columns):
            rows.at(row, at).store(rows.at(row, at).load(f.lanes) - total)
    for column in f.range(wide, width, f.lanes):
        sums = [f.variable(f.vector_type) for _ in range(_PANEL)]
        for copy, k in enumerate(f.range(0, row, unroll=_PANEL)):
            total = sums[copy % _PANEL]
            total.set(rows.at(k, column).load(f.lanes).fma(weights.at(row, k)[0], total))
        taken = sum(sums[1:], sums[0].get())
        rows.at(row, column).store(rows.at(row, column).load(f.lanes) - taken)


def _divide(f: KernelBuilder, row: Pointer, width: Register, divisor: Register) -> None:
    for column in f.range(0, width, f.lanes):
        (row + column).store((row + column).load(f.lanes) / divisor)


def _substitute(f: KernelBuilder, lower: _Matrix, x: _Matrix, width: Register, unit: bool) -> None:
    """Overwrite the right-hand sides `x` with the solutions of a lower triangular system."""
    for row in f.range(0, f["order"]):
        _subtract_earlier_rows(f, x, row, width, lower)
        if not unit:
            _divide(f, x.at(row), width, lower.at(row, row)[0])


@kernel
def substitute_panels(f: KernelBuilder, unit_diagonal: bool) -> None:
    """The task that solves lower triangular systems for some panels of right-hand sides."""
    operands, scratch, task = f.stage()
    for number in _share(f, task):
        a, b, out = _matrices(f, operands, ("a", "b", "out"), number // f["panels"])
        first = number % f["panels"] * f["pitch"]
        columns, x = (f["columns"] - first).at_most(f["pitch"]), _Matrix(scratch, f["pitch"], 1)
        _load(f, b.from_column(first), x, columns)
        _substitute(f, a, x, (columns + f.lanes - 1) & -f.lanes, unit_diagonal)
        _store(f, x, out.from_column(first), columns)


@kernel
def factorise(f: KernelBuilder) -> None:
    """The task that computes the upper Cholesky factors of some matrices, row by row."""
    operands, scratch, task = f.stage()
    order, u = f["order"], _Matrix(scratch, f["pitch"], 1)
    for number in _share(f, task):
        a, out = _matrices(f, operands, ("a", "out"), number)
        _load(f, a, u, order)
        for row in f.range(0, order):
            first = row & -f.lanes
            width = ((order + f.lanes - 1) & -f.lanes) - first
            transposed = _Matrix(scratch, f.constant(INT, 1), f["pitch"])
            _subtract_earlier_rows(f, u.from_column(first), row, width, transposed)
            pivot = u.at(row, row)[0]
            root = (pivot > 0).select(pivot.intrinsic("sqrt"), math.nan)
            head = u.at(row, first).load(f.lanes) / root
            head = f.first_lanes(row - first + 1, f.lanes).select(root, head)
            u.at(row, first).store(f.first_lanes(row - first, f.lanes).select(0, head))
            _divide(f, u.at(row, first + f.lanes), width - f.lanes, root)
            for column in f.range(0, first, f.lanes):
                u.at(row, column).store(f.constant(f.vector_type, 0))
        _store(f, u, out, order)


def _eliminate(f: KernelBuilder, a: _Matrix, width: Register) -> Register:
    """Make the square start of `a` upper triangular by partial pivoting. Returns its determinant.

    Multiply-adds are not fused, so that a small matrix has a zero pivot just when it has in Paddle.
    """
    order, determinant = f["order"], f.variable(f.element, 1)
    for step in f.range(0, order):
        best, size = f.variable(INT, step), f.variable(f.element, abs(a.at(step, step)[0]))
        for row in f.range(step + 1, order):
            other = abs(a.at(row, step)[0])
            best.set((other > size).select(row, best))
            size.set(size.at_least(other))
        pivot = a.at(best, step)[0]
        determinant.set(determinant * best.equals(step).select(pivot, -pivot))
        for column in f.range(step & -f.lanes, width, f.lanes):
            places = a.at(step, column), a.at(best, column)
            for place, vector in zip(places[::-1], [each.load(f.lanes) for each in places]):
                place.store(vector)
        divisor = pivot.equals(0).select(1, pivot)
        for row in f.range(step + 1, order):
            factor = a.at(row, step)[0] / divisor
            for column in f.range((step + 1) & -f.lanes, width, f.lanes):
                taken = a.at(step, column).load(f.lanes) * factor
                a.at(row, column).store(a.at(row, column).load(f.lanes) - taken)
    return determinant.get()


@kernel
def eliminate(f: KernelBuilder, solves: bool) -> None:
    """The task that finds the determinants of some matrices, or with `solves` their solutions."""
    operands, scratch, task = f.stage()
    order, rows = f["order"], _Matrix(scratch, f["pitch"], 1)
    beside = (order + f.lanes - 1) & -f.lanes
    for number in _share(f, task):
        if not solves:
            a, out = _matrices(f, operands, ("a", "out"), number)
            _load(f, a, rows, order)
            out.start[0] = _eliminate(f, rows, beside)
            continue
        a, b, out = _matrices(f, operands, ("a", "b", "out"), number)
        x, width = rows.from_column(beside), (f["columns"] + f.lanes - 1) & -f.lanes
        _load(f, a, rows, order)
        _load(f, b, x, f["columns"])
        _eliminate(f, rows, beside + width)
        lower = _Matrix(rows.at(order - 1, order - 1), -rows.down, -1)
        _substitute(f, lower, _Matrix(x.at(order - 1), -x.down, 1), width, unit=False)
        _store(f, x, out, f["columns"])


def _tasks(plan: StagePlan, count: Size, order: Size, pitch: Size) -> Size:
    """The tasks for `count` pieces of work, each on `order` rows of `pitch` elements."""
    cycles = count * order * (order + 40) * (pitch // plan.vectors.lanes) // 2
    return smallest(plan.num_threads(cycles), count)


@implements(SUBSTITUTE)
def substitute(
    vectors: Vectors, a: Strided, b: Strided, out: Strided, *, attrs: Triangle
) -> PlannedLaunch:
    """Plan triangular solves. An upper triangle is a lower one with both axes reversed."""
    plan, (order, columns) = StagePlan(vectors, [a, b, out]), b.shape[-2:]
    pitch = smallest(round_up(columns, vectors.lanes), _PANEL * vectors.lanes)
    panels = ceil_div(columns, _PANEL * vectors.lanes)
    tasks = _tasks(plan, count := a.axes(0, -2).size * panels, order, pitch)
    body = substitute_panels(
        vectors,
        attrs.unit_diagonal,
        **_fields("a", a, attrs.upper, attrs.upper),
        **_fields("b", b, attrs.upper, False),
        **_fields("out", out, attrs.upper, False),
        order=order,
        columns=columns,
        pitch=pitch,
        panels=panels,
        count=count,
        tasks=tasks,
    )
    plan.add(body, plan.operands, tasks, tasks, order * pitch)
    return plan.finish()


def _by_matrix(
    vectors: Vectors, write: Callable[..., Table], columns: Size, *variant: bool, **layouts: Strided
) -> PlannedLaunch:
    """Plan a kernel that holds one whole matrix at a time, and `columns` more beside it."""
    plan = StagePlan(vectors, list(layouts.values()))
    order, count = layouts["a"].shape[-1], layouts["a"].axes(0, -2).size
    pitch = vectors.padded_stride(round_up(order, vectors.lanes) + columns)
    tasks = _tasks(plan, count, order, pitch)
    fields: dict[str, Word] = {"order": order, "columns": columns, "pitch": pitch, "count": count}
    for name, layout in layouts.items():
        fields |= _fields(name, layout, False, False)
    body = write(vectors, *variant, tasks=tasks, **fields)
    plan.add(body, plan.operands, tasks, tasks, order * pitch)
    return plan.finish()


@implements(CHOLESKY)
def cholesky(vectors: Vectors, a: Strided, out: Strided, *, attrs: Triangle) -> PlannedLaunch:
    """Plan Cholesky factorisations. A lower factor is the upper one of the transposed matrix."""
    if not attrs.upper:
        a, out = (x.permute(*range(len(x.shape) - 2), -1, -2) for x in (a, out))
    return _by_matrix(vectors, factorise, 0, a=a, out=out)


@implements(SOLVE)
def solve(vectors: Vectors, a: Strided, b: Strided, out: Strided) -> PlannedLaunch:
    return _by_matrix(vectors, eliminate, b.shape[-1], True, a=a, b=b, out=out)


@implements(DETERMINANT)
def determinant(vectors: Vectors, a: Strided, out: Strided) -> PlannedLaunch:
    return _by_matrix(vectors, eliminate, 0, False, a=a, out=out)
