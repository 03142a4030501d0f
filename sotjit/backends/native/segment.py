"""Compiles a segment's computation, and wraps the executable as a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sotjit.backends.native import attribution, build_program, phases
from sotjit.backends.native.autograd import boundaries, rematerialize
from sotjit.backends.native.autograd.backward import GradientBoundary
from sotjit.backends.native.callable_graph import PlainLoader
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.frozen_segment import compile_frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.target import Target
from sotjit.graph.dtypes import COMPLEX
from sotjit.graph.ir import Graph
from sotjit.paddle_compat.ops import c_ops
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation


class CompiledSegment(NamedTuple):
    """A compiled segment, as plain data for the disk cache. `load` returns its function.

    If the segment has extern calls, `load` takes the segment's nodes.
    """

    load: Callable[..., Callable[..., Any]]
    groups: list[list[int]]  # For each kernel, the positions of its nodes.
    updates: bool  # It writes inputs.


class Segment:
    """A graph whose nodes are all native, and its computation after the passes."""

    def __init__(
        self, graph: Graph, computation: Computation, target: Target, has_externs: bool
    ) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        self.has_externs = has_externs
        self.inputs = list(computation.inputs.values())

    def compile(self) -> CompiledSegment:
        """Build the segment's executable and its gradient boundaries.

        The loaded function returns None, and changes nothing, if an input that it must update is
        strided or shares memory with another input.
        """
        computation = self.computation
        paired = [k for k, var in enumerate(computation.outputs) if var.meta.dtype in COMPLEX]
        if computation.frozen:
            frozen, kernels = compile_frozen(self.graph, computation, self.target, self._numbers())
            loader = functools.partial(_with_complex_results, frozen, paired)
            return CompiledSegment(loader, self._groups(kernels), bool(computation.updated))
        if self.has_externs:
            program, kernels = phases.compile_phases(
                self.graph, computation, self.target, self._numbers()
            )
            loader = functools.partial(_with_complex_results, program.load, paired)
            return CompiledSegment(loader, self._groups(kernels), bool(computation.updated))
        storage = rematerialize.stored_by(computation) if computation.gradients else None
        blocks = boundaries.residual_blocks(storage) if storage else {}
        built = build_program.build(
            self.inputs,
            computation.output_values,
            self.graph.symbols,
            self.target,
            computation.checks,
            computation.updates,
            list(blocks.values()),
            numbers=self._numbers(),
        )
        found = []
        if storage:
            layouts = dict(zip(blocks, built.blocks))
            found = boundaries.build(self.graph, computation, self.target, storage, layouts)
        counts = len(self.graph.inputs), len(self.graph.outputs)
        loader = functools.partial(_load, built.executable, paired, counts, found)
        chosen = loader if paired or found else PlainLoader(built.executable)
        return CompiledSegment(chosen, self._groups(built.kernels), bool(computation.updated))

    def _numbers(self) -> list[int]:
        """The indices of the outputs that are returned as Python numbers and not as tensors.

        There are none if the segment has gradients, as a backward pass may read any output.
        """
        outputs = () if self.computation.gradients else self.computation.outputs
        return [k for k, var in enumerate(outputs) if var in self.graph.numbers]

    def _groups(self, roots: list[list[Expr]]) -> list[list[int]]:
        return attribution.by_kernel(self.graph.nodes, self.computation.values, roots)


def _load(
    forward: Executable,
    paired: Sequence[int],
    counts: tuple[int, int],
    found: Sequence[GradientBoundary],
) -> Callable[..., Any]:
    return boundaries.with_bridges(_with_complex_results(load, paired, forward), *counts, found)


def _with_complex_results(
    loader: Callable[..., Callable[..., Any]], paired: Sequence[int], *given: object
) -> Callable[..., Any]:
    """Load a function, and view its `paired` results, which are pairs of floats, as complex."""
    run = loader(*given)

    def call(*args: Any) -> Any:
        results = run(*args)
        return results and [
            c_ops.as_complex(x) if k in paired else x for k, x in enumerate(results)
        ]

    return call if paired else run
