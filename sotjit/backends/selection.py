"""Picks the backend for a graph."""

from __future__ import annotations

from sotjit.backends import eager, native, pir
from sotjit.config import Options
from sotjit.graph import tapes
from sotjit.graph.ir import Compiled, Graph


def compile_graph(graph: Graph, options: Options) -> Compiled:
    backend = options.backend
    if callable(backend):
        return Compiled(backend(graph))
    is_elsewhere = backend == "auto" and not _is_on_cpu(graph)
    if backend == "eager" or (is_elsewhere and tapes.trains(graph.nodes)):
        return eager.compile_graph(graph)
    if backend == "pir" or is_elsewhere:
        return pir.compile_graph(graph)
    return native.compile_graph(graph, options)


def _is_on_cpu(graph: Graph) -> bool:
    return all(var.meta.device == "cpu" for node in graph.nodes for var in node.outputs if var)
