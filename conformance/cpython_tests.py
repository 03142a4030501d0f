"""Makes a case from each test method of CPython's own regression tests (its `test` package).

The method is called between two tensor ops, so the tracer meets the language's corner cases while
it is building a graph.
"""

import importlib
import unittest
from collections.abc import Iterable, Iterator

import paddle

from conformance.runner import Case, Decorator

MODULES = (
    *("grammar", "scope", "with", "generators", "yield_from", "raise", "augassign", "iter"),
    *("super", "property", "patma"),
)
_PREFIX = "test.test_"


def _tests_in(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from _tests_in(item) if isinstance(item, unittest.TestSuite) else [item]


def _make_case(test: unittest.TestCase) -> Case:
    method = getattr(test, test._testMethodName)

    def between_tensor_ops(x: paddle.Tensor) -> paddle.Tensor:
        y = x + 1
        method()
        return y * 2

    def case(jit: Decorator) -> object:
        test.setUp()
        result = jit(between_tensor_ops)(paddle.ones([2]))
        test.tearDown()
        test.doCleanups()
        return result

    return case


def cases(modules: Iterable[str]) -> dict[str, Case]:
    imported = (importlib.import_module(_PREFIX + name) for name in modules)
    return {
        test.id().removeprefix(_PREFIX): _make_case(test)
        for suite in map(unittest.defaultTestLoader.loadTestsFromModule, imported)
        for test in _tests_in(suite)
        if test.id().startswith(_PREFIX) and test._testMethodName != "runTest"  # No doctests.
    }
