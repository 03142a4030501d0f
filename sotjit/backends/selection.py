"""Picks the backend for a graph."""

from __future__ import annotations

from sotjit.backends import eager, native
from sotjit.config import Options
from sotjit.graph.ir import Compiled, Graph


def compile_graph(graph: Graph, options: Options) -> Compiled:
    backend = options.backend
    if callable(backend):
        return Compiled(backend(graph))
    if backend == "eager":
        return eager.compile_graph(graph)
    return native.compile_graph(graph, options)
