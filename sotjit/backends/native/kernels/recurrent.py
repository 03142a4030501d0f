"""A whole recurrent layer, or its gradient, as one launch.

The inputs' terms of the gates are computed beforehand for all time steps. What is left for each
time step is a GEMM of the hidden state with the weight, and then the pointwise formulas of `cells`.
The comments on `RECUR` and `RECUR_GRAD` in `prims/primitives.py` describe the operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    any_of,
    at_most,
    less,
    smallest,
)
from sotjit.backends.native.kernels import cells, gemm, gemm_stages
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.matmul import gemm_of, writable_rows
from sotjit.backends.native.kernels.packed import add_packed_gemm
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import Shapes, dims, implements
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.graph.sizes import Size
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Cell, PackedCell
from sotjit.prims.primitives import Primitive

# Prepares for a product of these arrays, and gives the function that adds its stages.
GemmPlanner: TypeAlias = Callable[
    [StagePlan, tuple[ArrayRef, ArrayRef, ArrayRef]], Callable[[], None]
]

_CELL_CYCLES = 20  # For each vector of a gate.
_WORTH_PACKING = 16  # Rows, in all the loop's products together.


class _Vector(NamedTuple):
    """One vector's position in each part of a cell's array, such as in each of its four gates."""

    f: KernelBuilder
    start: Pointer
    stride: Register
    room: Register | None  # The elements that are left in the row, if they are less than a vector.

    def load(self, count: int) -> list[Register]:
        lanes = self.f.lanes
        mask = None if self.room is None else self.f.first_lanes(self.room, lanes)
        return [(self.start + k * self.stride).load(lanes, mask) for k in range(count)]

    def store(self, values: Sequence[Register]) -> None:
        places = [self.start + k * self.stride for k in range(len(values))]
        if self.room is not None:
            self.f.store_first(places, values, self.room)
            return
        for place, value in zip(places, values):
            place.store(value)


def _vectors(
    f: KernelBuilder, count: int, masks: int
) -> Iterator[tuple[list[_Vector], list[Register]]]:
    """Write the loops over a task's batch rows and hidden units.

    It yields a `_Vector` for each of the first `count` operands, and the row's value of each mask.
    """
    operands, _, task = f.stage()
    arrays, table = f.operands(operands, count + masks), f.table("strides")
    strides = [(table[2 * k], table[2 * k + 1]) for k in range(len(arrays))]
    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        starts = [x + row * down for x, (_, down) in zip(arrays, strides)]
        starts, active = starts[:count], [mask[0] for mask in starts[count:]]
        for at, tail in f.vector_range(0, f["hidden"]):
            room = None if tail is None else f["hidden"] - at
            yield [_Vector(f, x + at, part, room) for x, (part, _) in zip(starts, strides)], active


@kernel
def cells_forward(f: KernelBuilder, cell: Cell, planes: int, masked: bool) -> None:
    """The task that applies a cell to some batch rows for one time step.

    It updates the carried state, and records the first `planes` of the cell's outputs.
    """
    for (input_terms, hidden_terms, bias, carried, after), active in _vectors(f, 5, masked):
        terms = [x + y for x, y in zip(hidden_terms.load(cell.gates), bias.load(cell.gates))]
        state = carried.load(cell.states)
        outputs = [*cells.RULES[cell.mode].forward(input_terms.load(cell.gates), terms, state)]
        for mask in active:
            outputs[: cell.states] = [x * mask + old * (1 - mask) for x, old in zip(outputs, state)]
        carried.store(outputs[: cell.states])
        after.store(outputs[:planes])


@kernel
def cells_backward(f: KernelBuilder, cell: Cell, masked: bool) -> None:
    """The task that takes the gradient back through a cell for some batch rows and one time step.

    `carried` holds the gradient of the next state. It is left with that of this state, except for
    the term that goes through the weight, which the following GEMM adds.
    """
    for (out, carried, given, before, after), active in _vectors(f, 5, 2 * masked):
        gs = carried.load(cell.states)
        # Only the hidden state is an output.
        totals = [*given.load(1), f.constant(f.vector_type, 0)]
        state, outputs = before.load(cell.states), after.load(cell.states + cell.residuals)
        if active:
            state[0] *= active[0]  # Paddle reads the output before, which is zero in the padding.
            totals = [total + g * (1 - active[1]) for total, g in zip(totals, gs)]
            gs = [g * active[1] for g in gs]
        gate_grads, direct = cells.RULES[cell.mode].backward(gs, state, outputs)
        out.store(gate_grads)
        carried.store([total + g for total, g in zip(totals, direct)])


def _add_cells(plan: StagePlan, body: Callable[..., Table], arrays: Sequence[ArrayRef]) -> None:
    """Add a stage of cell tasks. Each array has the axes (part, batch row, hidden unit)."""
    first = arrays[0].layout
    _, rows, hidden = first.shape
    num_threads = smallest(plan.num_threads(first.size * _CELL_CYCLES // plan.vectors.lanes), rows)
    strides = Table(n for x in arrays for n in x.layout.strides[:2])
    plan.add(
        body(strides=strides, rows=rows, tasks=num_threads, hidden=hidden),
        arrays,
        num_threads,
        num_threads,
    )


def _in_rows(plan: StagePlan, array: ArrayRef) -> ArrayRef:
    """The array, copied if its last axis is not contiguous."""
    return plan.readable(
        array, array.layout.axes(-1).flat_stride == 1, Strided.dense(array.layout.shape)
    )


def _in_parts(array: ArrayRef, count: int) -> ArrayRef:
    """View a matrix as (part, row, column), by cutting each row into `count` equal parts.

    A vector counts as one row, which serves for all.
    """
    rows, width = (1, *array.layout.shape)[-2:]
    down = array.layout.broadcast((rows, width)).strides[0]
    return array.view(Strided((count, rows, width // count), (width // count, down, 1)))


def _plan_float_gemm(
    plan: StagePlan, arrays: tuple[ArrayRef, ArrayRef, ArrayRef], packs: bool, accumulate: bool
) -> Callable[[], None]:
    (a, b, c), panel = arrays, None
    product = gemm_of(a.layout, b.layout, c.layout)
    if packs:
        b, panel = gemm_stages.pack_b(plan, b, product, frozen=False)
    blocked, cycles = gemm.blocked(plan.vectors, product, panel=panel), product.cycles(plan.vectors)
    return lambda: gemm_stages.add_gemm_stage(
        plan, (a, b, c), product, blocked, cycles, not packs, accumulate=accumulate
    )


def _packed_if_it_pays(
    plan_with: Callable[[GemmPlanner], PlannedLaunch],
    iterations: Size,
    rows: Size,
    is_cached: Condition,
    accumulate: bool,
) -> PlannedLaunch:
    """Plan the loop with its weight packed beforehand or read in place, whichever is faster.

    Packing needs enough rows in all to repay it. For one or two rows at a time it gains only if the
    weight stays in the cache.
    """
    is_quicker = any_of(less(2, rows), is_cached)
    return select_launch(
        all_of(less(1, iterations), at_most(_WORTH_PACKING, iterations * rows), is_quicker),
        lambda _: plan_with(functools.partial(_plan_float_gemm, packs=True, accumulate=accumulate)),
        lambda _: plan_with(
            functools.partial(_plan_float_gemm, packs=False, accumulate=accumulate)
        ),
    )


def _forward(
    vectors: Vectors, layouts: Sequence[Strided], cell: Cell, plan_gemm: GemmPlanner
) -> PlannedLaunch:
    plan = StagePlan(vectors, layouts)
    input_terms, weight, bias, first, first_terms, out, *masks = plan.operands
    input_terms, bias, first_terms = (_in_rows(plan, x) for x in (input_terms, bias, first_terms))
    time_steps, planes = input_terms.layout.shape[0], out.layout.shape[0]
    body = functools.partial(cells_forward, vectors, cell, planes, bool(masks))
    with writable_rows(plan, out) as history:
        carried, kept = (
            history.at(0, 0).part(0, time_steps, cell.states),
            smallest(planes, cell.states),
        )

        def add_cells(time: int, hidden_terms: ArrayRef) -> None:
            terms = [
                _in_parts(x, cell.gates) for x in (input_terms.at(0, time, 1), hidden_terms, bias)
            ]
            active = [_in_parts(x.at(0, time + 1, 1), 1) for x in masks]
            _add_cells(plan, body, [*terms, carried, history.at(1, time + 1, 1), *active])

        plan.copy(first, carried)
        plan.copy(first.part(0, 0, kept), history.at(1, 0).part(0, 0, kept))
        add_cells(0, first_terms)
        if time_steps != 1:
            terms = plan.temporary(Strided.dense(first_terms.layout.shape))
            add_gemm = plan_gemm(plan, (carried.at(0, 0), weight, terms))
            with plan.loop(time_steps - 1):
                add_gemm()
                add_cells(1, terms)
    return plan.finish()


def _backward(
    vectors: Vectors, layouts: Sequence[Strided], cell: Cell, plan_gemm: GemmPlanner
) -> PlannedLaunch:
    plan = StagePlan(vectors, layouts)
    g, weight, history, out, *masks = plan.operands
    g, history = _in_rows(plan, g), _in_rows(plan, history)
    time_steps, hidden = out.layout.shape[0] - 1, g.layout.shape[-1]
    body = functools.partial(cells_backward, vectors, cell, bool(masks))
    with writable_rows(plan, out) as found:
        carried = _in_parts(found.at(0, 0).part(1, 0, cell.states * hidden), cell.states)

        def add_cells(time: Size) -> None:
            gate_grads = _in_parts(found.at(0, time, -1), cell.gate_gradients)
            given = _in_parts(g.at(0, time - 1, -1), 1)
            states = [history.at(1, at, -1) for at in (time - 1, time)]
            active = [_in_parts(x.at(0, at, -1), 1) for x in masks for at in (time - 1, time)]
            _add_cells(plan, body, [gate_grads, carried, given, *states, *active])

        plan.copy(g.part(0, time_steps, cell.states), carried)
        add_cells(time_steps)
        if time_steps != 1:
            start, width = (cell.gate_gradients - cell.gates) * hidden, cell.gates * hidden
            gate_grads = found.at(0, time_steps, -1).part(1, start, width)
            add_gemm = plan_gemm(plan, (gate_grads, weight, carried.at(0, 0)))
            with plan.loop(time_steps - 1):
                add_gemm()
                add_cells(time_steps - 1)
    return plan.finish()


def _is_cached(vectors: Vectors, weight: Strided) -> Condition:
    return at_most(weight.size * vectors.itemsize, vectors.tuning.recurrent_weight_bytes)


def _label(prim: Primitive, attrs: Cell | PackedCell, args: Shapes, result: Sequence[Size]) -> str:
    cell = attrs if isinstance(attrs, Cell) else attrs.cell
    return f"{prim} of {cell.mode} over {dims(args[0])}"


@implements(prims.RECUR, _label)
def recur(vectors: Vectors, *layouts: Strided, attrs: Cell) -> PlannedLaunch:
    """Plan all time steps of a recurrent layer."""
    (time_steps, rows, _), is_cached = layouts[0].shape, _is_cached(vectors, layouts[1])
    plan_with = functools.partial(_forward, vectors, layouts, attrs)
    return _packed_if_it_pays(plan_with, time_steps - 1, rows, is_cached, accumulate=False)


@implements(prims.PACKED_RECUR, _label)
def packed_recur(vectors: Vectors, *layouts: Strided, attrs: PackedCell) -> PlannedLaunch:
    """Plan all time steps of a recurrent layer whose weight was made by `pack`."""

    def plan_gemm(
        plan: StagePlan, arrays: tuple[ArrayRef, ArrayRef, ArrayRef]
    ) -> Callable[[], None]:
        return lambda: add_packed_gemm(plan, arrays, attrs.packed)

    return _forward(vectors, layouts, attrs.cell, plan_gemm)


@implements(prims.RECUR_GRAD, _label)
def recur_grad(vectors: Vectors, *layouts: Strided, attrs: Cell) -> PlannedLaunch:
    """Plan the backward pass through all time steps of a recurrent layer."""
    _, weight, _, out, *_ = layouts
    (times, rows, _), is_cached = out.shape, _is_cached(vectors, weight)
    plan_with = functools.partial(_backward, vectors, layouts, attrs)
    return _packed_if_it_pays(plan_with, times - 2, rows, is_cached, accumulate=True)
