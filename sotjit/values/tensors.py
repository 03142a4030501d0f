"""Symbolic values for tensors, and for NumPy arrays that the traced code made from constants."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.directives.markers import marked_axes
from sotjit.graph import constant_propagation
from sotjit.graph.dtypes import HALVES
from sotjit.graph.eager_probe import meta_of
from sotjit.graph.ir import Meta, Var
from sotjit.graph.result_inference import TensorHandle
from sotjit.graph.sizes import Shape, Sym
from sotjit.guards.checks import Claim, Equals, Is
from sotjit.guards.dynamic_shapes import InputRole
from sotjit.guards.sources import (
    STATE,
    Attribute,
    Call,
    Collection,
    Derived,
    Indirect,
    Item,
    Method,
    Source,
)
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import CPU_ONLY
from sotjit.paddle_compat.layers import PARAMETERS
from sotjit.paddle_compat.tensors import PLACE_ATTRIBUTE, Parameter, is_initialized
from sotjit.values.base import AbstractHeap, Constant, Emitter, Object, Value
from sotjit.values.transcript import reader


class TensorSignature(NamedTuple):
    """Everything about a tensor that can affect a trace. Summaries compare these."""

    meta: Meta
    constant: Var | None  # Its variable, if its data is known while tracing.
    is_gradient: bool


def role_of(heap: AbstractHeap, source: Source) -> InputRole:
    """Whether the tensor at `source` was passed in, or is held by a Layer, module or closure."""
    while isinstance(source, Derived | Indirect) and source not in heap.holders:
        source = source.base if isinstance(source, Derived) else source.meaning
    return InputRole.PASSED if source is STATE else InputRole.HELD


def _meaning(source: Source | None) -> Source | None:
    return source.meaning if isinstance(source, Indirect) else source


def _is_parameters_key(key: object) -> bool:
    return type(key) is str and key == PARAMETERS


class Tensor(Object):
    """A symbolic tensor: a graph input if it is external, otherwise the result of a node."""

    _handle: TensorHandle | None = None
    gradient: Any = None  # Its gradient slot, once that was needed.
    has_history = False  # A node of this graph has made it from a tensor that needs a gradient.
    is_plain_leaf = False  # It is guarded to be a plain leaf of Paddle's autograd graph.
    # It is some leaf's `.grad`. Its `stop_gradient` is False, which the graph learns if need be.
    is_gradient = False
    # Raised if the trace asks which object this is, as it stands for one of a rolled loop's.
    unknown_identity: Exception | None = None

    @property
    def handle(self) -> TensorHandle:
        """The graph builder's handle for this tensor.

        First use makes an external tensor an input.
        """
        if self._handle is None or self.heap.transcript:
            self.signature()
        return self._handle  # type: ignore[return-value]

    @reader
    def signature(self) -> TensorSignature:
        if self._handle is None:
            self._handle = self._become_input()
        var = self._handle.var
        return TensorSignature(var.meta, self.constant and var, self.is_gradient)

    @classmethod
    def result(cls, heap: AbstractHeap, handle: TensorHandle) -> Tensor:
        tensor = cls(heap, paddle.Tensor)
        tensor._handle = handle
        return tensor

    @property
    def var(self) -> Var:
        return self.handle.var

    @property
    def shape(self) -> Shape:
        return tuple(map(self.heap.shapes.simplify, self.var.meta.shape))

    @property
    def constant(self) -> constant_propagation.ConstantTensor | None:
        """This tensor as a constant, if it was computed from constants and sizes alone."""
        return self.heap.builder.constant(self._handle) if self._handle else None

    @property
    def is_renamed(self) -> bool:
        """Whether this input is now another graph variable, as an in-place op has written it."""
        return self._handle is not None and self._handle.var not in self.heap.inputs

    @property
    def is_parameter(self) -> bool:
        return issubclass(self.cls, Parameter)

    @property
    def is_weight(self) -> bool:
        """Whether a Layer holds it as a parameter. Unpickling makes those plain tensors."""
        holder = _meaning(self.source)
        holder = _meaning(holder.base) if isinstance(holder, Item) else None
        return self.is_parameter or (isinstance(holder, Item) and _is_parameters_key(holder.key))

    def _become_input(self) -> TensorHandle:
        real, source, guards, raw = self.real, self.source, self.heap.guards, paddle.Tensor
        assert source
        empty = 0 in real.shape
        if not raw.is_dense(real) or not (empty or is_initialized(real)):
            raise Break(graph_breaks.UNSUPPORTED, "a sparse, distributed or uninitialised tensor")
        for test in ("is_dense",) if empty else ("is_dense", is_initialized.__name__):
            guards.require(Claim(source, "is a dense tensor", Method(source, test)))
        shape_of = self.heap.shape_of
        seen = list(shape_of(real) if shape_of else real.shape)
        sizes = Call(shape_of, (source,)) if shape_of else Attribute(source, "shape")
        marked = [axis % len(seen) for axis in marked_axes(real) if seen]
        role = InputRole.PARAMETER if self.is_parameter else role_of(self.heap, source)
        shape = self.heap.shapes.input_shape(sizes, seen, role, marked)
        same = Is if versions.shares_dtypes() else Equals
        guards.require(same(Attribute(source, "dtype"), real.dtype))
        guards.require(Is(Attribute(source, "stop_gradient"), real.stop_gradient))
        if not CPU_ONLY:
            guards.require(
                Equals(Attribute(source, PLACE_ATTRIBUTE), getattr(real, PLACE_ATTRIBUTE))
            )
        meta = meta_of(real)._replace(shape=shape)
        if self.heap.widens_weights and meta.dtype in HALVES and self.is_weight:
            handle = self.heap.builder.input(meta._replace(dtype="float32"), real)
            self.heap.widened[handle.var] = meta.dtype
        else:
            handle = self.heap.builder.input(meta, real)
        self.heap.inputs[handle.var] = self
        return handle

    def python(self) -> Any:
        raise Break(graph_breaks.TENSOR_VALUE, "this call")

    def require_identity(self) -> None:
        if self.unknown_identity:
            raise self.unknown_identity

    def create(self, out: Emitter) -> str:
        return out.define(self, "{}", self.var)

    def fill(self, out: Emitter) -> None:
        if self.is_gradient:
            out.run("{}.stop_gradient = False", self)
        if self.gradient is not None and self.gradient.changed:
            out(self.gradient)


class ConstantArray(Object):
    """A symbolic NumPy array whose contents are known while tracing.

    Only functions that leave it unchanged may use it. If it came from sizes or other numbers that
    vary, `formula` has the same elements as symbolic expressions.
    """

    def __init__(
        self, heap: AbstractHeap, contents: np.ndarray, formula: np.ndarray | None = None
    ) -> None:
        super().__init__(heap, type(contents))
        self.contents, self.formula = contents, formula
        contents.flags.writeable = False

    def python(self) -> Any:
        for size in () if self.formula is None else self.formula.flat:
            self.heap.number(size).python()
        return self.contents

    def varies(self) -> bool:
        """Whether it has symbols that are not specialised, all of which a guard can read."""
        shapes, sizes = self.heap.shapes, () if self.formula is None else self.formula.flat
        symbolic = [size for size in sizes if isinstance(size, Sym)]
        has_sources = not any(map(shapes.latest_data_size, symbolic))
        return has_sources and any(isinstance(shapes.simplify(size), Sym) for size in symbolic)

    def part(self) -> Source:
        """A source for an equal array. It must have at most one axis."""
        formula = self.formula if self.varies() else None
        elements = self.python().astype(object) if formula is None else formula
        listed = Collection(list, tuple(elements)) if elements.ndim else elements.item()
        return Call(np.array, (listed, self.contents.dtype))

    def rows(self) -> list[Value]:
        sizes = () if self.formula is None else self.formula.flat
        has_no_source = any(map(self.heap.shapes.latest_data_size, sizes))
        if self.formula is None or self.contents.ndim != 1 or has_no_source:
            return list(map(self.heap.made, self.python()))
        rows: list[Any] = []
        for real, size in zip(self.contents, self.formula):
            rows.append(self.heap.number(size) if isinstance(size, Sym) else Constant(real))
            if isinstance(size, Sym):
                rows[-1].real, rows[-1].cls = real, type(real)
                rows[-1].source = Call(type(real), (size,))
        return rows

    def create(self, out: Emitter) -> str:
        if self.formula is not None:
            form = f"{{}}([{'{}, ' * self.formula.size}], {{}}).reshape({{}})"
            return out.define(
                self, form, np.array, *self.formula.flat, self.contents.dtype, self.contents.shape
            )
        return out.define(self, "{}[0].copy('K')", (self.contents,))
