"""The loop of a recurrent layer, and its gradient's: cells, with a product between each two."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.executable.planning import all_of, any_of, at_most, less, smallest
from sotjit.backends.native.kernels import cells, gemm
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.matmul import product_of, writable_rows
from sotjit.backends.native.kernels.packed import add_packed_product
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, either
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.graph.sizes import Size
from sotjit.prims.attributes import Cell, Packed

# Prepares for a product of these arrays, and gives the function that adds its stages.
Multiplier: TypeAlias = Callable[
    [StagePlan, tuple[ArrayRef, ArrayRef, ArrayRef]], Callable[[], None]
]

_CELL_CYCLES = 20  # For each vector of a gate.
_WORTH_PACKING = 16  # Rows, in all the loop's products together.
_CACHED_BYTES = 2 * gemm.BLOCK_BYTES


class _Vector(NamedTuple):
    """The same few elements of each part of one of a cell's arrays."""

    f: Kernel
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


def _vectors(f: Kernel, count: int, masks: int) -> Iterator[tuple[list[_Vector], list[Register]]]:
    """Loop over a task's rows. It gives a vector of each array, and the row's masks."""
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
def advance_cells(f: Kernel, cell: Cell, planes: int, masked: bool) -> None:
    for (by_input, by_state, bias, carried, after), active in _vectors(f, 5, masked):
        terms = [x + y for x, y in zip(by_state.load(cell.gates), bias.load(cell.gates))]
        state = carried.load(cell.states)
        made = [*cells.RULES[cell.mode].forward(by_input.load(cell.gates), terms, state)]
        for mask in active:
            made[: cell.states] = [x * mask + old * (1 - mask) for x, old in zip(made, state)]
        carried.store(made[: cell.states])
        after.store(made[:planes])


@kernel
def reverse_cells(f: Kernel, cell: Cell, masked: bool) -> None:
    """`carried` has the next state's gradient, and gets all but the product for this state's."""
    for (out, carried, given, before, after), active in _vectors(f, 5, 2 * masked):
        gs = carried.load(cell.states)
        totals = [*given.load(1), f.constant(f.wide, 0)]  # Only the hidden state is an output.
        state, made = before.load(cell.states), after.load(cell.states + cell.notes)
        if active:
            state[0] *= active[0]  # Paddle reads the output before, which is zero in the padding.
            totals = [total + g * (1 - active[1]) for total, g in zip(totals, gs)]
            gs = [g * active[1] for g in gs]
        slopes, direct = cells.RULES[cell.mode].backward(gs, state, made)
        out.store(slopes)
        carried.store([total + g for total, g in zip(totals, direct)])


def _add_cells(plan: StagePlan, body: Callable[..., Table], arrays: Sequence[ArrayRef]) -> None:
    """The arrays' axes are parts, rows and adjacent elements."""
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
    return plan.readable(array, array.layout.axes(-1).step == 1, Strided.dense(array.layout.shape))


def _in_parts(array: ArrayRef, count: int) -> ArrayRef:
    """A matrix, or one row for all, as so many parts that lie end to end in each row."""
    rows, width = (1, *array.layout.shape)[-2:]
    down = array.layout.broadcast((rows, width)).strides[0]
    return array.view(Strided((count, rows, width // count), (width // count, down, 1)))


def _plain(
    plan: StagePlan, arrays: tuple[ArrayRef, ArrayRef, ArrayRef], packs: bool, accumulate: bool
) -> Callable[[], None]:
    (a, b, c), panel = arrays, None
    product = product_of(a.layout, b.layout, c.layout)
    if packs:
        b, panel = gemm.in_panels(plan, b, product, frozen=False)
    blocked, cycles = gemm.blocked(plan.vectors, product, panel=panel), product.cycles(plan.vectors)
    return lambda: gemm.add_blocked(
        plan, (a, b, c), product, blocked, cycles, not packs, accumulate=accumulate
    )


def _packed_if_it_pays(
    step: Callable[[Multiplier], PlannedLaunch],
    turns: Size,
    rows: Size,
    nbytes: Size,
    accumulate: bool,
) -> PlannedLaunch:
    """For a row or two, a weight that is not in the cache is read as quickly in place."""
    is_quicker = any_of(less(2, rows), at_most(nbytes, _CACHED_BYTES))
    return either(
        all_of(less(1, turns), at_most(_WORTH_PACKING, turns * rows), is_quicker),
        lambda _: step(functools.partial(_plain, packs=True, accumulate=accumulate)),
        lambda _: step(functools.partial(_plain, packs=False, accumulate=accumulate)),
    )


def _forward(
    vectors: Vectors, layouts: Sequence[Strided], cell: Cell, multiplier: Multiplier
) -> PlannedLaunch:
    plan = StagePlan(vectors, layouts)
    by_input, weight, bias, first, first_terms, *masks, out = plan.operands
    by_input, bias, first_terms = (_in_rows(plan, x) for x in (by_input, bias, first_terms))
    steps, planes = by_input.layout.shape[0], out.layout.shape[0]
    body = functools.partial(advance_cells, vectors, cell, planes, bool(masks))
    with writable_rows(plan, out) as history:
        carried, kept = history.at(0, 0).part(0, steps, cell.states), smallest(planes, cell.states)

        def add_cells(time: int, by_state: ArrayRef) -> None:
            terms = [_in_parts(x, cell.gates) for x in (by_input.at(0, time, 1), by_state, bias)]
            active = [_in_parts(x.at(0, time + 1, 1), 1) for x in masks]
            _add_cells(plan, body, [*terms, carried, history.at(1, time + 1, 1), *active])

        plan.copy(first, carried)
        plan.copy(first.part(0, 0, kept), history.at(1, 0).part(0, 0, kept))
        add_cells(0, first_terms)
        if steps != 1:
            terms = plan.temporary(Strided.dense(first_terms.layout.shape))
            add_product = multiplier(plan, (carried.at(0, 0), weight, terms))
            with plan.loop(steps - 1):
                add_product()
                add_cells(1, terms)
    return plan.step()


def _backward(
    vectors: Vectors, layouts: Sequence[Strided], cell: Cell, multiplier: Multiplier
) -> PlannedLaunch:
    plan = StagePlan(vectors, layouts)
    g, weight, history, *masks, out = plan.operands
    g, history = _in_rows(plan, g), _in_rows(plan, history)
    steps, hidden = out.layout.shape[0] - 1, g.layout.shape[-1]
    body = functools.partial(reverse_cells, vectors, cell, bool(masks))
    with writable_rows(plan, out) as found:
        carried = _in_parts(found.at(0, 0).part(1, 0, cell.states * hidden), cell.states)

        def add_cells(time: Size) -> None:
            slopes = _in_parts(found.at(0, time, -1), cell.slopes)
            given = _in_parts(g.at(0, time - 1, -1), 1)
            states = [history.at(1, at, -1) for at in (time - 1, time)]
            active = [_in_parts(x.at(0, at, -1), 1) for x in masks for at in (time - 1, time)]
            _add_cells(plan, body, [slopes, carried, given, *states, *active])

        plan.copy(g.part(0, steps, cell.states), carried)
        add_cells(steps)
        if steps != 1:
            start, width = (cell.slopes - cell.gates) * hidden, cell.gates * hidden
            slopes = found.at(0, steps, -1).part(1, start, width)
            add_product = multiplier(plan, (slopes, weight, carried.at(0, 0)))
            with plan.loop(steps - 1):
                add_product()
                add_cells(steps - 1)
    return plan.step()


def recur(vectors: Vectors, *layouts: Strided, cell: Cell) -> PlannedLaunch:
    """The layouts are those of the primitive's arguments and result, here and below."""
    (steps, rows, _), nbytes = layouts[0].shape, layouts[1].size * vectors.itemsize
    step = functools.partial(_forward, vectors, layouts, cell)
    return _packed_if_it_pays(step, steps - 1, rows, nbytes, accumulate=False)


def packed_recur(vectors: Vectors, *layouts: Strided, cell: Cell, packed: Packed) -> PlannedLaunch:
    def multiplier(
        plan: StagePlan, arrays: tuple[ArrayRef, ArrayRef, ArrayRef]
    ) -> Callable[[], None]:
        return lambda: add_packed_product(plan, arrays, packed)

    return _forward(vectors, layouts, cell, multiplier)


def recur_grad(vectors: Vectors, *layouts: Strided, cell: Cell) -> PlannedLaunch:
    (times, rows, _), nbytes = layouts[-1].shape, layouts[1].size * vectors.itemsize
    step = functools.partial(_backward, vectors, layouts, cell)
    return _packed_if_it_pays(step, times - 2, rows, nbytes, accumulate=True)
