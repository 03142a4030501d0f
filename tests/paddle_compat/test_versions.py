"""What differs between Paddles follows the installed one, and a refusal is one message."""

import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.case_values import ramp
from support.tracing import check

import sotjit


@pytest.mark.parametrize(
    "pretence, message",
    [
        ("paddle.__version__ = '3.1.1'", "sotjit cannot run on Paddle 3.1.1. Install one of 3.2.2"),
        (
            "sys.platform = 'darwin'",
            "sotjit runs only on Linux and on Windows for x86-64, and this system is darwin.",
        ),
    ],
)
def test_the_import_says_what_cannot_be_served(pretence, message):
    script = f"import sys, paddle; {pretence}; import sotjit"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith(f"ImportError: {message}")
    assert done.stderr.count("Traceback") == 1


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_backward_pass_outside_the_graph_is_native(is_leaf):
    def gradient(function):
        x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
        y = function(x if is_leaf else x * 3)
        y.backward()
        return x.grad.numpy()

    def wave(x):
        return x.sin() * x

    sotjit.reset()
    with sotjit.record() as report:
        np.testing.assert_allclose(gradient(sotjit.symbolic_translate(wave)), gradient(wave), 1e-5)
    (info,) = report.fragments
    assert not report.fallbacks and set(info.kernels()) == set(info.graph.nodes)


def test_a_tensors_attributes_have_eagers_classes_and_identities():
    def describe(x):
        y = x + 1
        classes = [type(each) for each in (y.shape, y.shape[1:], y.size)]
        return y, classes, y.shape == (3, 4), y.dtype is paddle.float32, y.dtype == x.dtype

    check(describe, ramp(3, 4))


def test_another_dtype_is_compiled_apart():
    sotjit.reset()
    halve = sotjit.symbolic_translate(lambda x: x / 2)
    for name in ("float32", "float64") * 2:
        assert halve(paddle.ones([2], name)).dtype == getattr(paddle, name)
    assert (sotjit.stats().translations, sotjit.stats().cache_hits) == (2, 2)


@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_a_factor_rounds_the_size_as_in_eager(factor):
    def resize(x):
        return F.interpolate(x, scale_factor=factor)

    sotjit.reset()
    compiled = sotjit.symbolic_translate(resize, dynamic=True, full_graph=True)
    for x in (ramp(1, 1, 10, 90), ramp(1, 1, 170, 7)):
        np.testing.assert_array_equal(compiled(x).numpy(), resize(x).numpy())


def test_none_for_a_gradient_is_taken_or_refused_as_in_eager():
    def drop(x):
        y = x * 2
        try:
            x.grad = None
        except ValueError:
            return y, "refused"
        return y, "taken"

    x = paddle.to_tensor([1.0], stop_gradient=False)
    assert sotjit.symbolic_translate(drop)(x)[1] == drop(x)[1]
