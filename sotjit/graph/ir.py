"""The IR: a list of Paddle's own calls in program order, with what is known about each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sotjit.graph.dtypes import FLOATS, INTEGERS
from sotjit.graph.schema import NO_SCHEMA, OpSchema
from sotjit.graph.sizes import Sym


class Meta(NamedTuple):
    """What is known about a tensor before the graph runs. Its strides are not.

    A size is an int, a `Sym`, or None where it depends on data. At run time a `Sym` is at least 2,
    or for the native backend and in a saved model's graph at least 1.
    """

    shape: tuple[Any, ...]
    dtype: str  # As in "float32", "bool" or "bfloat16".
    stop_gradient: bool = True
    device: str = "cpu"

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]"


@dataclass(eq=False)
class Var:
    """A tensor in a graph: one of its inputs, or the result of one node."""

    name: str
    meta: Meta

    def __repr__(self) -> str:
        return self.name


class Marks(NamedTuple):
    """What the user's markers say about the ops inside them."""

    device_index: int | None = None
    stage: int | None = None
    half: bool = False
    strategy: tuple[tuple[int, ...], ...] | None = None
    recomputed: int | None = None  # Which call of `recompute` they are in.


@dataclass(eq=False)
class Node:
    """One eager call, `target(*args, **kwargs)`, where `Var`s and `Sym`s stand in for values.

    `name` and `params` say the same in the form of its record `op`; `params` is None for a call
    that has no such form. `outputs` matches the leaves of the call's result, with None for a leaf
    that is no tensor. An in-place call returns the very object that it wrote, and the graph then
    knows that object by the new `Var`.
    """

    name: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: dict[str, Any] | None
    outputs: tuple[Var | None, ...]
    grad_enabled: bool = True
    writes: tuple[Var, ...] = ()  # The arguments that it changes in place.
    views: bool = False  # Its results may share memory with its first tensor argument.
    random: bool = False  # It draws from Paddle's generator.
    fallible: bool = False  # It may raise on some data, so it runs even if its result is unused.
    marks: Marks = Marks()
    filename: str = ""
    lineno: int = 0
    op: OpSchema = NO_SCHEMA
    rule_applies: bool = True  # Its rule has accepted the call, so it may be compiled.

    @property
    def inputs(self) -> list[Var]:
        found = []
        for arg in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(arg) is Var:
                found.append(arg)
            elif type(arg) not in _ATOMS:
                found += [leaf for leaf in leaves(arg) if type(leaf) is Var]
        return found

    @property
    def saved_tensors(self) -> list[Var]:
        """The tensors that must not change between the eager call and its gradient."""
        outputs, inputs = [var for var in self.outputs if var], self.inputs
        if not self.grad_enabled or all(var.meta.stop_gradient for var in outputs):
            return []
        saves, dtype = self.op.saves.split(), outputs[0].meta.dtype
        named = inputs if "inputs" in saves else [(self.params or {}).get(name) for name in saves]
        # Masks and indices are always kept. Of a converted input, only its copy is.
        saved = [var for var in named if isinstance(var, Var) and var.meta.dtype == dtype]
        saved += [var for var in inputs if self._indexes_with(var.meta)]
        return saved + (outputs[:1] if "output" in saves else [])

    def _indexes_with(self, operand: Meta) -> bool:
        """Arithmetic promotes its operands. A subscript becomes int64, or a number if it is 0-d."""
        if self.op.subscripts and operand.dtype in INTEGERS:
            return operand.dtype == "int64" and bool(operand.shape)
        return not self.op.binary and operand.dtype not in FLOATS

    @property
    def index(self) -> int | None:
        return self.marks.device_index

    @property
    def stage(self) -> int | None:
        return self.marks.stage

    def __str__(self) -> str:
        results = ", ".join(f"{var}: {var.meta}" if var else "_" for var in self.outputs)
        words = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{results or '_'} = {self.name}({', '.join(words)})"


@dataclass(eq=False)
class Graph:
    """A backend compiles this to a function of (*inputs, *symbols) that returns the outputs.

    The outputs are distinct results of nodes. Any two inputs may share memory at run time. The
    function is called in the grad mode `grad_enabled`, and must leave that mode as it found it.
    """

    inputs: list[Var] = field(default_factory=list)
    symbols: list[Sym] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Var] = field(default_factory=list)
    grad_enabled: bool = True
    parameters: list[Var] = field(default_factory=list)  # The inputs that `freeze` is about.
    numbers: list[Var] = field(default_factory=list)  # Outputs that may be given as their `item()`.
    # All that is assumed of the symbols. With None, a backend may rely on their hints alone.
    conditions: str | None = None

    def __str__(self) -> str:
        header = [*(f"{var}: {var.meta}" for var in self.inputs), *map(repr, self.symbols)]
        lines = [*map(str, self.nodes), f"return {', '.join(map(repr, self.outputs))}"]
        return f"graph({', '.join(header)}):\n" + "\n".join(f"    {line}" for line in lines)


@dataclass(frozen=True)
class Compiled:
    """A backend's result. Nodes in none of `groups` run as their eager calls."""

    run: Callable[..., Sequence[Any]]
    groups: Sequence[Sequence[Node]] = ()  # For each kernel, the nodes whose work it does.


_ATOMS = frozenset({Var, Meta, Sym, int, float, bool, str, type(None)})  # The commonest leaves.


def leaves(tree: Any) -> Iterator[Any]:
    """The leaves of nested lists, tuples, dicts and slices. A `Meta` is a leaf."""
    found: list[Any] = []
    _collect((tree,), found)
    return iter(found)


def _collect(trees: Iterable[Any], found: list[Any]) -> None:
    for tree in trees:
        if type(tree) in _ATOMS:
            found.append(tree)
        elif isinstance(tree, (list, tuple)):
            _collect(tree, found)
        elif isinstance(tree, dict):
            _collect(tree.values(), found)
        elif isinstance(tree, slice):
            _collect((tree.start, tree.stop, tree.step), found)
        else:
            found.append(tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each of its leaves."""
    if type(tree) in _ATOMS:
        return function(tree)
    if isinstance(tree, (list, tuple)):
        items = [function(x) if type(x) in _ATOMS else map_leaves(function, x) for x in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {
            key: function(x) if type(x) in _ATOMS else map_leaves(function, x)
            for key, x in tree.items()
        }
    if isinstance(tree, slice):
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)
