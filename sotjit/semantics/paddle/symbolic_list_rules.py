"""Rules for a list of tensors whose length is symbolic. Any other use of one unrolls its loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import paddle

from sotjit.graph.sizes import Size, Sym
from sotjit.paddle_compat import tensors
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.paddle.stand_ins import hide_identity, require_private
from sotjit.semantics.python import builtin_rules, sequences
from sotjit.semantics.python.counted_iterators import CountedIterator
from sotjit.semantics.python.iteration import counted_parts
from sotjit.semantics.tracer import RULES, Rule, Tracer, rule
from sotjit.values.base import NONE, Constant, Value
from sotjit.values.containers import Sequence, Slice
from sotjit.values.invocations import Generator
from sotjit.values.symbolic_lists import Rows, SymbolicList
from sotjit.values.tensors import Tensor

_REVERSED: type = type(reversed([]))


def move_axis(t: Tracer, x: Tensor, source: int, target: int) -> Tensor:
    order = [*range(len(x.shape))]
    order.insert(target, order.pop(source))
    return x if source == target else t.recorder.run(c_ops.transpose, x, order)


def _on_symbolic_lists(function: Any) -> Callable[[Rule], Rule]:
    """Register a rule for calls whose first argument is a symbolic list. Others go as before."""
    usual = RULES.get(id(function)) or functools.partial(_recorded, function)

    def register(own: Rule) -> Rule:
        def choose(t: Tracer, /, *args: Value, **kwargs: Value) -> Any:
            is_symbolic = bool(args) and isinstance(args[0], SymbolicList)
            try:
                return (own if is_symbolic else usual)(t, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                return None  # The rule does not take these arguments.

        rule(function, replaces=True)(choose)
        return own

    return register


def _recorded(target: Callable[..., Any], t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return t.recorder.record(target, args, kwargs)


@_on_symbolic_lists(list.__len__)
def length(t: Tracer, self: SymbolicList) -> Value:
    return t.heap.number(t.heap.shapes.simplify(self.length))


def _item(t: Tracer, self: SymbolicList, position: Size) -> Value:
    holds = t.heap.shapes.holds
    if holds("lt", position, 0):
        position += self.length
    for entry in self.entries if holds("ge", position, 0) else ():
        count = entry.count if isinstance(entry, Rows) else 1
        if not holds("lt", position, count):
            position -= count
        elif not isinstance(entry, Rows):
            return entry.force()
        elif entry.tensor:
            row = _row(t, entry, entry.tensor, t.heap.shapes.simplify(position))
            return hide_identity(t, row, self.sites)
        else:
            break
    self.unroll()


def _row(t: Tracer, rows: Rows, tensor: Tensor, position: Size) -> Tensor:
    if position in rows.taken:
        return rows.taken[position]
    with t.recorder.grad_mode(True):  # The item has had its history all along.
        row = t.recorder.run(tensors.get_item, tensor, (position,))
    # A tensor that a rolled turn makes does not outlive it.
    return row if t.heap.builder.open_loops else rows.taken.setdefault(position, row)


def reversed_rows(t: Tracer, x: Tensor) -> Tensor:
    with t.recorder.grad_mode(True):
        return t.recorder.run(tensors.get_item, x, (slice(None, None, -1),))


def _reversed_entries(t: Tracer, self: SymbolicList) -> list[Value | Rows]:
    return [
        Rows(reversed_rows(t, x.tensor or self.unroll()), x.count) if isinstance(x, Rows) else x
        for x in reversed(self.entries)
    ]


def _new_list(t: Tracer, entries: list[Value | Rows], sites: Iterable[Hashable]) -> SymbolicList:
    result = SymbolicList.convert(Sequence(t.heap, list), sites)
    result.entries = entries
    return result


@rule(list, replaces=True)
def new_list(t: Tracer, iterable: Value | None = None, /) -> Value:
    if isinstance(iterable, SymbolicList):
        return _new_list(t, [*iterable.entries], iterable.sites)
    if isinstance(iterable, CountedIterator) and isinstance(items := iterable.over, SymbolicList):
        if (
            iterable.cls is not _REVERSED
            or iterable.taken != 0
            or iterable.length() != items.length
        ):
            items.unroll()
        iterable.finished = True
        return _new_list(t, _reversed_entries(t, items), items.sites)
    return sequences.new_list(t, iterable)


@_on_symbolic_lists(list.insert)
def insert(t: Tracer, self: SymbolicList, position: Value, value: Value, /) -> Value:
    if sequences.position(t, position) != 0:
        self.unroll()
    self.entries.insert(0, value)
    self.mutate("insert", 0, value)
    return NONE


@_on_symbolic_lists(list.__getitem__)
def get_item(t: Tracer, self: SymbolicList, key: Value) -> Value:
    if isinstance(key, Constant) and key.cls is int:
        return _item(t, self, key.number())
    if not isinstance(key, Slice):
        self.unroll()
    if (part := sequences.position(t, key)) == slice(None, None, -1):
        return _new_list(t, _reversed_entries(t, self), self.sites)
    # Only single items can be cut from the ends.
    start, stop = part.start or 0, len(self.entries) + (part.stop or 0)
    cut = [*self.entries[:start], *self.entries[stop:]]
    is_from_ends = start >= 0 and (part.stop is None or part.stop < 0) and start <= stop
    if part.step or not is_from_ends or any(isinstance(x, Rows) for x in cut):
        self.unroll()
    return _new_list(t, self.entries[start:stop], self.sites)


@_on_symbolic_lists(list.reverse)
def reverse(t: Tracer, self: SymbolicList) -> Value:
    self.entries = _reversed_entries(t, self)
    self.mutate("reverse")
    return NONE


@_on_symbolic_lists(list.__iter__)
def iterate(t: Tracer, self: SymbolicList) -> Value:
    site = t.loop_site() or self.unroll()
    pick = functools.partial(_item, t, self)
    return CountedIterator(t, type(iter([])), site, self, lambda: self.length, pick)


@_on_symbolic_lists(list.__reversed__)
def iterate_backwards(t: Tracer, self: SymbolicList) -> Value:
    site, count = t.loop_site() or self.unroll(), self.length
    pick = lambda position: _item(t, self, count - 1 - position)
    return CountedIterator(t, _REVERSED, site, self, lambda: count, pick)


@rule(sum, replaces=True)
def sum_(t: Tracer, items: Value, /, start: Value = builtin_rules.ZERO) -> Value | None:
    """Trace a sum of symbolic length as a `for` loop, which can be rolled."""
    given = items.args if isinstance(items, Generator) else []
    if isinstance(items, SymbolicList) or any(map(counted_parts, given)):
        return t.call(t.heap.polyfill(_add_up), items, start)
    return builtin_rules.sum_(t, items, start)


def _add_up(items: Iterable[Any], total: Any) -> Any:
    rest = iter(items)
    for item in rest:
        if not isinstance(item, paddle.Tensor) and not isinstance(total, paddle.Tensor):
            return sum([item, *rest], total)  # CPython adds floats with extra care.
        total = total + item
    return total


def _joined(
    stacks: bool, t: Tracer, items: SymbolicList, axis: Value, *, out: Value = NONE
) -> Value:
    """`stack` or `concat` of a symbolic list, as a `concat` with one operand for each entry."""
    parts = [x.force() if x else items.unroll() for x in items.parts()]
    if out.cls is not type(None) or axis.cls is not int:
        items.unroll()
    pieces = []
    for entry, part in zip(items.entries, parts):
        if not isinstance(part, Tensor) or part.var.meta.dtype != _dtype(parts[0]):
            items.unroll()
        rank = len(part.shape) - isinstance(entry, Rows) + stacks
        if not -rank <= (at := axis.python()) < rank:
            items.unroll()
        at %= rank
        if isinstance(entry, Rows):
            part = move_axis(t, part, 0, at)
            shape = part.shape
            if not stacks:
                merged = [*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :]]
                part = t.recorder.run(c_ops.reshape, part, merged)
        elif stacks:
            part = t.recorder.run(c_ops.unsqueeze, part, [at])
        pieces.append(part)
    if len({len(x.shape) for x in pieces}) != 1:
        items.unroll()
    return t.recorder.run(c_ops.concat, pieces, at)


def _dtype(value: Value) -> str | None:
    return value.var.meta.dtype if isinstance(value, Tensor) else None


for _op in (c_ops.stack, c_ops.concat):
    _on_symbolic_lists(_op)(functools.partial(_joined, _op is c_ops.stack))


def _split_into_rows(
    t: Tracer, x: Value, axis: Value, number: Value | None = None, keeps_axis: bool = False
) -> Value | None:
    """A symbolic list of the rows along an axis, if its size is symbolic and equals `number`."""
    if not (isinstance(x, Tensor) and axis.cls is int):
        return None
    rank, at = len(x.shape), axis.python()
    count = x.shape[at] if -rank <= at < rank else None
    if not isinstance(count, Sym) or t.heap.shapes.depends_on_data(count):
        return None
    if number and not (isinstance(number, Constant) and number.number() == count):
        return None
    keeps_history = t.recorder.grad_enabled or x.var.meta.stop_gradient
    if not (keeps_history and (site := t.loop_site())):
        return None
    at %= rank
    rows = t.recorder.run(c_ops.transpose, x, [at, *(k for k in range(rank) if k != at)])
    require_private(t, rows, [site])
    if number:  # Only `unbind` gives views in every version of Paddle.
        require_private(t, rows := t.recorder.run(c_ops.assign, rows), [site], has_strides=False)
    rows = t.recorder.run(c_ops.unsqueeze, rows, [at + 1]) if keeps_axis else rows
    return _new_list(t, [Rows(rows, count)], [site])


@rule(c_ops.unbind)
def unbind(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    rows = len(args) == 2 and _split_into_rows(t, args[0], args[1])
    return rows or t.recorder.record(c_ops.unbind, args, kwargs)


@rule(c_ops.unstack)
def unstack(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    rows = len(args) == 3 and _split_into_rows(t, args[0], args[1], args[2])
    return rows or t.recorder.record(c_ops.unstack, args, kwargs)


@rule(c_ops.split_with_num)
def split(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    rows = len(args) == 3 and _split_into_rows(t, args[0], args[2], args[1], keeps_axis=True)
    return rows or t.recorder.record(c_ops.split_with_num, args, kwargs)
