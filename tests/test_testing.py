import dataclasses
import random
import unittest

import numpy as np
import paddle
import pytest

import sotjit
from sotjit import psdb, testing


@dataclasses.dataclass
class Box:
    item: object


def test_both_calls_get_the_same_random_state_and_inputs_of_their_own():
    def noisy(x, log):
        log.append(1)
        x += paddle.rand([3])
        return x, len(log), random.random(), np.random.rand(), Box(float("nan"))

    x, log = paddle.zeros([3]), []
    report = testing.assert_results_with_side_effects(noisy, x, log=log)
    assert report.graphs and log == [] and x.sum() == 0


@pytest.mark.parametrize(
    ("traced", "message"),
    [
        (lambda x: [x + paddle.arange(3.0) / 4], r"\[0\]: the largest difference is 0.5, .*\[2\]"),
        (lambda x: [x * float("nan")], r"\[0\]: the largest difference is inf"),
        (lambda x: [x.astype("float64")], r"\[0\]: the dtype is float64, expected float32"),
        (lambda x: [x.reshape([1, 3])], r"\[0\]: the shape is \[1, 3\], expected \[3\]"),
        (lambda x: (x,), ": the type is tuple, expected list"),
        (lambda x: [x, x], ": the length is 2, expected 1"),
    ],
)
def test_a_failure_names_the_path_and_the_difference(traced, message):
    def fn(x):
        return {"out": Box(traced(x) if psdb.in_sot() else [x])}

    with pytest.raises(AssertionError, match=r"first call .* result\['out'\].item" + message):
        testing.assert_results(fn, paddle.ones([3]))


def test_the_cached_call_is_checked_too():
    def stale(graph):
        answers = [paddle.zeros([2]), paddle.full([2], 2.0)]
        return lambda x: [answers.pop()]

    with pytest.raises(AssertionError, match="the cached call"):
        translated = sotjit.symbolic_translate(lambda x: x + 1, backend=stale)
        testing.assert_results(translated, paddle.ones([2]))


def test_only_the_side_effects_variant_looks_at_arguments():
    def fn(x, log):
        log.append(psdb.in_sot())
        return x + 1

    testing.assert_results(fn, paddle.ones([2]), [])
    with pytest.raises(AssertionError, match=r"args\[1\]\[0\]: the value is True, expected False"):
        testing.assert_results_with_side_effects(fn, paddle.ones([2]), [])


def test_a_layers_state_is_compared_and_left_alone():
    class Counter(paddle.nn.BatchNorm1D):
        calls = 0

        def forward(self, x):
            self.calls += 1 + (self.cheats and psdb.in_sot())
            return super().forward(x)

    layer, x = Counter(3), paddle.randn([4, 3])
    layer.cheats = False
    testing.assert_results_with_side_effects(layer, x)
    assert layer.calls == 0 and layer._mean.sum() == 0
    layer.cheats = True
    with pytest.raises(AssertionError, match="self.calls: the value is 2, expected 1"):
        testing.assert_results_with_side_effects(layer.forward, x)


def test_modes_report_their_largest_difference_and_take_tolerances():
    paddle.seed(0)
    layer, x = paddle.nn.Linear(8, 8), paddle.rand([4, 8]) / 4
    largest = testing.assert_modes(layer, x)
    assert list(largest) == ["fp32", "fp16", "mixed", "mixed vs fp16"]
    assert largest["fp32"] < 1e-6 < largest["fp16"] < 1e-3
    with pytest.raises(AssertionError, match="fp16 differs from eager .* largest difference"):
        testing.assert_modes(layer, x, modes=["fp32", "fp16"], rtol=0, atol=1e-7)
    with pytest.raises(ValueError, match="'fp8'"):
        testing.assert_modes(layer, x, modes=["fp8"])


def test_the_base_class_seeds_and_restores_the_generators():
    def draw():
        return random.random(), np.random.rand(), paddle.rand([]).item()

    def seed(number):
        random.seed(number), np.random.seed(number), paddle.seed(number)

    drawn = []

    class Case(testing.TestCaseBase):
        def test(self):
            drawn.append(draw())
            self.assert_results(paddle.tanh, paddle.ones([2]))

    for outer in (1, 2):
        seed(outer)
        expected = draw()
        seed(outer)
        assert unittest.TestSuite([Case("test")]).run(unittest.TestResult()).wasSuccessful()
        assert draw() == expected
    assert drawn[0] == drawn[1]
