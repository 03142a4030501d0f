"""Hands the traced code's calls of ops to the graph builder, in the modes that it has set."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core

from sotjit.graph import builder, marks
from sotjit.graph.builder import Handle
from sotjit.graph.calls import Setting
from sotjit.graph.dtypes import UNDEFINED
from sotjit.graph.ir import Graph, Marks, Var
from sotjit.graph.ops.table import name_of
from sotjit.graph.ops.unrecorded import is_capturable
from sotjit.semantics.paddle import saved_hooks
from sotjit.semantics.paddle.arguments import Arguments
from sotjit.semantics.paddle.effects import Effects
from sotjit.semantics.python.attributes import thread_namespace
from sotjit.semantics.python.folding import read_now
from sotjit.semantics.tracer import Tracer
from sotjit.steering import breaks, markers
from sotjit.steering.breaks import Break
from sotjit.values.base import Opaque, Value
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor

_OP_MODULES = ("paddle.base.libpaddle.pir.ops", "paddle.base.libpaddle.eager.ops")


def is_op(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and function.__module__ in _OP_MODULES


@contextlib.contextmanager
def as_breaks(name: str) -> Iterator[None]:
    """What the builder cannot do for the call of that name breaks the graph."""
    try:
        yield
    except builder.NeedsData as error:
        raise Break(breaks.TENSOR_VALUE, str(error)) from None
    except builder.NeedsSize:
        raise Break(breaks.DATA_SIZE) from None
    except builder.Fails as error:
        assert error.__cause__
        markers.pass_on_if_signalled(error.__cause__)
        raise Break(breaks.RAISES, f"{name}'s {type(error.__cause__).__name__}") from None
    except builder.NotCapturable:
        raise Break(breaks.CALL, f"the op {name}") from None


class Recorder:
    def __init__(self, t: Tracer) -> None:
        self.t, self.heap, self.nodes = t, t.heap, t.heap.builder.nodes
        self.effects = Effects(t.heap)
        self.grad_override: bool | None = None

    @property
    def grad_at_entry(self) -> bool:
        return read_now(self.t, core._has_grad).python()

    @property
    def grad_enabled(self) -> bool:
        return self.grad_at_entry if self.grad_override is None else self.grad_override

    def record(self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        name, count = name_of(target), len(self.nodes)
        if not is_capturable(name):
            raise Break(breaks.CALL, f"the op {name}")
        if count >= breaks.MAX_NODES:
            raise Break(breaks.GRAPH_SIZE)
        arguments, origin = Arguments(self.heap.shapes), self.t.origin()
        args = [arguments.plain(value) for value in values]
        kwargs = {key: arguments.plain(value) for key, value in keywords.items()}
        setting = Setting(self.grad_enabled, self._marks(), origin.filename, origin.lineno)
        if setting.grad_enabled and not all(var.meta.stop_gradient for var in arguments.tensors):
            saved_hooks.require_no_hooks(self.t)
        with as_breaks(name):
            result = self.heap.builder.call(target, args, kwargs, setting)
        if len(self.nodes) > count:
            self.effects.note(self.nodes[-1], arguments.tensors)
        return self._value(result, {x.handle: x for x in arguments.tensors.values()})

    def graph(self, outputs: list[Var]) -> Graph:
        parameters = {var for var, tensor in self.heap.inputs.items() if tensor.is_parameter}
        return self.heap.builder.finish(outputs, self.grad_at_entry, parameters)

    def _value(self, result: Any, operands: dict[Handle, Tensor]) -> Value:
        if isinstance(result, list | tuple):
            return Sequence(self.heap, type(result), (self._value(x, operands) for x in result))
        if isinstance(result, Handle):
            return operands[result] if result in operands else Tensor.result(self.heap, result)
        if result is UNDEFINED:
            return Opaque(paddle.Tensor, self.t.origin(), breaks.UNSUPPORTED, "an empty result")
        return self.heap.made(result)

    def _marks(self) -> Marks:
        found = thread_namespace(self.t, self.heap.known(marks.active)).get("marks")
        value = found and found.force()
        return (
            Marks(*(item.python() for item in value.forced()))
            if isinstance(value, Sequence)
            else Marks()
        )
