"""Tensors, and NumPy arrays that the traced code made from constants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from sotjit.graph.ir import Meta, Var
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import Claim, Equals, Is
from sotjit.guards.sources import Attribute, Call, Method
from sotjit.steering import breaks
from sotjit.steering.breaks import Break
from sotjit.values.base import AbstractHeap, Builder, Constant, Object, Value

CPU_ONLY = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)


@dataclass(eq=False)
class Storage:
    """Memory that a tensor and its possible views share. `owner` is the input that it came with."""

    owner: Tensor | None = None
    written: bool = False
    detached: bool = False  # A detached tensor shares even its shape with the original.


class Tensor(Object):
    """`example` holds its data in the traced call, so that Paddle itself tells each op's result.

    If it was computed from constants alone, `given` is not None: the example is then its value in
    every call in which those symbols are the same. `formula` may give that value in terms of them.
    """

    example: Any = None
    given: frozenset[Sym] | None = None
    formula: Any = None
    _var: Var | None = None

    def __init__(self, heap: AbstractHeap, cls: type) -> None:
        super().__init__(heap, cls)
        self.storage = Storage()

    @property
    def var(self) -> Var:
        """Its name in the graph. The first use makes an external tensor an input."""
        if self._var is None:
            self._var = self._become_input()
        return self._var

    @var.setter
    def var(self, var: Var) -> None:
        self._var = var

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.heap.shapes.simplify, self.var.meta.shape))

    @property
    def is_known(self) -> bool:
        return self.given is not None and not self.storage.written

    @property
    def is_parameter(self) -> bool:
        return issubclass(self.cls, paddle.base.framework.EagerParamBase)

    def _become_input(self) -> Var:
        real, source, guards, raw = self.real, self.source, self.heap.guards, paddle.Tensor
        assert source
        empty = 0 in real.shape
        if not raw.is_dense(real) or not (empty or raw._is_initialized(real)):
            raise Break(breaks.UNSUPPORTED, "a sparse, distributed or uninitialised tensor")
        for test in ("is_dense",) if empty else ("is_dense", "_is_initialized"):
            guards.require(Claim(source, "is a dense tensor", Method(source, test)))
        shape = self.heap.shapes.input_shape(source, list(real.shape), static=self.is_parameter)
        guards.require(Is(Attribute(source, "dtype"), real.dtype))
        guards.require(Is(Attribute(source, "stop_gradient"), real.stop_gradient))
        if not CPU_ONLY:
            guards.require(Equals(Attribute(source, "_place_str"), real._place_str))
        self.example = detached(real)
        self.storage.owner = self
        var = Var(f"x{len(self.heap.inputs)}", meta_of(real)._replace(shape=shape))
        self.heap.inputs[var] = self
        return var

    def python(self) -> Any:
        raise Break(breaks.TENSOR_VALUE, "this call")

    def create(self, out: Builder) -> str:
        return out.define(self, "{}", self.var)


class Array(Object):
    """A NumPy array with known contents. Only functions that leave it unchanged may use it.

    If it came from a tensor of sizes, `formula` has those as symbols.
    """

    def __init__(self, heap: AbstractHeap, contents: Any, formula: Any = None) -> None:
        super().__init__(heap, type(contents))
        self.contents, self.formula = contents, formula
        contents.flags.writeable = False

    def python(self) -> Any:
        for size in () if self.formula is None else self.formula.flat:
            self.heap.shapes.specialise(size)
        return self.contents

    def rows(self) -> list[Value]:
        if self.formula is None or self.contents.ndim != 1:
            return list(map(self.heap.made, self.python()))
        rows: list[Any] = []
        for real, size in zip(self.contents, self.formula):
            rows.append(self.heap.number(size) if isinstance(size, Sym) else Constant(real))
            if isinstance(size, Sym):
                rows[-1].real, rows[-1].cls = real, type(real)
                rows[-1].source = Call(type(real), (size,))
        return rows

    def create(self, out: Builder) -> str:
        if self.formula is not None:
            form = f"{{}}([{'{}, ' * self.formula.size}], {{}}).reshape({{}})"
            return out.define(
                self, form, np.array, *self.formula.flat, self.contents.dtype, self.contents.shape
            )
        return out.define(self, "{}[0].copy('K')", (self.contents,))


def meta_of(tensor: Any) -> Meta:
    device = "cpu" if CPU_ONLY else tensor._place_str.removeprefix("Place(").removesuffix(")")
    return Meta(tuple(tensor.shape), tensor.dtype.name.lower(), tensor.stop_gradient, device)


def detached(tensor: Any) -> Any:
    """The same data and `stop_gradient`, with no hooks and no autograd history."""
    result = paddle.Tensor.detach(tensor)
    result.stop_gradient = tensor.stop_gradient
    return result
