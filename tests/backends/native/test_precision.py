"""Half precision rounds what is stored, and nothing else."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, check, floats, native, outcome, tensors

import sotjit
from sotjit.backends.native import target
from sotjit.paddle_compat.autograd import bridge

HALVES = {"fp16": "float16", "bf16": "bfloat16"}


@pytest.mark.parametrize("precision", HALVES)
def test_a_result_is_rounded_to_the_nearest_half(precision):
    x = paddle.to_tensor([*floats(30), np.nan, np.inf, 1e30])
    result = native(lambda x: x * 3, precision=precision)(x)
    assert result.dtype == x.dtype
    step = 2.0 ** (-11 if precision == "fp16" else -8)
    np.testing.assert_allclose(result[:-1].numpy(), (x * 3)[:-1].numpy(), rtol=step)
    np.testing.assert_array_equal(result, result.astype(HALVES[precision]).astype(x.dtype))
    assert np.isinf(result[-1].item()) == (precision == "fp16")


def test_mixed_rounds_only_inside_the_guard():
    def function(x):
        with sotjit.fp16_guard():
            inside = x + 1
        return inside, x + 1

    inside, outside = native(function, precision="mixed")(paddle.full([3], 2.0**-12))
    assert (inside.tolist(), outside.tolist()) == ([1] * 3, [1 + 2**-12] * 3)


def test_sums_accumulate_in_float32():
    result = native(lambda x: (x * 2).sum(), precision="fp16")(paddle.full([2**14], 0.5))
    assert result.item() == 2**14  # A float16 sum of ones stops at 2048.


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("bf16", 2e-2)])
def test_training_tracks_float32(precision, tolerance):
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.Linear(6, 9))
    function = lambda x: F.softmax(model(x))
    options = {"parameters": model.parameters(), "precision": precision, "tolerance": tolerance}
    check(function, floats(2, 3, 8, 8), **options)


def test_activations_saved_for_backward_take_half_the_memory(monkeypatch):
    saved, attach = [], bridge.attach

    def measure(bridges, tensors, symbols):
        saved.append(tensors[-1].shape[0])
        return attach(bridges, tensors, symbols)

    monkeypatch.setattr(bridge, "attach", measure)
    for precision in ("fp32", "fp16"):
        function = native(lambda x, w: (F.gelu(F.gelu(x @ w) @ w) @ w).sum(), precision=precision)
        function(*tensors([floats(64, 32), floats(32, 32)], grad=True))
    assert saved[0] == 2 * saved[1] > 0


def test_a_result_that_leaves_the_guard_is_rounded_although_it_could_be_fused():
    def function(q, k):
        with sotjit.fp16_guard():
            scores = q @ k.T
        return F.softmax(scores) @ k

    def by_hand(q, k):
        scores = q @ k.T
        return (
            F.softmax(scores + (scores.astype("float16").astype("float32") - scores).detach()) @ k
        )

    arrays = [(floats(6, 8, seed=seed) * 64).round() / 32 for seed in (0, 1)]  # Exact products.
    got = outcome(native(function, precision="mixed"), arrays, grad=True)
    assert_close(got, outcome(by_hand, arrays, grad=True))
    assert abs(got[0] - outcome(function, arrays, grad=True)[0]).max() > 1e-4


def test_float16_needs_no_instructions_for_it(monkeypatch):
    triple, cpu, features = target._host()
    without = ",".join(
        f"-{x[1:]}" if "f16" in x or "avx512" in x else x for x in features.split(",")
    )
    monkeypatch.setattr(target, "_host", lambda: (triple, "x86-64", without))
    halves = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
    with np.errstate(all="ignore"):
        x = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2, halves * 1.0003, halves * 1e-6])
        expected = (-x).astype("float16").astype("float32")
    sotjit.reset()
    got = native(lambda x: -x, precision="fp16")(paddle.to_tensor(x))
    np.testing.assert_array_equal(got, expected)
