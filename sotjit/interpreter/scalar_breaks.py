"""Scalar breaks: graph breaks that only read one number from a tensor, as `if x > 0` does.

The fragment reads the number itself after its graph, so no resume function has to run.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from sotjit.directives.graph_breaks import Resumption
from sotjit.interpreter.frame import Frame
from sotjit.semantics.paddle.tensor_members import MEMBERS
from sotjit.semantics.paddle.tensor_rules import is_true
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Emitter, Value
from sotjit.values.deferred import element_of, holds_one_number
from sotjit.values.tensors import Tensor


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.source and holds_one_number(value)


def has_default_methods(t: Tracer, tensor: Tensor, *methods: str) -> bool:
    return all(t.heap.class_attribute(tensor.cls, name) is MEMBERS[name] for name in methods)


class _TensorElement(Value):
    """A symbolic value for the Python number in a one-element tensor.

    If nothing else needs the tensor, the graph may return just the number.
    """

    cls = object

    def __init__(self, tensor: Tensor, convert: Callable[[Any], object] | None) -> None:
        self.var, self.convert = tensor.var, convert

    def reconstruct(self, out: Emitter) -> str:
        convert = out(self.convert) if self.convert else ""
        return out.define(self, convert + element_of(out, self.var))


def resolve_scalar_break(t: Tracer, frame: Frame) -> Resumption:
    """Let the fragment itself do the breaking instruction, if that only reads a scalar.

    The scalar replaces the operands on the frame's stack. The result says how to resume, and is
    `INSTRUCTION` if CPython must run the instruction after all.
    """
    op, stack = frame.instructions[frame.index].op, frame.stack
    if op == "CALL" and _resolve_call(t, frame):
        frame.index += 1
        return Resumption.DIRECT
    if op not in ("POP_JUMP_IF", "TO_BOOL") or not _is_one_number(stack[-1]):
        return Resumption.INSTRUCTION
    if not has_default_methods(t, stack[-1], "__bool__", "__nonzero__"):
        return Resumption.INSTRUCTION
    stack[-1] = _TensorElement(stack[-1], is_true)
    frame.index += op == "TO_BOOL"
    forks = frame.instructions[frame.index].op == "POP_JUMP_IF"
    return Resumption.FORK if forks else Resumption.DIRECT


def _resolve_call(t: Tracer, frame: Frame) -> bool:
    instruction, stack = frame.instructions[frame.index], frame.stack
    if instruction.arg not in ((0, ()), (1, ())):
        return False
    operands = 2 + instruction.arg[0]
    function, *args = (value for value in stack[-operands:] if value is not None)
    if function.cls is types.MethodType and not function.source:
        function, args = function.field("__func__"), [function.field("__self__"), *args]
    if len(args) != 1 or not _is_one_number(args[0]):
        return False
    if function.real is MEMBERS["item"]:
        t.heap.require_same(function)
        convert = None
    elif (
        function.real is float
        and not args[0].shape
        and has_default_methods(t, args[0], "__float__")
    ):
        convert = float
    else:
        return False
    stack[-operands:] = [_TensorElement(args[0], convert)]
    return True
