"""The kernel of `argsort` and `topk`.

Paddle calls the `sort`, `nth_element` and `partial_sort` of GCC's C++ library, which leave equal
elements in an order that depends on every move. So these are the same algorithms, move for move:
introsort, introselect and heap selection.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from sotjit.backends.native.executable.planning import less, select, smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.kernels.tasks import num_threads_for
from sotjit.backends.native.llvm.arithmetic import ELEMENTS
from sotjit.backends.native.llvm.irbuilder import (
    INT,
    FunctionBuilder,
    Pointer,
    Register,
    Type,
    Variable,
)
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Ordering, SortMethod

ItemIndex: TypeAlias = "Register | int"
SortItem: TypeAlias = Register  # A vector of two: an element's key, and its position in the row.

_SHORT_SORT, _SHORT_SELECTION = 16, 3  # Ranges up to these lengths are left to insertion.
_FEW = 64  # A heap selects if the row is more than this many times as long as the result.
_DEEPEST = 128
_TIES = 4


def sort_key(x: Register, descending: bool) -> Register:
    """An int64 that sorts as Paddle sorts `x`: NaN is largest, and the two zeros are equal."""
    if x.type.is_float:
        bits, largest = x.cast("bitcast", f"i{x.type.bits}"), 2 ** (x.type.bits - 1) - 1
        x = x.differs(x).select(largest, (bits < 0).select(-(bits & largest), bits))
    x = x if x.type.bits == INT.bits else x.cast("sext", INT.element)
    return x ^ -1 if descending else x


@dataclass(frozen=True)
class SortItems:
    """An array of (key, position) pairs in scratch memory. Its methods write code that sorts it."""

    f: FunctionBuilder
    words: Pointer
    stable: bool

    def __add__(self, offset: ItemIndex) -> SortItems:
        return replace(self, words=self.words + 2 * offset)

    def __getitem__(self, at: ItemIndex) -> SortItem:
        return (self.words + 2 * at).load(2)

    def __setitem__(self, at: ItemIndex, item: SortItem) -> None:
        (self.words + 2 * at).store(item)

    def before(self, a: SortItem, b: SortItem) -> Register:
        return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] < b[1])) if self.stable else a[0] < b[0]

    def swap(self, i: ItemIndex, j: ItemIndex) -> None:
        self[i], self[j] = self[j], self[i]

    def sift(self, top: ItemIndex, count: Register, item: SortItem) -> None:
        """Replace the heap's node `top` by `item`: the hole sinks to a leaf, and the item rises."""
        f = self.f
        hole = f.variable(INT, top)
        with f.repeat(lambda: 2 * hole + 1 < count):
            left = 2 * hole + 1
            right = (left + 1).at_most(count - 1)
            child = self.before(self[right], self[left]).select(left, right)
            self[hole] = self[child]
            hole.set(child)

        def parent() -> Register:
            return (hole - 1).at_least(0) >> 1

        with f.repeat(lambda: (hole > top) & self.before(self[parent()], item)):
            self[hole] = self[parent()]
            hole.set(parent())
        self[hole] = item

    def make_heap(self, count: Register) -> None:
        for done in self.f.range(0, count >> 1):
            node = (count >> 1) - 1 - done
            self.sift(node, count, self[node])

    def replace_top(self, count: Register, at: Register) -> None:
        item, self[at] = self[at], self[0]
        self.sift(0, count, item)

    def sort_heap(self, count: Register) -> None:
        for done in self.f.range(1, count):
            self.replace_top(count - done, count - done)

    def heap_select(self, kept: Register, count: Register) -> None:
        """Make a heap, at the start, of the `kept` items that come first."""
        self.make_heap(kept)
        for at in self.f.range(kept, count):
            with self.f.when(self.before(self[at], self[0])):
                self.replace_top(kept, at)

    def partial_sort(self, kept: Register, count: Register) -> None:
        self.heap_select(kept, count)
        self.sort_heap(kept)

    def insertion_sort(self, count: Register) -> None:
        f = self.f
        for at in f.range(1, count):
            item, hole = self[at], f.variable(INT, at)
            with f.repeat(lambda: (hole > 0) & self.before(item, self[(hole - 1).at_least(0)])):  # noqa: B023
                self[hole] = self[hole - 1]
                hole.set(hole - 1)
            self[hole] = item

    def _swap_ties(self, pivot: SortItem, low: Variable, high: Variable) -> None:
        """Do a partition's first swaps several at a time, while both ends equal the pivot.

        That is the common case in sampling, where `topk` has set nearly all probabilities to zero.
        """
        f, words = self.f, 2 * _TIES
        tie, backwards = pivot[0].splat(words), [k ^ words - 2 for k in range(words)]
        keys = f.constant(tie.type, [-1, 0] * _TIES)

        def ends() -> list[Pointer]:
            return [(self + (low + 1)).words, (self + (high - _TIES)).words]

        def are_ties() -> Register:
            left, right = (end.load(words) for end in ends())
            differ = (((left ^ tie) | (right ^ tie)) & keys).differs(0).any()
            return (high - low > words) & differ.equals(0)

        with f.repeat(are_ties):
            for end, items in zip(ends(), [end.load(words) for end in ends()[::-1]]):
                end.store(items.shuffle(items, backwards))
            low.set(low + _TIES)
            high.set(high - _TIES)

    def partition(self, first: Register, last: Register) -> Register:
        """Partition a range around its median of three. Returns where the second part starts."""
        f, (i, j, k) = self.f, (first + 1, first + ((last - first) >> 1), last - 1)
        ij, jk, ik = (self.before(self[a], self[b]) for a, b in ((i, j), (j, k), (i, k)))
        self.swap(first, ij.select(jk.select(j, ik.select(k, i)), ik.select(i, jk.select(k, j))))
        pivot, low, high = self[first], f.variable(INT, first), f.variable(INT, last)
        with f.when((last - first > _TIES) & self[i][0].equals(pivot[0]) & (not self.stable)):
            self._swap_ties(pivot, low, high)

        def misplaced_pair() -> Register:
            low.set(low + 1)
            with f.repeat(lambda: self.before(self[low], pivot)):
                low.set(low + 1)
            high.set(high - 1)
            with f.repeat(lambda: self.before(pivot, self[high])):
                high.set(high - 1)
            return low < high

        with f.repeat(misplaced_pair):
            self.swap(low, high)
        return low.get()

    def _depth_limit(self, count: Register) -> Register:
        """How deep partitions may nest before heapsort takes over: twice log2 of `count`."""
        return 2 * (63 - self.f.call(INT, "@llvm.ctlz.i64", count | 1, "i1 false"))

    def sort(self, count: Register) -> None:
        """Introsort, as `std::sort`, with an explicit stack in place of recursion."""
        f = self.f
        first, last = f.variable(INT, 0), f.variable(INT, count)
        depth, waiting = f.variable(INT, self._depth_limit(count)), f.variable(INT, 0)
        ends, depths = f.array(INT, _DEEPEST), f.array(INT, _DEEPEST)
        with f.repeat(lambda: first < count):
            with f.repeat(lambda: (last - first > _SHORT_SORT) & (depth > 0)):
                depth.set(depth - 1)
                ends[waiting], depths[waiting] = last, depth
                waiting.set(waiting + 1)
                last.set(self.partition(first.get(), last.get()))
            part, length = self + first, last - first
            for is_short in f.either(length <= _SHORT_SORT):
                if is_short:
                    part.insertion_sort(length)
                else:
                    part.make_heap(length)
                    part.sort_heap(length)
            first.set(last)
            with f.when(waiting > 0):
                waiting.set(waiting - 1)
                last.set(ends[waiting])
                depth.set(depths[waiting])

    def select(self, nth: Register, count: Register) -> None:
        """Introselect, as `std::nth_element`: partition the items around the `nth` in order."""
        f = self.f
        first, last = f.variable(INT, 0), f.variable(INT, count)
        depth = f.variable(INT, self._depth_limit(count))
        with f.repeat(lambda: (last - first > _SHORT_SELECTION) & (depth > 0)):
            depth.set(depth - 1)
            cut = self.partition(first.get(), last.get())
            first.set((cut <= nth).select(cut, first))
            last.set((cut <= nth).select(last, cut))
        part, length, kept = self + first, last - first, nth + 1 - first
        for is_short in f.either(length <= _SHORT_SELECTION):
            if is_short:
                part.insertion_sort(length)
                continue
            part.heap_select(kept, length)
            part.swap(0, kept - 1)


@dataclass(frozen=True)
class _SortRow:
    elements: Pointer
    stride: Register | Literal[1]
    descending: bool

    def item(self, at: Register) -> SortItem:
        return at.function.vector([sort_key(self.elements[at * self.stride], self.descending), at])

    def load(self, items: SortItems, count: Register) -> None:
        for at in items.f.range(0, count):
            items[at] = self.item(at)

    def select_few(self, items: SortItems, count: Register, length: Register, lanes: int) -> None:
        """Put the row's first `count` items, in order, into `items`, as `std::partial_sort` does.

        A heap holds the best so far. A whole vector of the row is skipped if no lane beats the
        heap's top.
        """
        f = items.f
        self.load(items, count)
        items.make_heap(count)
        for start in f.range(count, length, lanes):
            stop, may_enter = (start + lanes).at_most(length), f.variable(Type("i1"), 1)
            if isinstance(self.stride, int):
                with f.when(start + lanes <= length):
                    keys = sort_key((self.elements + start).load(lanes), self.descending)
                    may_enter.set((keys < items[0][0]).any())
            with f.when(may_enter):
                for at in f.range(start, stop):
                    with f.when(items.before(item := self.item(at), items[0])):
                        items.sift(0, count, item)
        items.sort_heap(count)


@kernel
def order_rows(
    f: KernelBuilder, dtype: str, descending: bool, method: SortMethod, dense: bool
) -> None:
    operands, scratch, task = f.stage()
    source, target = f.operands(operands, 2)
    items = SortItems(f, scratch.to(INT), method == "stable")
    length, count = f["length"], f["count"]
    for at in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        elements = source.to(Type(ELEMENTS[dtype])) + f.table("sources")[at]
        row = _SortRow(elements, 1 if dense else f["source_stride"], descending)
        if method in ("sort", "stable"):
            row.load(items, length)
            items.sort(length)
        else:
            for is_few in f.either(count * _FEW < length):
                if is_few:
                    row.select_few(items, count, length, f.lanes)
                    continue
                row.load(items, length)
                items.select(count - 1, length)
                if method == "top":
                    items.sort(count - 1)
        positions = target.to(INT) + f.table("targets")[at]
        for rank in f.range(0, count):
            positions[rank * f["target_stride"]] = items[rank][1]


@implements(prims.ORDER)
def order(vectors: Vectors, x: Strided, out: Strided, *, attrs: Ordering) -> PlannedLaunch:
    """Plan a sort along the last axis. `out` gets the positions of each row's first elements."""
    words = vectors._replace(dtype="int64")  # The plan counts its scratch in these.
    plan, rows = StagePlan(words, [x, out]), x.axes(0, -1).size
    length, count = x.shape[-1], out.shape[-1]
    held = select(less(count * _FEW, length), count, length)
    num_threads = smallest(num_threads_for(rows * (length + 50 * held)), rows)
    body = order_rows(
        words,
        vectors.dtype,
        attrs.descending,
        attrs.method,
        x.strides[-1] == 1,
        sources=x.axes(0, -1).offsets(),
        targets=out.axes(0, -1).offsets(),
        source_stride=x.strides[-1],
        target_stride=out.strides[-1],
        rows=rows,
        tasks=num_threads,
        length=length,
        count=count,
    )
    plan.add(body, plan.operands, num_threads, num_threads, 2 * held)
    return plan.finish()
