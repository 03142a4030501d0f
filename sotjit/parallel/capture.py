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

Runner = Callable[[Graph, Sequence[Any]], Sequence[Any]]
_current = threading.local()


class PlanError(ValueError):
    """The marks or strategies cannot be carried out."""


class _Escape(BaseException):
    """Carries an error past the JIT, which answers an Exception by running the code eagerly."""


def where(node: Node) -> str:
    return f"{node.name} at {node.filename}:{node.lineno}"


def dependents(graph: Graph, sources: Collection[Var]) -> set[Var]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(filter(None, node.outputs))
    return found


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among the arguments that have a first dimension and are not parameters."""
    tensors = {id(x): x for x in leaves((args, kwargs)) if isinstance(x, paddle.Tensor)}
    return [x for x in tensors.values() if x.ndim and not isinstance(x, Parameter)]


def among(graph: Graph, tensors: Sequence[Any], chosen: Sequence[Any]) -> frozenset[Var]:
    """The inputs whose tensor is one of `chosen`."""
    ids = set(map(id, chosen))
    return frozenset(var for var, tensor in zip(graph.inputs, tensors) if id(tensor) in ids)


class _Backend:
    """Each one has a cache of its own."""

    def __call__(self, graph: Graph) -> Callable[..., Sequence[Any]]:
        return lambda *tensors: _current.run(graph, tensors)

    @staticmethod
    def shape_of(tensor: Any) -> list[int]:
        return list(_current.shapes.get(id(tensor), tensor.shape))


class Captured:
    """A callable with the attributes of `target`, whose graph a subclass runs in its own way."""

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
        shapes: Sequence[tuple[Any, Sequence[int]]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The traced code sees each tensor of `shapes` at that shape. `runner` sees it as it is."""
        ran = []

        def run(graph: Graph, tensors: Sequence[Any]) -> Sequence[Any]:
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
