"""A linked graph that consists only of segments, so that another executable can call it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.backends.native.codegen.assemble import BufferInterface, Routine
from sotjit.backends.native.codegen.calls import Caller, Operand
from sotjit.backends.native.executable import float_formulas, size_parsing
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.runtime.frozen import DerivedInputs, Frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.sizes import Number, Sym


@dataclasses.dataclass(frozen=True, eq=False)
class PlainLoader:
    """Loads a segment whose function is only its executable."""

    executable: Executable

    def __call__(self) -> Callable[..., Any]:
        return load(self.executable)


class WithFallback:
    """A segment that updates its inputs. Whenever it declines, `other()`'s result is called.

    The first `skipped` arguments are only for that fallback.
    """

    def __init__(
        self,
        loader: Callable[[], Callable[..., Any]],
        skipped: int,
        other: Callable[[], Callable[..., Any]],
    ) -> None:
        self.loader, self.skipped = loader, skipped
        self.run, self.replay = loader(), functools.cache(other)

    def __call__(self, *args: Any) -> Any:
        results = self.run(*args[self.skipped :])
        return self.replay()(*args) if results is None else results


class LinkedSegment(NamedTuple):
    """A `node` that runs `executable` on `inputs`, through `frozen` if it has that."""

    node: Node
    inputs: Sequence[Var]
    executable: Executable
    frozen: Frozen | None

    @staticmethod
    def of(node: Node, function: Callable[..., Any]) -> LinkedSegment | None:
        """None if `function`, which `node` has loaded, does more than run one executable."""
        if node.defines:
            return None
        loader, inputs = node.target, [*node.inputs]
        if isinstance(function, WithFallback):
            loader, inputs, function = function.loader, inputs[function.skipped :], function.run
        if isinstance(function, Frozen):
            return LinkedSegment(node, inputs, function.executable, function)
        if isinstance(loader, PlainLoader):
            return LinkedSegment(node, inputs, loader.executable, None)
        return None

    @property
    def is_checked(self) -> bool:
        """Whether Python tests its inputs for infinities before each call."""
        return bool(self.frozen and self.frozen.finite)

    def as_routine(self) -> Routine:
        """The executable, with its numbers in terms of the graph's symbols."""
        signature = self.executable.signature
        given = self.node.args[len(self.node.inputs) :]
        parse = functools.partial(size_parsing.parse, names=dict(zip(signature.symbols, given)))
        scalars = [_scalar(parse(text)) for text in signature.scalars]
        return Routine(self.executable, scalars, [*map(parse, signature.sizes)])


def _scalar(number: Number) -> Buffer:
    """A float that a formula can give is passed as the integer with its bits."""
    if type(sizes.hint(number)) is not float:
        return Buffer("scalar", 1, "int64", number)
    if isinstance(number, Sym) and (bits := float_formulas.on_words(number)):
        return Buffer("scalar", 1, "int64", bits)
    return Buffer("scalar", 1, "float64", number)


class CallableGraph(NamedTuple):
    """A caller must give the inputs that it updates dense memory of their own."""

    graph: Graph
    segments: Sequence[LinkedSegment]

    @staticmethod
    def of(graph: Graph, functions: Mapping[Node, Callable[..., Any]]) -> CallableGraph | None:
        """None if the graph needs Python. `functions` has the function of each of its segments."""
        nodes = [x for x in graph.nodes if not functionalize.is_version_bump(x)]
        if graph.numbers or any(x not in functions for x in nodes):
            return None
        if len({*graph.inputs, *graph.outputs}) < len(graph.inputs) + len(graph.outputs):
            return None
        segments = [each for x in nodes if (each := LinkedSegment.of(x, functions[x]))]
        is_whole = len(segments) == len(nodes) and not any(x.is_checked for x in segments)
        return CallableGraph(graph, segments) if is_whole else None

    @property
    def parameter_indices(self) -> list[int]:
        """The positions of the inputs from which the segments derive further ones."""
        frozen = ((x.inputs, x.frozen.parameter_indices) for x in self.segments if x.frozen)
        weights = {inputs[k] for inputs, indices in frozen for k in indices}
        return [k for k, var in enumerate(self.graph.inputs) if var in weights]

    def derived_inputs(self, tensors: Sequence[paddle.Tensor | None]) -> list[DerivedInputs] | None:
        """The further inputs of each segment. Of the graph's `tensors`, only weights are read."""
        given, found = dict(zip(self.graph.inputs, tensors)), []
        for _, inputs, _, frozen in self.segments:
            derived = frozen.derived_inputs([*map(given.get, inputs)]) if frozen else _UNDERIVED
            if derived is None:
                return None
            found.append(derived)
        return found

    def routine(
        self, derived: Sequence[DerivedInputs], target: Target, symbols: Sequence[Sym] = ()
    ) -> Routine:
        """One executable for the graph.

        It takes the graph's inputs, and then the leading and trailing ones of each of `derived`.
        Python would pass it the `symbols`.
        """
        graph, caller, buffers = self.graph, Caller(), dict[Var, Buffer]()

        def place(var: Var, space: str) -> Buffer:
            new = Buffer(space, sizes.product(var.meta.shape), var.meta.dtype)
            return buffers.setdefault(var, new)

        inputs = [place(var, "input") for var in graph.inputs]
        outputs = [(place(var, "output"), var.meta.shape) for var in graph.outputs]
        for segment, parts in zip(self.segments, derived):
            leading, trailing = ([Buffer("input", 1, "uint8") for _ in each] for each in parts)
            inputs += leading + trailing
            taken = [*leading, *(buffers[var] for var in segment.inputs), *trailing]
            made = [place(var, "arena") for var in segment.node.outputs if var]
            caller.call(segment.as_routine(), [*map(Operand, taken + made)])
        return caller.finish(BufferInterface(inputs, outputs, symbols), target)


def in_order(derived: Sequence[DerivedInputs]) -> list[Any]:
    """The derived inputs of a graph's segments, as its `routine` takes them."""
    return [x for each in derived for part in each for x in part]


_UNDERIVED = DerivedInputs((), ())
