"""Assertions: branches on a tensor's data that only raise on one side, and need no graph break.

    if paddle.isnan(x).any():          t1 = any(isnan(x))
        raise ValueError("NaN")   ->   t2 = assertion(t1, False)
    y = x * 2                          t3 = multiply(x, 2)

The trace takes the other side. If the test fails in a call, the graph is rolled back as for any
error, and CPython runs the code again and raises. If that is frequent, the branch becomes a graph
break (guards/failed_checks.py).
"""

from __future__ import annotations

import operator

from sotjit.cpython.decode import ENDS_BLOCK
from sotjit.graph.ops.assertions import assertion
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.scalar_breaks import has_default_methods
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.versions import tensor_dtype
from sotjit.semantics.paddle.item_rules import deferred_item
from sotjit.semantics.paddle.tensor_members import MEMBERS
from sotjit.semantics.python.operators import truth
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Value, boolean
from sotjit.values.deferred import DeferredCall, DeferredItem, holds_one_number
from sotjit.values.tensors import Tensor

# For each comparison, the method of a tensor on its left, and that of one on its right. Paddle's
# `==` has a tolerance, which Python's has not.
_COMPARISONS = {
    operator.lt: ("__lt__", "__gt__"),
    operator.le: ("__le__", "__ge__"),
    operator.gt: ("__gt__", "__lt__"),
    operator.ge: ("__ge__", "__le__"),
}


def truth_at_branch(t: Tracer, frame: Frame, value: Value, index: int) -> bool:
    """The truth of a value that the instruction at `index` may branch on."""
    if isinstance(value, Tensor | DeferredItem | DeferredCall):
        expected = _side_that_goes_on(frame, index)
        if expected is not None and _can_fail(t) and (test := _as_tensor(t, value)):
            t.recorder.record(assertion, (test, boolean(expected)), {})
            return expected
    return truth(t, value)


def _side_that_goes_on(frame: Frame, index: int) -> bool | None:
    """The truth for which a branch does not raise, if it does for the other."""
    branch = frame.instructions[index]
    if branch.op != "POP_JUMP_IF" or branch.target is None:
        return None
    if _only_raises(frame, index + 1):
        return bool(branch.arg)
    return not branch.arg if _only_raises(frame, branch.target) else None


def _only_raises(frame: Frame, start: int) -> bool:
    """Whether the code runs straight to a `raise` that its own frame cannot catch."""
    for instruction in frame.instructions[start:]:
        if instruction.op in ENDS_BLOCK or instruction.target is not None:
            return instruction.op == "RAISE_VARARGS" and instruction.handler is None
    return False


def _can_fail(t: Tracer) -> bool:
    shapes = t.heap.shapes
    fails_often = shapes.assertions_key in shapes.profile and not t.options.full_graph
    return t.recorder.effects.undo_all.possible and not (fails_often or callable(t.options.backend))


def _as_tensor(t: Tracer, value: Value) -> Value | None:
    """A bool tensor with the truth of `value`, if a graph can compute that exactly."""
    if isinstance(value, Tensor):
        is_test = value.var.meta.dtype == "bool" and holds_one_number(value) and not value.constant
        if not (is_test and has_default_methods(t, value, "__bool__", "__nonzero__")):
            return None
        deferred_item(t, value, "a branch")  # A long loop of these must break, and not unroll.
        return value
    if not isinstance(value, DeferredCall):
        return _read_by(value) if value.cls is bool else None
    if value.function not in _COMPARISONS:
        return None
    on_right = isinstance(value.args[0], Constant)
    tensor, bound = _read_by(value.args[on_right]), value.args[not on_right]
    if not (tensor and isinstance(bound, Constant) and bound.cls in (int, float)):
        return None
    if not abs(limit := bound.python()) < 2**53:
        return None
    wide = t.recorder.record(c_ops.cast, (tensor, t.heap.made(tensor_dtype("float64"))), {})
    method = MEMBERS[_COMPARISONS[value.function][on_right]]
    return t.recorder.record(method, (wide, Constant(float(limit))), {})


def _read_by(value: Value) -> Tensor | None:
    """The tensor whose `item()` this is, if it still holds that number."""
    is_current = isinstance(value, DeferredItem) and not value.read.may_be_overwritten()
    return value.read.tensor if isinstance(value, DeferredItem) and is_current else None
