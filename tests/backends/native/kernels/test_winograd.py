"""A convolution's error is small beside each output's own terms, unless `fast_math` is on."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import floats, native, tensors

import sotjit

X, W = floats(2, 32, 24, 24), floats(32, 32, 3, 3)
ROWS = np.arange(24)[:, None]
CAUSAL = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], "float32")
CASES = {
    "even": (X, W),
    "hole": (X**2 * ((ROWS < 5) | (ROWS > 14)), W**2),
    "outlier": (X * np.where((ROWS == 9) & (ROWS.T == 9), 1e7, 1), W),
    "causal mask": (
        X * (np.arange(32)[:, None, None] == ROWS % 2),
        W * (np.arange(32) == 0)[:, None, None] * CAUSAL,
    ),
    "one filter": (
        X * (np.arange(32)[:, None, None] > ROWS // 11 % 2 - 1),
        W * np.eye(32)[..., None, None],
    ),
}


def passes(function, x, w, seed):
    x, w = tensors([x.astype(seed.dtype), w.astype(seed.dtype)], grad=True)
    y = function(x, w)
    return [y.numpy(), *(g.numpy() for g in paddle.grad(y, [x, w], paddle.to_tensor(seed)))]


def convolve(x, w):
    return F.conv2d(x, w, padding=1)


def errors_are_small(function, x, w):
    seed = x[:, ::-1].astype("float32")
    exact, terms = (
        passes(convolve, *(f(a) for a in (x, w, seed.astype("float64")))) for f in (np.array, abs)
    )
    found = passes(function, x, w, seed)
    return all((abs(a - b) <= 2e-5 * size).all() for a, b, size in zip(found, exact, terms))


@pytest.mark.parametrize("name", CASES)
def test_both_passes_keep_zeros_and_signs(name):
    sotjit.reset()
    assert errors_are_small(native(convolve), *CASES[name])
    assert errors_are_small(native(convolve, fast_math=True), *CASES[name]) == (name == "even")


def test_even_data_still_takes_the_fast_way_and_a_mask_does_not():
    for weights, is_fast in ((W, True), (W * CAUSAL, False)):
        x, w = tensors([X, weights], grad=False)
        default, fast = (native(convolve, fast_math=each)(x, w) for each in (False, True))
        assert np.array_equal(default, fast) == is_fast


@pytest.mark.parametrize("freeze", [False, True])
def test_nothing_leaks_across_a_causal_mask(freeze):
    layer = paddle.nn.Conv2D(32, 32, 3, padding=1)
    layer.weight.set_value(W * CAUSAL)
    with paddle.no_grad():
        compiled = native(layer, freeze=freeze)
        first, second = (
            compiled(paddle.to_tensor(X * np.where(ROWS > 9, k, 1).astype("f"))) for k in (1, 2)
        )
    assert np.array_equal(first[:, :, :10], second[:, :, :10])


def test_a_window_in_the_padding_gives_zero():
    y = native(lambda x, w: F.conv2d(x, w, padding=3))(*tensors([X, W], grad=False))
    assert not y.numpy()[:, :, [0, -1]].any()
