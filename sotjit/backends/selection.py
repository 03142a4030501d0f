"""Picks the backend for a graph."""

from __future__ import annotations

import math

from sotjit.backends import eager, native, pir
from sotjit.config import Options
from sotjit.graph import tapes
from sotjit.graph.ir import Compiled, Graph

_FEW_OPS, _FEW_ELEMENTS = 6, 2**14


def compile_graph(graph: Graph, options: Options) -> Compiled:
    backend = options.backend
    if callable(backend):
        return Compiled(backend(graph))
    if backend == "eager":
        return eager.compile_graph(graph)
    if backend == "auto" and not _is_on_cpu(graph):
        return _left_eager(graph, "its graph has tensors that are not on the CPU")
    if backend == "auto" and options.precision == "fp32" and _is_tiny_loss(graph):
        return _left_eager(graph, "its graph is a loss too small to gain from compiling")
    if backend == "pir":
        return pir.compile_graph(graph)
    return native.compile_graph(graph, options)


def _left_eager(graph: Graph, reason: str) -> Compiled:
    return Compiled(eager.compile_graph(graph).run, reasons=dict.fromkeys(graph.nodes, reason))


def _is_tiny_loss(graph: Graph) -> bool:
    """Whether the graph is a loss of so few ops that eager autograd beats compiled code."""
    if len(graph.nodes) > _FEW_OPS or tapes.trains(graph.nodes):
        return False
    shapes = [
        var.meta.shape for node in graph.nodes for var in (*node.inputs, *node.outputs) if var
    ]
    is_fixed = all(type(size) is int for shape in shapes for size in shape)
    learns = any(not var.meta.stop_gradient for var in graph.parameters)
    tracked = [var.meta.shape for var in graph.outputs if not var.meta.stop_gradient]
    is_loss = is_fixed and tracked and all(math.prod(shape) == 1 for shape in tracked)
    return bool(is_loss and learns) and sum(map(math.prod, shapes)) <= _FEW_ELEMENTS


def _is_on_cpu(graph: Graph) -> bool:
    results = (var for node in graph.nodes for var in node.outputs if var)
    return all(var.meta.device == "cpu" for var in (*graph.inputs, *results))
