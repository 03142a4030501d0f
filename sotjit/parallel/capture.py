"""Traces a function as one graph, at shapes other than those of the tensors that it is given."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import paddle

from sotjit.api import symbolic_translate
from sotjit.graph.ir import Graph, Node, Var, leaves
from sotjit.paddle_compat.tensors import Parameter

Runner = Callable[[Graph, Sequence[paddle.Tensor]], Sequence[paddle.Tensor]]
_current = threading.local()


class PlanError(ValueError):
    """A function cannot be sharded or pipelined as its marks and strategies ask."""


class _Escape(BaseException):
    """Carries an error past the JIT, which answers an Exception by running the code eagerly."""


def where(node: Node) -> str:
    return f"{node.name} at {node.filename}:{node.lineno}"


def dependents(graph: Graph, sources: Collection[Var]) -> set[Var]:
    """The `sources`, and all tensors of the graph that are computed from them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(filter(None, node.outputs))
    return found


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[paddle.Tensor]:
    """The tensors among the arguments that have a first dimension and are not parameters."""
    tensors = {id(x): x for x in leaves((args, kwargs)) if isinstance(x, paddle.Tensor)}
    return [x for x in tensors.values() if x.ndim and not isinstance(x, Parameter)]


def among(
    graph: Graph, tensors: Sequence[paddle.Tensor], chosen: Sequence[paddle.Tensor]
) -> frozenset[Var]:
    """The graph inputs whose real tensor, given in `tensors`, is one of `chosen`."""
    ids = set(map(id, chosen))
    return frozenset(var for var, tensor in zip(graph.inputs, tensors) if id(tensor) in ids)


class _Backend:
    """A backend that hands each graph to the current thread's runner instead of compiling it.

    Each `Captured` makes its own instance, so that it gets a code cache of its own.
    """

    def __call__(self, graph: Graph) -> Callable[..., Sequence[paddle.Tensor]]:
        return lambda *tensors: _current.run(graph, tensors)

    @staticmethod
    def shape_of(tensor: paddle.Tensor) -> list[int]:
        return list(_current.shapes.get(id(tensor), tensor.shape))


class Captured:
    """Wraps a function or Layer so that a subclass can run its traced graph in its own way.

    Attribute lookups are forwarded to the wrapped `target`.
    """

    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target
        self._translated = symbolic_translate(
            target, backend=_Backend(), full_graph=True, dynamic=False
        )
        if self._translated is target:
            raise PlanError("this needs a traced graph, so it cannot run under SOTJIT_DISABLE")
        if not isinstance(target, paddle.nn.Layer):
            functools.update_wrapper(self, target, updated=())  # type: ignore[arg-type]

    def __get__(self: Any, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._target, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)

    def _call(
        self,
        runner: Runner,
        shapes: Sequence[tuple[paddle.Tensor, Sequence[int]]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the target, with `runner` executing its one graph.

        `shapes` pairs tensors with the shapes to trace them at. `runner` gets the real tensors.
        """
        ran = []

        def run(graph: Graph, tensors: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
            ran.append(graph)
            try:
                return runner(graph, tensors)
            except Exception as error:
                raise _Escape(error) from None

        _current.run, _current.shapes = run, {id(tensor): shape for tensor, shape in shapes}
        try:
            result = self._translated(*args, **kwargs)
        except _Escape as escape:
            raise escape.args[0] from escape.args[0].__cause__
        finally:
            _current.run, _current.shapes = None, {}
        if len(ran) != 1:
            raise PlanError(f"{self._target!r} gave {len(ran)} graphs, but this needs exactly one")
        return result
