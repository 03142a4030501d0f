"""A linked graph that is only one segment, which another executable can therefore call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends.native.codegen.assemble import Routine
from sotjit.backends.native.codegen.calls import Caller, Operand
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.frozen import DerivedInputs, Frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.graph import sizes
from sotjit.graph.ir import Graph, Meta, Node


@dataclasses.dataclass(frozen=True, eq=False)
class PlainLoader:
    """Loads a segment whose function is only its executable."""

    executable: Executable

    def __call__(self) -> Callable[..., Any]:
        return load(self.executable)


class Stored(NamedTuple):
    """A dense tensor of fixed shape in the calling executable."""

    buffer: Buffer
    shape: tuple[int, ...]

    @staticmethod
    def like(meta: Meta, space: str) -> Stored:
        return Stored(Buffer(space, sizes.product(meta.shape), meta.dtype), meta.shape)

    @property
    def meta(self) -> Meta:
        return Meta(self.shape, self.buffer.dtype)


class SoleSegment(NamedTuple):
    """The `graph` consists of `node`, which runs `executable`, through `frozen` if it has that."""

    graph: Graph
    node: Node
    executable: Executable
    frozen: Frozen | None

    @staticmethod
    def of(graph: Graph, node: Node, function: Callable[..., Any]) -> SoleSegment | None:
        """None if `function`, which `node` has loaded, does more than run one executable."""
        if node.defines or graph.numbers:
            return None
        if isinstance(function, Frozen):
            is_checked = function.finite  # Python must look at those inputs before each call.
            return None if is_checked else SoleSegment(graph, node, function.executable, function)
        if isinstance(node.target, PlainLoader):
            return SoleSegment(graph, node, node.target.executable, None)
        return None

    def derived_inputs(self, tensors: Sequence[paddle.Tensor | None]) -> DerivedInputs | None:
        """The executable's further inputs. Of the graph's `tensors`, only the weights are read."""
        if self.frozen is None:
            return DerivedInputs((), ())
        given = dict(zip(self.graph.inputs, tensors))
        return self.frozen.derived_inputs([given[var] for var in self.node.inputs])

    def add_to(
        self,
        caller: Caller,
        inputs: Sequence[Stored],
        derived: Sequence[Sequence[Buffer]],
        symbols: Sequence[int],
    ) -> list[Stored]:
        """Make `caller` run the graph at fixed sizes, and return where the graph's outputs lie.

        `derived` has a buffer for each of the leading and the trailing derived inputs.
        """
        known, values = dict(zip(self.graph.inputs, inputs)), dict(zip(self.graph.symbols, symbols))
        made = [var for var in self.node.outputs if var]
        for var in made:
            shape = tuple(sizes.substitute(n, values) for n in var.meta.shape)
            known[var] = Stored.like(var.meta._replace(shape=shape), "arena")
        (leading, trailing), given = derived, self.node.inputs
        buffers = [*leading, *(known[var].buffer for var in given), *trailing]
        buffers += (known[var].buffer for var in made)
        numbers = [sizes.substitute(x, values) for x in self.node.args[len(given) :]]
        caller.call(_at_fixed_sizes(self.executable, numbers), [*map(Operand, buffers)])
        return [known[var] for var in self.graph.outputs]


def _at_fixed_sizes(executable: Executable, symbols: Sequence[sizes.Number]) -> Routine:
    signature = executable.signature
    names = sizes.NAMESPACE | dict(zip(signature.symbols, symbols))
    numbers = (eval(text, names) for text in signature.scalars)
    scalars = [Buffer("scalar", 1, "float64" if type(x) is float else "int64", x) for x in numbers]
    return Routine(executable, scalars, [eval(text, names) for text in signature.sizes])
