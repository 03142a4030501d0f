"""`Loop`, a loop nest over strided operands, and the builder that makes one from fused values."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sotjit.backends.native.schedule import layout
from sotjit.backends.native.schedule.layout import Access, Buffer, Index
from sotjit.graph.dtypes import FLOATS, ITEM_SIZES
from sotjit.graph.sizes import Size, hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Ramp
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.primitives import Kind

_MANY_ELEMENTS = 2**12
_SHORT_ROW = 16  # Elements.


class LoopOp(NamedTuple):
    """One instruction of a loop's body. `args` are the positions of earlier instructions.

    `op` is the name of a pointwise primitive, "const", "load" or "iota". The last two read an
    operand. A load with an argument adds that many elements to its address, as a gather does.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None  # The operand's number, or a constant's `repr`.


class Store(NamedTuple):
    """A write of one instruction's value to one of a loop's operands, in each iteration."""

    operand: int
    value: int
    combine: str | None = None  # The primitive that joins values stored to the same place.
    shift: int | None = None  # An instruction that gives elements to add to the address.
    uninitialised: bool = False  # The place holds nothing yet to combine with.


@dataclass(eq=False)
class Loop:
    """A loop nest that evaluates `body` and does `stores` for each index within `extents`.

    `extents` and the operands' strides go from the outermost axis to the innermost.
    """

    extents: list[Size]
    operands: list[Access]
    body: list[LoopOp]
    stores: list[Store]
    setup: list[Loop] = field(default_factory=list)  # These give reductions their first value.

    @property
    def count(self) -> int:
        return math.prod(map(hint, self.extents))

    @property
    def written(self) -> list[Buffer]:
        return [buffer for store in self.stores if (buffer := self.operands[store.operand].buffer)]

    @property
    def buffers(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands if operand.buffer]

    @property
    def transposed(self) -> list[int]:
        """The positions of the operands that are contiguous along the loop's next to last axis."""
        ends = (each.strides[-2:] for each in self.operands)
        return [k for k, end in enumerate(ends) if end[0] == 1 and end[-1] not in (0, 1)]

    @property
    def blocked(self) -> bool:
        """Whether to run the last two axes in square blocks, which suits a transposed operand."""
        return bool(self.transposed) and not any(store.uninitialised for store in self.stores)

    @property
    def copies(self) -> bool:
        """Whether the loop only copies contiguous rows from one buffer to another."""
        moves = [each.op for each in self.body] == ["load"] and not self.stores[0].combine
        is_dense = all(each.strides[-1] == 1 for each in self.operands)
        return moves and is_dense and len(set(self.buffers)) == len(self.operands) == 2

    @property
    def is_periodic(self) -> bool:
        """Whether it has many rows, and each operand is dense or the same in all of them."""
        columns, ends = self.extents[-1], [each.strides[-2:] for each in self.operands]
        return (
            len(self.extents) > 1
            and isinstance(columns, int)
            and hint(self.extents[-2]) * columns >= _MANY_ELEMENTS
            and not self.indirect
            and all(end in ((columns, 1), (0, 1), (0, 0)) for end in ends)
            and all(
                ends[x.operand] == (columns, 1) or (x.combine and ends[x.operand] == (0, 1))
                for x in self.stores
            )
            and all(ends[each.attr] == (0, 0) for each in self.body if each.op == "iota")
        )

    @property
    def indirect(self) -> set[int]:
        """The positions of the operands whose addresses depend on data, as in a gather."""
        loads = {each.attr for each in self.body if each.op == "load" and each.args}
        return loads | {store.operand for store in self.stores if store.shift is not None}

    def moved(self, replacements: Mapping[Buffer, Buffer]) -> Loop:
        return replace(self, operands=[operand.moved(replacements) for operand in self.operands])


def identity_element(combine: str, dtype: str) -> float:
    """The number that a reduction with the primitive `combine` starts from, such as 0 for "add"."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    limit = math.inf if dtype in FLOATS else 2 ** (8 * ITEM_SIZES[dtype] - 1)
    low, high = (0, 1) if dtype == "bool" else (-limit, limit - 1)
    return high if combine == "minimum" else low


def fill(buffer: Buffer, number: float) -> Loop:
    body = [LoopOp("const", buffer.dtype, (), repr(number))]
    return Loop([buffer.size], [Access(buffer, 0, (1,))], body, [Store(0, 0)])


def _has_small_blocks(extents: Sequence[Size]) -> bool:
    """Whether there are many blocks of a few short rows, as in multi-head messages on edges."""
    blocks, rows, columns = map(hint, extents[-3:])
    return rows <= 16 < blocks // 4 and 8 <= columns <= 64


def _arranged(
    extents: Sequence[Size], strides: Sequence[Sequence[Size]], indirect: bool
) -> list[int]:
    """An order for a loop's axes, in which the two innermost vectorise and use the cache well.

    `strides[axis]` has each operand's stride along that axis. An `indirect` loop gathers or
    scatters.
    """
    nest = list(range(len(extents)))
    if indirect and len(nest) == 2:  # Swapped, it would resolve each index once for each column.
        return nest
    if indirect and len(nest) > 2 and _has_small_blocks(extents):
        nest[-3:-1] = nest[-2], nest[-3]  # Otherwise each call of the loop's code does one block.
    elif (
        len(nest) > 1 and isinstance(extents[-1], int) and extents[-1] < 6 < hint(extents[-2]) // 4
    ):
        nest[-2:] = nest[-1], nest[-2]  # Vectors would be mostly empty.
    elif len(nest) > 2:
        across = [k for k, stride in enumerate(strides[-1]) if stride not in (0, 1)]
        # A transposed operand reuses its cache lines if its own last axis comes next to last.
        if own := [axis for k in across for axis in nest if strides[axis][k] == 1]:
            nest.insert(-1, nest.pop(own[0]))
            # Some operand must be transposed either way, so the long axis may as well fill vectors.
            is_short = isinstance(extents[-1], int) and extents[-1] < _SHORT_ROW
            if is_short and not indirect and hint(extents[own[0]]) >= 8 * _SHORT_ROW:
                nest[-2:] = nest[-1], nest[-2]
    return nest


class LoopBuilder:
    """Builds one `Loop` over `shape`, with each unstored value inlined into those that read it.

    A value in `storage` is loaded, unless it is `local`, which means that this very loop computes
    it.
    """

    def __init__(
        self, shape: ExprShape, storage: Mapping[Expr, Access], local: Container[Expr] = ()
    ) -> None:
        self.shape, self.storage, self.local = shape, storage, local
        self.index = layout.identity(shape)
        self.operands: list[Access] = []
        self.body: dict[LoopOp, int] = {}
        self.stores: list[Store] = []
        self._loaded: dict[Access, int] = {}
        self._done: dict[tuple[Expr, Index], int] = {}

    def _add(self, op: str, dtype: str, *args: int, attr: Any = None) -> int:
        return self.body.setdefault(LoopOp(op, dtype, args, attr), len(self.body))

    def _operand(self, access: Access) -> int:
        if access not in self._loaded or access.buffer is None:  # Equal sizes are a coincidence.
            self._loaded[access] = len(self.operands)
            self.operands.append(access)
        return self._loaded[access]

    def _number(self, number: Size) -> int:
        access = Access(None, number, (0,) * len(self.shape))
        return self._add("iota", "int64", attr=self._operand(access))

    def _shift(self, position: int, length: Size, stride: Size) -> int:
        position = self._add("maximum", "int64", position, self._add("const", "int64", attr="0"))
        position = self._add("minimum", "int64", position, self._number(length - 1))
        return self._add("mul", "int64", position, self._number(stride))

    def compute(self, value: Expr, index: Index) -> int:
        if (value, index) not in self._done:
            self._done[value, index] = self._compute(value, index)
        return self._done[value, index]

    def _compute(self, value: Expr, index: Index) -> int:
        rank, dtype = len(self.shape), value.dtype
        if value in self.storage and value not in self.local:
            return self._add("load", dtype, attr=self._operand(self.storage[value].at(index, rank)))
        if value.kind is Kind.VIEW:
            return self.compute(value.args[0], layout.through(value, index, rank))
        if value.prim is prims.CONST:
            return self._add("const", dtype, attr=repr(value.number))
        if value.prim is prims.IOTA:
            return self._add(
                "iota",
                dtype,
                attr=self._operand(Access(None, *value.attrs_as(Ramp)).at(index, rank)),
            )
        if value.prim is prims.GATHER:
            (table, position), axis = value.args, value.attrs_as(Axis).axis
            place = layout.locate(table, self.storage)
            shift = self._shift(
                self.compute(position, index), table.shape[axis], place.strides[axis]
            )
            place = place._replace(strides=p.resized(place.strides, axis, 0)).at(index, rank)
            return self._add("load", dtype, shift, attr=self._operand(place))
        args = [self.compute(arg, index) for arg in value.args]
        return args[0] if value.prim is prims.COPY else self._add(value.prim.name, dtype, *args)

    def store(
        self, value: Expr, place: Access, combine: str | None = None, uninitialised: bool = False
    ) -> None:
        result = self.compute(value, self.index)
        self.stores.append(Store(len(self.operands), result, combine, None, uninitialised))
        self.operands.append(place.at(self.index, len(self.shape)))

    def scatter(
        self,
        value: Expr,
        place: Access,
        position: Expr,
        axis: int,
        length: Size,
        combine: str | None,
    ) -> None:
        shift = self._shift(self.compute(position, self.index), length, place.strides[axis])
        self.store(value, place._replace(strides=p.resized(place.strides, axis, 0)), combine)
        self.stores[-1] = self.stores[-1]._replace(shift=shift)

    def finish(self, order: Sequence[int]) -> Loop:
        """The finished loop, with its axes nested in `order`.

        Neighbouring axes become one if they are contiguous with each other in every operand.
        """
        extents: list[Size] = []
        columns: list[list[Size]] = []
        for axis in order:
            extent, column = self.shape[axis], [each.strides[axis] for each in self.operands]
            if columns and all(a == (b and b * extent) for a, b in zip(columns[-1], column)):
                extents[-1], columns[-1] = extents[-1] * extent, column
            else:
                extents.append(extent)
                columns.append(column)
        as_given = [each._replace(strides=row) for each, row in zip(self.operands, zip(*columns))]
        draft, nest = Loop(extents, as_given, list(self.body), self.stores), [*range(len(extents))]
        if not (extents and draft.is_periodic):
            nest = _arranged(extents, columns, bool(draft.indirect))
        extents, columns = [extents[axis] for axis in nest], [columns[axis] for axis in nest]
        rows = zip(*columns) if columns else [(1,)] * len(self.operands)
        operands = [each._replace(strides=row) for each, row in zip(self.operands, rows)]
        loop = Loop(extents or [1], operands, list(self.body), [])
        for store in self.stores:
            buffer, _, strides = operands[store.operand]
            # Where several rows add to one place, that must be initialised first.
            if store.uninitialised and 0 in (strides[:-1] or strides):
                assert buffer and store.combine
                loop.setup.append(fill(buffer, identity_element(store.combine, buffer.dtype)))
                store = store._replace(uninitialised=False)
            loop.stores.append(store)
        return loop
