"""Turns the values that are passed to an op into what the graph builder takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Sym
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import Place
from sotjit.values.base import Constant, Opaque, Value
from sotjit.values.containers import Sequence, Slice
from sotjit.values.tensors import ConstantArray, Tensor


class Arguments:
    """Converts the symbolic arguments of one op call into the graph builder's operands.

    `tensors` collects the tensors among those converted so far.
    """

    def __init__(self, assumptions: Assumptions) -> None:
        self.holds = assumptions.holds
        self.tensors: dict[Var, Tensor] = {}

    def plain(self, value: Value) -> Any:
        if isinstance(value, Tensor):
            self.tensors[value.var] = value
            return value.handle
        if isinstance(value, Constant):
            number = value.number()
            return number if self._acts_as_symbol(value, number) else value.python()
        if isinstance(value, Sequence) and value.cls in (list, tuple, versions.Size):
            return value.base(map(self.plain, value.forced()))
        if isinstance(value, Slice):
            return value.converted(self.plain)
        if issubclass(value.cls, Place) or isinstance(value, ConstantArray | Opaque):
            return value.python()
        if value.cls.__module__ == "numpy":
            raise Break(graph_breaks.NUMPY, "array")
        return value.python()

    def _acts_as_symbol(self, value: Constant, number: Any) -> bool:
        """Whether passing this constant to the op as a plain int or float keeps its meaning."""
        dtypes = {var.meta.dtype for var in self.tensors}
        if value.cls is bool or (value.cls is np.int64 and "bool" in dtypes):
            return False
        if isinstance(number, Sym) and type(number.hint) is int and "int32" in dtypes:
            if not (self.holds("lt", number, 2**31) and self.holds("ge", number, -(2**31))):
                raise Break(graph_breaks.UNSUPPORTED, "a number too large for its tensor")
        return True
