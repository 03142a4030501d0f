"""Symbolic values for NumPy arrays of unknown contents, which enter or leave a graph."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import paddle

from sotjit.cpython._atomic import is_only_thread
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.eager_probe import meta_of
from sotjit.graph.sizes import Shape
from sotjit.guards.checks import Claim, Equals
from sotjit.guards.sources import Attribute, Call, Indirect, Source
from sotjit.paddle_compat.zero_copy import tensor_on
from sotjit.values.base import AbstractHeap, Constant, Emitter, Object, Opaque, Value
from sotjit.values.containers import Sequence
from sotjit.values.deferred import LateRead
from sotjit.values.tensors import Tensor, role_of
from sotjit.values.transcript import reader


class ExternalArray(Object):
    """A symbolic value for a NumPy array that existed before the call.

    Its sizes are guarded or become symbols as a tensor's do, and any write to it breaks the graph.
    """

    source: Source

    def __init__(self, heap: AbstractHeap, cls: type) -> None:
        super().__init__(heap, cls)
        self._sizes: Shape | None = None
        self._inputs: dict[np.dtype, Tensor] = {}

    @property
    def sizes(self) -> Shape:
        self.heap.forbid_summaries()
        if self._sizes is None:
            shape = Attribute(self.source, "shape")
            listed, role = Indirect(shape, list, (shape,)), role_of(self.heap, self.source)
            self._sizes = self.heap.shapes.input_shape(listed, list(self.real.shape), role, ())
        return tuple(map(self.heap.shapes.simplify, self._sizes))

    @reader
    def dtype(self) -> np.dtype:
        self.heap.guards.require(Equals(Attribute(self.source, "dtype"), self.real.dtype))
        return self.real.dtype

    def as_input(self, dtype: np.dtype) -> Tensor:
        """This array as a graph input of the given dtype.

        The input may share the array's memory, so the traced code must only be given copies of it.
        """
        if dtype not in self._inputs:
            sizes, source, real = self.sizes, self.source, self.real
            if dtype != self.dtype():
                source, real = Call(_converted, (source, dtype)), _converted(real, dtype)
                if real is None:
                    raise Break(graph_breaks.UNSUPPORTED, "a conversion that NumPy warns about")
                test = Call(isinstance, (source, np.ndarray))
                self.heap.guards.require(Claim(self.source, "converts with no warning", test))
            else:
                source = Call(_snapshot, (source,), label=self.heap.guards.name(source))
            data = tensor_on(real)
            handle = self.heap.builder.input(meta_of(data)._replace(shape=sizes), data)
            tensor = self._inputs[dtype] = Tensor.result(self.heap, handle)
            tensor.source, self.heap.inputs[handle.var] = Call(tensor_on, (source,)), tensor
        return self._inputs[dtype]

    def copy_inputs(self) -> None:
        """Give the graph a copy of this array, as a backward pass may read it after a change."""
        if tensor := self._inputs.get(self.real.dtype):
            tensor.source = Call(tensor_on, (Call(np.ndarray.copy, (self.source,)),))


def _snapshot(array: np.ndarray) -> np.ndarray:
    """The array, or a copy if another thread exists and could refill it while the graph runs."""
    return array if is_only_thread() else array.copy()


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The array cast to `dtype`, or None if NumPy would warn or raise, as on an overflow."""
    reported: Any = {kind: "raise" for kind, how in np.geterr().items() if how != "ignore"}
    try:
        with np.errstate(**reported):
            return array.astype(dtype, order="C")
    except FloatingPointError:
        return None


class ResultArray(Opaque):
    """The symbolic result of `tensor.numpy()`.

    The real array is made after the graph has run. If the trace needs its data, the graph breaks at
    the call.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.heap = heap = tensor.heap
        super().__init__(np.ndarray, heap.origin(), graph_breaks.TENSOR_VALUE, "numpy()")
        self.read, self.sizes = LateRead(tensor), tensor.shape

    def attribute(self, name: str) -> Value:
        if name == "ndim":
            return Constant(len(self.sizes))
        if name == "item":
            return self._method(np.ndarray.item)
        if name != "shape" or None in self.sizes:
            raise self.needed
        return Sequence(self.heap, tuple, map(self.heap.number, self.sizes))

    def _method(self, function: Any) -> Object:
        method = Object(
            self.heap, types.BuiltinMethodType, __func__=self.heap.known(function), __self__=self
        )
        method.escape_break = self.needed
        return method

    def reconstruct(self, out: Emitter) -> str:
        if self.read.may_be_overwritten():
            raise self.needed
        return out.define(self, "{}({})", paddle.Tensor.numpy, self.read.tensor)
