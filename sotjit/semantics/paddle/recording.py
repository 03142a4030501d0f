"""Records calls of Paddle's ops as the nodes of one graph."""

from __future__ import annotations

import dataclasses
import math
import types
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sotjit.graph import marks, shapes, signatures, sizes, traits
from sotjit.graph.ir import Graph, Marks, Node, Var, leaves, map_leaves
from sotjit.graph.sizes import Sym
from sotjit.semantics.paddle import contents, saved_hooks
from sotjit.semantics.paddle.examples import Outcome, run_example
from sotjit.semantics.python.attributes import thread_namespace
from sotjit.semantics.python.folding import read_now
from sotjit.semantics.tracer import Tracer
from sotjit.steering import breaks
from sotjit.steering.breaks import Break
from sotjit.values.base import Constant, Opaque, Value, is_none
from sotjit.values.containers import Sequence, Slice
from sotjit.values.tensors import Array, Tensor

MAX_UNDO = 1 << 16  # The most elements of an input that are copied to undo a write.
_OP_MODULES = ("paddle.base.libpaddle.pir.ops", "paddle.base.libpaddle.eager.ops")


def is_op(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and function.__module__ in _OP_MODULES


@dataclasses.dataclass(frozen=True)
class Undo:
    """What to restore before CPython repeats the work of a graph that failed."""

    written: tuple[Tensor, ...] = ()
    drew: bool = False
    possible: bool = True


class Recorder:
    """`outcomes` holds each op's result. A restarted trace gets them again without running ops."""

    def __init__(self, t: Tracer, outcomes: list[tuple[str, Any]]) -> None:
        self.t, self.heap, self.env, self.outcomes = t, t.heap, t.heap.shapes, outcomes
        self.nodes: list[Node] = []
        self.count = 0
        self.grad_override: bool | None = None
        self.effects = Undo()  # Of all nodes so far.
        self.undo: Undo | None = None  # Of the nodes up to the last one that may fail.
        self.tensors: dict[Var, Tensor] = {}  # The arguments of the op being recorded.

    @property
    def grad_at_entry(self) -> bool:
        return read_now(self.t, core._has_grad).python()

    @property
    def grad_enabled(self) -> bool:
        return self.grad_at_entry if self.grad_override is None else self.grad_override

    # What the shape rules may ask.
    def holds(self, op: str, left: Any, right: Any) -> bool:
        return self.env.holds(op, left, right)

    def specialise(self, number: Any) -> Any:
        return self.env.specialise(number)

    def contents(self, var: Var) -> Any:
        return contents.contents(self.tensors[var])

    def record(self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        name = signatures.canonical(target, (), {})[0]
        if not traits.is_capturable(name) or not is_none(keywords.get("out", Constant(None))):
            raise Break(breaks.CALL, f"the op {name}")
        if len(self.nodes) >= breaks.MAX_NODES:
            raise Break(breaks.GRAPH_SIZE)
        self.tensors = {}
        args = tuple(self._argument(name, at, value) for at, value in enumerate(values))
        kwargs = {key: self._argument(name, key, value) for key, value in keywords.items()}
        node = self._node(target, args, kwargs)
        self.tensors = tensors = {var: self.tensors[var] for var in node.inputs}
        if node.grad_enabled and not all(var.meta.stop_gradient for var in node.inputs):
            saved_hooks.require_no_hooks(self.t)
        result = self._outcome(node)
        found = [leaf for leaf in leaves(result) if isinstance(leaf, Outcome)]
        if not found:
            if node.writes or node.random or result not in (NotImplemented, True, False):
                raise Break(breaks.CALL, f"the op {name}")
            return Constant(result)  # An operator that does not know its other operand.
        given = None
        if not (node.random or node.writes):
            given = contents.symbols_given(name, (node.args, node.kwargs), tensors)
        result_shapes = self._shapes(node, found)
        self._note_effects(node, found)
        results = [self._result(node, *pair, given) for pair in zip(found, result_shapes)]
        made = iter(results)
        tree = map_leaves(lambda leaf: next(made) if isinstance(leaf, Outcome) else leaf, result)
        node.outputs = tuple(getattr(leaf, "_var", None) for leaf in leaves(tree))
        if given and isinstance(tree, Tensor):
            tree.formula = contents.formula(name, node.params, tensors, tree)
        self.nodes.append(node)
        self.tensors = {}
        return self._value(tree)

    def _value(self, tree: Any) -> Value:
        if isinstance(tree, list | tuple):
            return Sequence(self.heap, type(tree), map(self._value, tree))
        return tree if isinstance(tree, Value) else self.heap.made(tree)

    def _argument(self, name: str, position: int | str, value: Value) -> Any:
        argument = self._plain(value)
        if position in traits.SIZING_INPUTS.get(name, ()):
            for var in leaves(argument):
                if isinstance(var, Var) and not self.tensors[var].is_known:
                    raise Break(breaks.TENSOR_VALUE, f"the size of {name}'s result")
        elif name in ("getitem", "setitem") and position == 1:
            return tuple(self._sizes(k) if isinstance(k, slice) else k for k in argument)
        elif traits.is_attribute(name, position):
            return self._sizes(argument)
        return argument

    def _plain(self, value: Value) -> Any:
        if isinstance(value, Tensor):
            self.tensors[value.var] = value
            return value.var
        if isinstance(value, Constant):
            number = value.number()
            return number if self._acts_as_symbol(value, number) else value.python()
        if isinstance(value, Sequence) and value.cls in (list, tuple, paddle.Size):
            return value.base(map(self._plain, value.forced()))
        if isinstance(value, Slice):
            return value.converted(self._plain)
        if issubclass(value.cls, paddle.base.libpaddle.Place) or isinstance(value, Array | Opaque):
            return value.python()
        if value.cls.__module__ == "numpy":
            raise Break(breaks.NUMPY, "array")
        return value.python()

    def _acts_as_symbol(self, value: Constant, number: Any) -> bool:
        """Whether a plain int or float that is given at run time does the same as the value."""
        dtypes = {var.meta.dtype for var in self.tensors}
        if value.cls is bool or (value.cls is np.int64 and "bool" in dtypes):
            return False
        if isinstance(number, Sym) and type(number.hint) is int and "int32" in dtypes:
            if not (self.holds("lt", number, 2**31) and self.holds("ge", number, -(2**31))):
                raise Break(breaks.UNSUPPORTED, "a number too large for its tensor")
        return True

    def _sizes(self, argument: Any, nested: bool = False) -> Any:
        """The argument with numbers in place of integer tensors, whose data must be known."""
        if isinstance(argument, list | tuple | slice):
            return map_leaves(lambda leaf: self._sizes(leaf, nested=True), argument)
        if not isinstance(argument, Var) or argument.meta.dtype not in ("int32", "int64"):
            return argument
        if (data := self.contents(argument)) is None:
            raise Break(breaks.TENSOR_VALUE, "a size or an axis")
        return data.item() if nested and data.size == 1 else data.tolist()

    def _node(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        name, params = signatures.canonical(target, args, kwargs)
        fixed = {k: v for k, v in (params or {}).items() if k not in shapes.SYMBOLIC_PARAMETERS}
        if params is None or any(isinstance(leaf, Sym) for leaf in leaves(fixed)):
            args, kwargs = map_leaves(self.specialise, (args, kwargs))
            name, params = signatures.canonical(target, args, kwargs)
        origin = self.t.origin()
        node = Node(name, target, args, kwargs, params, (), self.grad_enabled, marks=self._marks())
        node.filename, node.lineno = origin.filename, origin.lineno
        node.writes = tuple(v for v in traits.written(name, args, params) if isinstance(v, Var))
        node.views = name in traits.VIEWS or bool(node.writes and name != "batch_norm")
        node.random = traits.is_random(name, params)
        node.fallible = (
            traits.is_fallible(name, params, node.inputs)
            or any(None in var.meta.shape for var in node.inputs)
            or (node.grad_enabled and any(not var.meta.stop_gradient for var in node.writes))
        )
        return node

    def _marks(self) -> Marks:
        found = thread_namespace(self.t, self.heap.known(marks.active)).get("marks")
        value = found and found.force()
        return (
            Marks(*(item.python() for item in value.forced()))
            if isinstance(value, Sequence)
            else Marks()
        )

    def _outcome(self, node: Node) -> Any:
        at, self.count = self.count, self.count + 1
        if at < len(self.outcomes):
            name, result = self.outcomes[at]
            assert name == node.name, "the restarted trace took another path"
            return result
        self.outcomes.append((node.name, run_example(node, self.tensors)))
        return self.outcomes[-1][1]

    def _note_effects(self, node: Node, found: list[Outcome]) -> None:
        if node.fallible and not self.effects.possible:
            raise Break(breaks.IRREVERSIBLE, node.name)
        written, possible = self.effects.written, self.effects.possible
        for var in node.writes:
            tensor = self.tensors[var]
            storage, hints = tensor.storage, tuple(map(sizes.hint, var.meta.shape))
            after = found[0].meta if var is node.args[0] else var.meta._replace(shape=hints)
            reshaped = (after.shape, after.dtype) != (hints, var.meta.dtype)
            if reshaped and (storage.owner is tensor or storage.detached):
                raise Break(breaks.UNSUPPORTED, f"{node.name} on a tensor that others share")
            storage.written |= node.name != "set_stop_gradient"
            if owner := storage.owner:
                self.heap.unaliased[owner] = None
                small = math.prod(map(sizes.hint, owner.shape)) <= MAX_UNDO
                recorded = node.grad_enabled and not after.stop_gradient
                possible &= small and not recorded and node.name != "set_stop_gradient"
                written += (owner,) if possible and owner not in written else ()
        self.effects = Undo(written, self.effects.drew or node.random, possible)
        if node.fallible:
            self.undo = dataclasses.replace(self.effects, possible=True)

    def _shapes(self, node: Node, found: list[Outcome]) -> list[Any]:
        real = [outcome.meta.shape for outcome in found]
        for var in self.tensors:
            var.meta = var.meta._replace(shape=self.tensors[var].shape)
        if traits.is_sized_by_data(node):
            if node.name.startswith(("squeeze", "unbind", "unstack")):
                raise Break(breaks.DATA_SIZE)
            if node.name == "nonzero":
                return [(None, real[0][1])]
            if node.writes and node.name != "reshape_":
                return [node.writes[0].meta.shape]
            return [(None,) * len(shape) for shape in real]
        sized_by = [node.args[at] for at in traits.SIZING_INPUTS.get(node.name, ())]
        symbols = [
            *leaves((node.args, node.kwargs)),
            *(size for var in self.tensors for size in var.meta.shape),
            *(
                s
                for v in leaves(sized_by)
                if isinstance(v, Var)
                for s in self.tensors[v].given or ()
            ),
        ]
        symbols = [symbol for symbol in symbols if isinstance(symbol, Sym)]
        if symbols and (inferred := self._infer(node, real)):
            return inferred
        if symbols and node.params is None and (loose := self._without_rule(node, real)):
            node.fallible = True  # No guard says that the call is valid for other sizes.
            return loose
        for symbol in symbols:
            self.specialise(symbol)
        return real

    def _without_rule(self, node: Node, real: list[Any]) -> list[Any] | None:
        """Shapes that hold for all sizes, if they are evident or specialising has been in vain."""
        if node.name in traits.SIZING_INPUTS or not self.effects.possible or len(real) > 3:
            return None
        first = node.inputs[0].meta.shape
        like_first = node.name.removesuffix("_") in traits.LIKE_FIRST_INPUT
        if like_first and real == [tuple(map(sizes.hint, first))]:
            return [first]
        if node.writes:
            return None
        in_vain = not self.t.options.full_graph and self.env.keeps_changing(
            (node.filename, node.lineno), str(real)
        )
        return [(None,) * len(shape) for shape in real] if in_vain or not any(real) else None

    def _infer(self, node: Node, real: list[Any]) -> list[Any] | None:
        """The shapes by the op's rule, provided that they agree with the real ones."""
        rule = shapes.RULES.get(node.name.removesuffix("_"))
        inferred = rule(self, **node.params) if rule and node.params is not None else None
        if inferred is None:
            return None
        listed = inferred if isinstance(inferred, list) else [inferred]
        result = []
        for shape, truth in zip(listed + [None] * len(real), real):
            if shape is not None and tuple(map(sizes.hint, shape)) != truth:
                return None
            result.append(
                (None,) * len(truth) if shape is None else tuple(map(self._dimension, shape))
            )
        return result

    def _dimension(self, size: Any) -> Any:
        return self.env.simplify(size) if self.holds("ge", size, 2) else self.specialise(size)

    def _result(self, node: Node, outcome: Outcome, shape: Any, given: Any) -> Value:
        if outcome.meta.dtype == "unknown":
            return Opaque(paddle.Tensor, self.t.origin(), breaks.UNSUPPORTED, "an empty result")
        if outcome.same_as is not None:
            tensor = list(self.tensors.values())[outcome.same_as]
        else:
            tensor = Tensor(self.heap, paddle.Tensor)
            tensor.given = given
            if node.views:
                tensor.storage = self.tensors[node.inputs[0]].storage
                tensor.storage.detached |= node.name == "detach"
        self.heap.results += 1
        tensor.var = Var(f"t{self.heap.results}", outcome.meta._replace(shape=shape))
        tensor.example = outcome.example
        if tensor.given is None:  # Let the data go when the traced code drops the tensor.
            outcome.example = None
        return tensor

    def graph(self, outputs: list[Var]) -> Graph:
        """The finished graph, rewritten by the equalities that the guards establish."""
        used: dict[Var, None] = {}
        symbols: set[Sym] = set()

        def simplify(leaf: Any) -> Any:
            leaf = self.env.simplify(leaf)
            symbols.update(sizes.symbols_in(leaf))
            return leaf

        for node in self.nodes:
            used.update(dict.fromkeys([*node.inputs, *filter(None, node.outputs)]))
            node.args, node.kwargs, node.params = map_leaves(
                simplify, (node.args, node.kwargs, node.params)
            )
        for var in used:
            var.meta = var.meta._replace(shape=tuple(map(simplify, var.meta.shape)))
        inputs = [var for var in self.heap.inputs if var in used]
        graph = Graph(inputs, sorted(symbols, key=repr), self.nodes, outputs, self.grad_at_entry)
        graph.parameters = [var for var in inputs if self.heap.inputs[var].is_parameter]
        return graph
