"""The check that most tracer tests make: the same as eager, and captured as expected."""

import sotjit
from sotjit.testing import assert_results_with_side_effects

jit = sotjit.symbolic_translate(backend="eager")


def check(fn, *args, graphs=1, breaks=0, fallbacks=0, backend="eager"):
    """Compare with eager, then count what the first and the cached call translated."""
    sotjit.reset()
    report = assert_results_with_side_effects(sotjit.symbolic_translate(fn, backend=backend), *args)
    found = len(report.graphs), len(report.breaks), len(report.fallbacks)
    assert found == (graphs, breaks, fallbacks), str(report)
    return report


def ops(report):
    return [[node.name for node in graph.nodes] for graph in report.graphs]


def same(actual, expected):
    return actual.shape == expected.shape and bool(actual.allclose(expected, 1e-4, 1e-5))
