"""Rules for a list of tensors whose length is symbolic. Any other use of one unrolls its loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import paddle

from sotjit.graph import tapes
from sotjit.graph.ir import Var, map_leaves
from sotjit.graph.sizes import Size, Sym
from sotjit.paddle_compat import tensors
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.python import builtin_rules, operators, sequences
from sotjit.semantics.python.counted_iterators import CountedIterator
from sotjit.semantics.python.iteration import counted_parts
from sotjit.semantics.tracer import Rule, Tracer, rule
from sotjit.values.base import NONE, Constant, Value
from sotjit.values.containers import Sequence, Slice
from sotjit.values.invocations import Generator
from sotjit.values.symbolic_lists import Rows, SymbolicList, Unroll
from sotjit.values.tensors import Tensor

_REVERSED: type = type(reversed([]))


def record(t: Tracer, target: Callable[..., Any], *args: Any) -> Tensor:
    """Record an op whose arguments are tensors and plain data, which may have symbols in it."""

    def value(arg: Any) -> Value:
        if isinstance(arg, list | tuple):
            return Sequence(t.heap, type(arg), map(value, arg))
        if isinstance(arg, slice):
            return operators.make_slice(t, *map(value, (arg.start, arg.stop, arg.step)))
        return arg if isinstance(arg, Value) else t.heap.number(arg)

    simplified = map_leaves(t.heap.shapes.simplify, args)
    result = t.recorder.record(target, tuple(map(value, simplified)), {})
    assert isinstance(result, Tensor)
    return result


def move_axis(t: Tracer, x: Tensor, source: int, target: int) -> Tensor:
    order = [*range(len(x.shape))]
    order.insert(target, order.pop(source))
    return x if source == target else record(t, c_ops.transpose, x, order)


def _instead_of(function: object, usual: Rule) -> Callable[[Rule], Rule]:
    """Register a rule for calls whose first argument is a symbolic list. Others go to `usual`."""

    def register(own: Rule) -> Rule:
        def choose(t: Tracer, /, *args: Value, **kwargs: Value) -> Any:
            is_symbolic = bool(args) and isinstance(args[0], SymbolicList)
            try:
                return (own if is_symbolic else usual)(t, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                return None  # The rule does not take these arguments.

        rule(function)(choose)
        return own

    return register


def _recorded(target: Callable[..., Any], t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return t.recorder.record(target, args, kwargs)


@_instead_of(list.__len__, sequences.length)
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
        row = record(t, tensors.get_item, tensor, (position,))
    # A tensor that a rolled turn makes does not outlive it.
    return row if t.heap.builder.open_loops else rows.taken.setdefault(position, row)


def reversed_rows(t: Tracer, x: Tensor) -> Tensor:
    with t.recorder.grad_mode(True):
        return record(t, tensors.get_item, x, (slice(None, None, -1),))


def _reversed_entries(t: Tracer, self: SymbolicList) -> list[Value | Rows]:
    return [
        Rows(reversed_rows(t, x.tensor or self.unroll()), x.count) if isinstance(x, Rows) else x
        for x in reversed(self.entries)
    ]


def _new_list(t: Tracer, entries: list[Value | Rows], sites: Iterable[Hashable]) -> SymbolicList:
    result = SymbolicList.convert(Sequence(t.heap, list), sites)
    result.entries = entries
    return result


@rule(list)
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


@_instead_of(list.insert, functools.partial(sequences.rearrange, "insert"))
def insert(t: Tracer, self: SymbolicList, position: Value, value: Value, /) -> Value:
    if sequences.position(t, position) != 0:
        self.unroll()
    self.entries.insert(0, value)
    self.mutate("insert", 0, value)
    return NONE


@_instead_of(list.__getitem__, sequences.get_item)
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


@_instead_of(list.reverse, functools.partial(sequences.rearrange, "reverse"))
def reverse(t: Tracer, self: SymbolicList) -> Value:
    self.entries = _reversed_entries(t, self)
    self.mutate("reverse")
    return NONE


@_instead_of(list.__iter__, sequences.iterate)
def iterate(t: Tracer, self: SymbolicList) -> Value:
    site = t.loop_site() or self.unroll()
    pick = functools.partial(_item, t, self)
    return CountedIterator(t, type(iter([])), site, self, lambda: self.length, pick)


@_instead_of(list.__reversed__, sequences.iterate_backwards)
def iterate_backwards(t: Tracer, self: SymbolicList) -> Value:
    site, count = t.loop_site() or self.unroll(), self.length
    pick = lambda position: _item(t, self, count - 1 - position)
    return CountedIterator(t, _REVERSED, site, self, lambda: count, pick)


@rule(sum)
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
                part = record(t, c_ops.reshape, part, merged)
        elif stacks:
            part = record(t, c_ops.unsqueeze, part, [at])
        pieces.append(part)
    if len({len(x.shape) for x in pieces}) != 1:
        items.unroll()
    return record(t, c_ops.concat, pieces, at)


def _dtype(value: Value) -> str | None:
    return value.var.meta.dtype if isinstance(value, Tensor) else None


for _op in (c_ops.stack, c_ops.concat):
    _instead_of(_op, functools.partial(_recorded, _op))(
        functools.partial(_joined, _op is c_ops.stack)
    )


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
    rows = record(t, c_ops.transpose, x, [at, *(k for k in range(rank) if k != at)])
    require_private(t, rows, [site])
    if number:  # Only `unbind` gives views in every version of Paddle.
        require_private(t, rows := record(t, c_ops.assign, rows), [site], has_strides=False)
    rows = record(t, c_ops.unsqueeze, rows, [at + 1]) if keeps_axis else rows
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


def hide_identity(t: Tracer, tensor: Tensor, sites: Iterable[Hashable]) -> Tensor:
    """Unroll if `tensor` is compared by identity, used as a key, or given an attribute.

    In eager it may be the same object as another, such as a loop's state and an item of its list.
    """
    tensor.unknown_identity = Unroll(sites)

    def check(outputs: list[Var]) -> None:
        if tensor.namespace is not None and tensor.namespace.entries:
            tensor.require_identity()

    t.recorder.history.checks.append(check)
    return tensor


def require_private(
    t: Tracer, tensor: Tensor, sites: Iterable[Hashable], has_strides: bool = True
) -> None:
    """Unroll, once the trace has ended, if a program could tell `tensor` from what eager has.

    It stands for other tensors, and has neither their identity nor their aliases. So it and its
    views must not be returned, written, or be where a backward pass ends. Unless it `has_strides`
    like theirs, they must not meet an op that other strides make fail, such as `view`.
    """
    var, builder = tensor.var, t.heap.builder

    def check(outputs: list[Var]) -> None:
        views = {var}
        for node in builder.nodes:
            if node.views and node.inputs[:1] and node.inputs[0] in views:
                if node.op.needs_strides and node.op.fallible and not has_strides:
                    raise Unroll(sites)
                views.update(filter(None, node.outputs))
        passes = map(tapes.gradient_args, filter(tapes.is_gradients, builder.nodes))
        ends = [x for each in passes for x in (*each.wrt, *each.blocked)]
        if builder.alias_sets[var].writes or not views.isdisjoint([*outputs, *ends]):
            raise Unroll(sites)

    t.recorder.history.checks.append(check)
