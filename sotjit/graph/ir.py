"""The graph IR: Paddle's op calls in program order, with their shapes, dtypes and effects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sotjit.graph.dtypes import FLOATS, INTEGERS, ITEM_SIZES, real_of
from sotjit.graph.schema import NO_SCHEMA, OpSchema
from sotjit.graph.sizes import Sym, hint


class Meta(NamedTuple):
    """A tensor's static type: its shape, dtype, `stop_gradient` and device, but not its strides.

    A size is an int, a `Sym`, or None where it depends on data. At run time a `Sym` is at least 2,
    or at least 1 for the native backend and in a saved model's graph.
    """

    shape: tuple[Any, ...]
    dtype: str  # As in "float32", "bool" or "bfloat16".
    stop_gradient: bool = True
    device: str = "cpu"

    @property
    def item_size(self) -> int:
        return ITEM_SIZES.get(self.dtype, 8)

    @property
    def traced_bytes(self) -> int:
        """The tensor's size in the traced call. An axis of unknown length counts as 1."""
        return math.prod(hint(n) or 1 for n in self.shape) * self.item_size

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
    """The placement and precision that directives such as `shard_guard` ask for on a node."""

    device_index: int | None = None
    stage: int | None = None
    half: bool = False
    strategy: tuple[tuple[int, ...], ...] | None = None
    recomputed: int | None = None  # Identifies the enclosing call of `recompute`, if any.


class Definition(NamedTuple):
    """Says that a data size, `symbol`, is `node.outputs[output].shape[axis]` (data_sizes.py)."""

    symbol: Sym
    output: int
    axis: int


@dataclass(eq=False)
class Node:
    """One op call, `target(*args, **kwargs)`, with `Var`s for tensors and `Sym`s for symbols.

    `params` has the same arguments by the parameter names of the schema `op`, or is None if the
    call does not match the schema. `outputs` matches the leaves of the call's result, with None for
    a leaf that is not a tensor. An in-place op returns the object that it wrote, which the graph
    then knows by the new `Var`.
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
    rule_applies: bool = True  # The op's shape rule accepted the call, so it may be compiled.
    defines: tuple[Definition, ...] = ()  # The symbols that get their values from its results.

    @property
    def inputs(self) -> list[Var]:
        found: list[Var] = []
        for arg in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(arg) is Var:
                found.append(arg)
            elif type(arg) not in _ATOMS:
                _collect_vars((arg,), found)
        return found

    @property
    def saved_tensors(self) -> list[Var]:
        """The tensors that eager saves for this node's backward pass, which must not change."""
        outputs, inputs = [var for var in self.outputs if var], self.inputs
        if not self.grad_enabled or all(var.meta.stop_gradient for var in outputs):
            return []
        saves, dtype = self.op.saves.split(), outputs[0].meta.dtype
        named = inputs if "inputs" in saves else [(self.params or {}).get(name) for name in saves]
        # Masks and indices are always saved. For an input that is cast, only the copy is.
        uncast = str if self.op.binary else real_of
        saved = [x for x in named if isinstance(x, Var) and uncast(x.meta.dtype) == uncast(dtype)]
        unsaved = [(self.params or {}).get(name) for name in self.op.unsaved.split()]
        saved += [var for var in inputs if self._indexes_with(var.meta) and var not in unsaved]
        return saved + (outputs if "outputs" in saves else outputs[: "output" in saves])

    def _indexes_with(self, operand: Meta) -> bool:
        """Whether eager uses an operand as a mask or index as it is, without converting it.

        Arithmetic promotes its operands. A subscript becomes int64, or a number if it is 0-d.
        """
        if self.op.subscripts and operand.dtype in INTEGERS:
            return operand.dtype == "int64" and bool(operand.shape)
        return not self.op.binary and real_of(operand.dtype) not in FLOATS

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


class Donation(NamedTuple):
    """Inputs that nothing refers to after a call in which the symbol `flag` is true."""

    inputs: tuple[Var, ...]
    flag: Sym


@dataclass(eq=False)
class Graph:
    """A traced computation, which a backend compiles to a function of `(*inputs, *symbols)`.

    That function returns the outputs, which are distinct results of nodes. Any two inputs may share
    memory at run time. The function is called in the grad mode `grad_enabled`, and must leave that
    mode as it found it. The symbols that nodes define are not among `symbols`.
    """

    inputs: list[Var] = field(default_factory=list)
    symbols: list[Sym] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Var] = field(default_factory=list)
    grad_enabled: bool = True
    parameters: list[Var] = field(default_factory=list)  # The inputs that are a model's weights.
    numbers: list[Var] = field(default_factory=list)  # Outputs that may be given as their `item()`.
    # The assumptions on the symbols, as text. If None, a backend may rely on their hints alone.
    conditions: str | None = None
    donation: Donation | None = None

    def __str__(self) -> str:
        header = [*(f"{var}: {var.meta}" for var in self.inputs), *map(repr, self.symbols)]
        lines = [
            *(x for node in self.nodes for x in _lines_of(node)),
            f"return {', '.join(map(repr, self.outputs))}",
        ]
        return f"graph({', '.join(header)}):\n" + "\n".join(f"    {line}" for line in lines)


def _lines_of(node: Node) -> Iterator[str]:
    yield str(node)
    if body := getattr(node.target, "body", None):  # Of a loop.
        yield from (f"    {line}" for line in str(body.graph()).splitlines())


@dataclass(frozen=True)
class Compiled:
    """A graph as compiled by a backend. Nodes that are in none of `groups` run eagerly."""

    run: Callable[..., Sequence[Any]]
    groups: Sequence[Sequence[Node]] = ()  # For each kernel, the nodes whose work it does.
    reasons: Mapping[Node, str] = field(default_factory=dict)  # Why each eager node is eager.


_ATOMS = frozenset({Var, Meta, Sym, int, float, bool, str, type(None)})  # The commonest leaves.


def leaves(tree: Any) -> Iterator[Any]:
    """The leaves of nested lists, tuples, dicts and slices. A `Meta` is a leaf."""
    found: list[Any] = []
    _collect(tree if type(tree) is tuple else (tree,), found)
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


def _collect_vars(trees: Iterable[Any], found: list[Var]) -> None:
    for tree in trees:
        if type(tree) is Var:
            found.append(tree)
        elif type(tree) in _ATOMS:
            continue
        elif type(tree) in (list, tuple):
            _collect_vars(tree, found)
        else:
            found += [leaf for leaf in leaves(tree) if type(leaf) is Var]


def with_vars(tree: Any, names: Mapping[Var, Var]) -> Any:
    """A copy of `tree` in which each `Var` is replaced. It is quicker than `map_leaves`."""
    if type(tree) is Var:
        return names[tree]
    if type(tree) in _ATOMS:
        return tree
    if type(tree) in (tuple, list):
        return type(tree)([with_vars(item, names) for item in tree])
    if type(tree) is dict:
        return {key: with_vars(item, names) for key, item in tree.items()}
    return map_leaves(lambda leaf: names[leaf] if type(leaf) is Var else leaf, tree)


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
