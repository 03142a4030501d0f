"""Assertions that translated code behaves as it does eagerly."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import random
import unittest
import unittest.mock
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.api.decorator import Backend, symbolic_translate
from sotjit.diagnostics.comparison import Comparison, Tolerance
from sotjit.report.recording import Report, record
from sotjit.runtime import code_cache
from sotjit.runtime.wrappers import is_decorated, undecorated

_MODE_TOLERANCES = {"fp16": 1e-3, "mixed": 1e-3, "bf16": 1e-2}


def assert_results(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Check a first and a cached call against eager, and return the report of those two calls.

    Every call gets its own copy of the arguments and the same random state. A decorated `fn`
    keeps its options.
    """
    return _assert_calls(fn, args, kwargs, ("result",))


def assert_results_with_side_effects(
    fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Report:
    """Like `assert_results`, and also compare what the calls leave in their arguments."""
    return _assert_calls(fn, args, kwargs, ("result", "args", "kwargs", "self"))


def assert_modes(
    fn: Callable[..., Any],
    /,
    *args: Any,
    modes: Sequence[str] = ("fp32", "fp16", "mixed"),
    rtol: float | None = None,
    atol: float | None = None,
    backend: Backend = "auto",
    **kwargs: Any,
) -> dict[str, float]:
    """Check each precision against eager, and mixed against fp16; return the largest differences.

    fp32 may differ only by rounding. `rtol` and `atol` are for the other modes: by default 1e-3,
    and 1e-2 for bf16.
    """
    modes = [modes] if isinstance(modes, str) else modes
    if not modes:
        raise ValueError("assert_modes needs at least one mode")
    plain, results = undecorated(fn), {}
    with _eagerly():
        results["eager"] = _call(_own(plain), args, kwargs)["result"]
    for mode in modes:
        translated = symbolic_translate(_own(plain), backend=backend, precision=mode)
        results[mode] = _call(translated, args, kwargs)["result"]
    pairs = [(mode, "eager") for mode in modes]
    pairs += [("mixed", "fp16")] if {"mixed", "fp16"} <= set(modes) else []
    largest = {}
    for mode, reference in pairs:
        tolerance = None
        if usual := _MODE_TOLERANCES.get(mode):
            tolerance = Tolerance(usual if rtol is None else rtol, usual if atol is None else atol)
        comparison = Comparison(tolerance)
        if difference := comparison.difference(results[mode], results[reference], "result"):
            raise AssertionError(f"{mode} differs from {reference} at {difference}")
        largest[mode if reference == "eager" else f"{mode} vs {reference}"] = comparison.largest
    return largest


class TestCaseBase(unittest.TestCase):
    """Seeds Python, NumPy and Paddle with `seed` for the class, and restores them afterwards."""

    seed = 2024

    assert_results = staticmethod(assert_results)
    assert_results_with_side_effects = staticmethod(assert_results_with_side_effects)
    assert_modes = staticmethod(assert_modes)

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls._generators = contextlib.ExitStack()
        cls._generators.enter_context(_restoring_generators())
        cls.addClassCleanup(cls._generators.close)
        random.seed(cls.seed)
        np.random.seed(cls.seed)
        paddle.seed(cls.seed)

    @classmethod
    def tearDownClass(cls) -> None:
        cls._generators.close()
        super().tearDownClass()

    _generators = contextlib.ExitStack()


def _assert_calls(fn: Any, args: Any, kwargs: Any, compared: Sequence[str]) -> Report:
    plain, own = _own(fn), _own(fn)
    translated = own if is_decorated(own) else symbolic_translate(own)
    with record() as report:
        for which in ("first", "cached"):
            with _eagerly():
                expected = _call(plain, args, kwargs)
            actual = _call(translated, args, kwargs)
            expected["self"], actual["self"] = _layer_of(plain), _layer_of(own)
            for part in compared:
                if difference := Comparison().difference(actual[part], expected[part], part):
                    raise AssertionError(f"the {which} call differs from eager at {difference}")
    report.result = actual["result"]
    return report


def _call(fn: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    args, kwargs = _copied((args, kwargs), {})
    with _restoring_generators():
        return {"result": fn(*args, **kwargs), "args": args, "kwargs": kwargs}


def _layer_of(fn: Any) -> Any:
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    return owner if isinstance(owner, paddle.nn.Layer) else None


def _own(fn: Any) -> Any:
    """A private copy of a Layer or its method, as calls may change its state. Others are shared."""
    return fn if _layer_of(fn) is None else _copied(fn, {})


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that also takes tensors with a history, and shares what cannot be copied."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, paddle.Tensor) and not value.is_leaf:
        memo[id(value)] = value.clone()
    elif type(value) is tuple:
        return tuple(_copied(item, memo) for item in value)
    elif type(value) is list:
        memo[id(value)] = []
        memo[id(value)] += [_copied(item, memo) for item in value]
    elif type(value) is dict:
        memo[id(value)] = {}
        memo[id(value)] |= {_copied(k, memo): _copied(item, memo) for k, item in value.items()}
    else:
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            memo[id(value)] = value
    return memo[id(value)]


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Run the block with the JIT off, even in the decorated functions that it calls."""
    with code_cache.fresh_cache(), unittest.mock.patch.dict(os.environ, SOTJIT_DISABLE="1"):
        yield


@contextlib.contextmanager
def _restoring_generators() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), paddle.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        paddle.set_rng_state(states[2])
