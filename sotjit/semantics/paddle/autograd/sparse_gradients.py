"""The traced form of the sparse gradient that `embedding(sparse=True)` gives its table.

The graph has only dense tensors. So a backward pass stops at the result of each lookup, and the
table's gradient is a pair of tensors: the row numbers, and a gradient for each.

    v = embedding(ids, w, sparse=True)          v = embedding(ids, w, sparse=True)
    loss.backward()                       ->    g = gradients([loss], wrt=[v])
    optimizer.step()                            adam_(w, g, ..., rows=ids)

Clipping and the optimizers can use the pair. Any other use breaks the graph at the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Origin
from sotjit.graph.ops import updates
from sotjit.graph.ops.registry import name_of
from sotjit.paddle_compat import tensors
from sotjit.paddle_compat.autograd.selected_rows import VALUES_METHOD
from sotjit.paddle_compat.framework import VarType
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.versions import tensor_dtype
from sotjit.semantics.python import attributes
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Constant, Opaque, Value
from sotjit.values.tensors import Tensor

_NEED_ORDER = "momentum_", "rmsprop_"  # Which rows they miss depends on it.


class SparseRows(NamedTuple):
    """Some rows of a table's gradient. A number may occur several times."""

    numbers: Tensor
    values: Tensor
    in_order: bool = True  # Eager has them in this order too, unless a number is repeated.


def _joined(t: Tracer, parts: list[Tensor]) -> Tensor:
    return t.recorder.run_untracked(c_ops.concat, parts, 0)


def rows_of(t: Tracer, ids: Tensor, gradient: Tensor) -> SparseRows:
    """The rows that one lookup adds. The ids are copied, as the program may yet change them."""
    run = t.recorder.run_untracked
    numbers = _joined(t, [run(c_ops.reshape, ids, [-1])])
    if numbers.var.meta.dtype != "int64":
        numbers = run(c_ops.cast, numbers, tensor_dtype("int64"))
    return SparseRows(numbers, run(c_ops.reshape, gradient, [-1, gradient.shape[-1]]))


def _yes(gradient: object) -> bool:
    return True


def _no(gradient: object) -> bool:
    return False


def _values(gradient: object) -> None:
    """Stands for the method that gives a `SelectedRows`' values. Only its rule is ever used."""


_METHODS: dict[str, Callable[[object], object]] = {
    "is_selected_rows": _yes,
    tensors.is_initialized.__name__: _yes,
    "is_dense": _no,
    "is_dist": _no,
    VALUES_METHOD: _values,
}


class SparseGradient(Opaque):
    """A `SelectedRows` that a backward pass of this graph has made, as the sum of its `parts`."""

    def __init__(self, t: Tracer, parts: list[SparseRows], origin: Origin) -> None:
        reason, subject = graph_breaks.SPARSE_GRADIENT, "backward through embedding"
        super().__init__(paddle.Tensor, origin, reason, subject)
        self.t, self.parts, self.origin = t, parts, origin
        self.is_current = True  # Eager has not since cleared it, or added to it in place.

    def attribute(self, name: str) -> Value:
        if not self.is_current:
            raise self.needed
        if name in _METHODS:
            return attributes.bind(self.t, self.t.heap.known(_METHODS[name]), self)
        if name == "dtype":
            return Constant(tensor_dtype(self.parts[0].values.var.meta.dtype))
        if name == "type":
            return Constant(VarType.SELECTED_ROWS)
        return NONE if name == "process_mesh" else super().attribute(name)

    def joined(self) -> SparseRows:
        if not self.is_current:
            raise self.needed
        if len(self.parts) == 1:
            return self.parts[0]
        numbers, values, _ = zip(*self.parts)
        return SparseRows(_joined(self.t, [*numbers]), _joined(self.t, [*values]), in_order=False)

    def merged(self) -> SparseRows:
        """The rows with each number's sum at its first place, and zeros at its others."""
        rows = self.joined()
        values = self.t.recorder.run_untracked(updates.merge_rows, rows.numbers, rows.values)
        return rows._replace(values=values)

    def record(self, target: Any, args: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        """Trace a call of an op that has this gradient among its arguments."""
        name, t = name_of(target), self.t
        if (
            name in updates.ON_ROWS
            and not keywords
            and args.index(self) == updates.ON_ROWS[name][1]
        ):
            numbers, values, in_order = self.joined()
            if name in _NEED_ORDER and not in_order:
                raise self.needed
            args = tuple(values if arg is self else arg for arg in args)
            return t.recorder.record(updates.ON_ROWS[name][0], args, {"rows": numbers})
        if args[0] is not self or t.recorder.grad_enabled:
            raise self.needed
        if name == "merge_selected_rows":
            return MergedGradient(t, [self.merged()], self.origin)
        if name == "multiply" and isinstance(args[1], Tensor) and args[1].shape in ((), (1,)):
            rows = self.joined()
        elif name == "clip_by_norm":
            rows = self.merged()
        else:
            raise self.needed
        result = t.recorder.record(target, (rows.values, *args[1:]), keywords)
        assert isinstance(result, Tensor)
        return SparseGradient(t, [rows._replace(values=result)], self.origin)


class MergedGradient(SparseGradient):
    """The result of `merge_selected_rows`, in which each row number occurs once."""


class MergedValues(SparseGradient):
    """The dense values of a `MergedGradient`, padded with zeros. Only their norm is eager's."""

    def attribute(self, name: str) -> Value:
        return super().attribute(name) if name == "dtype" else Opaque.attribute(self, name)

    def record(self, target: Any, args: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        if name_of(target) != "squared_l2_norm":
            raise self.needed
        return self.t.recorder.record(target, (self.parts[0].values,), keywords)


@rule(_values)
def dense_values(t: Tracer, gradient: SparseGradient) -> Value:
    if not isinstance(gradient, MergedGradient):
        raise gradient.needed
    return MergedValues(t, gradient.parts, gradient.origin)
