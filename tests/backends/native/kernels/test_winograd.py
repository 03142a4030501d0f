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


# The input channels, the window and the dilations.
WINDOWS = [
    (32, (5, 5), (1, 1)),
    (16, (9, 9), (1, 1)),
    (32, (7, 6), (1, 2)),
    (32, (3, 3), (3, 2)),
    (33, (3, 3), (1, 1)),
    (47, (5, 5), (3, 3)),
]


def windowed(window, dilations):
    padding = [size // 2 * dilation for size, dilation in zip(window, dilations)]
    return lambda x, w: F.conv2d(x, w, padding=padding, dilation=dilations)


def is_transformed(function, x, w):
    """Only Winograd's method lets a pixel change the rounding of results that do not see it."""
    changed = x.copy()
    changed[:, :, 13] *= 1.5
    changed[:, :, :, 18] *= 1.5
    plain = windowed(*function)
    unchanged = (
        plain(*tensors([x, w], grad=False)) - plain(*tensors([changed, w], grad=False))
    ).numpy() == 0
    compiled = native(plain)
    first, second = (compiled(*tensors([each, w], grad=False)).numpy() for each in (x, changed))
    return not np.array_equal(first[unchanged], second[unchanged])


@pytest.mark.parametrize(("channels", "window", "dilations"), WINDOWS)
def test_any_window_is_cut_into_pieces(channels, window, dilations):
    x, w, function = (
        floats(2, channels, 35, 37),
        floats(64, channels, *window),
        windowed(window, dilations),
    )
    seed = floats(*function(*tensors([x, w], grad=False)).shape)
    exact, terms = (
        passes(function, f(x), f(w), f(seed.astype("float64"))) for f in (np.array, abs)
    )
    found = passes(native(function), x, w, seed)
    assert all((abs(a - b) <= 2e-6 * size).all() for a, b, size in zip(found, exact, terms))
    assert is_transformed((window, dilations), x, w)


@pytest.mark.parametrize(("channels", "window", "dilations"), WINDOWS)
def test_frozen_windows_are_accurate_beside_the_largest_pixels(channels, window, dilations):
    layer = paddle.nn.Conv2D(channels, 32, window, padding=2, dilation=dilations, bias_attr=False)
    x, w = floats(1, channels, 45, 47), layer.weight.numpy().astype("float64")
    x *= np.where(floats(45, 47) > 2, 15, 1) / abs(x).sum(1, keepdims=True)
    plain = lambda *arrays: F.conv2d(*tensors(arrays, grad=False), None, 1, 2, dilations).numpy()
    exact, terms = (plain(f(x.astype("float64")), f(w)) for f in (np.array, abs))
    with paddle.no_grad():
        found = native(layer, freeze=True)(paddle.to_tensor(x)).numpy()
    assert (abs(found - exact) <= 2e-5 * terms).all()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_large_window_keeps_zeros_masks_and_infinities(freeze):
    x, w = floats(1, 33, 35, 35), floats(32, 33, 5, 5)
    hole, infinite = x * (np.arange(35) // 12 != 1), np.where(x == x.max(), np.inf, x)
    for image, weights in (x, w), (hole, w), (infinite, w), (x, np.tril(w)):
        layer = paddle.nn.Conv2D(33, 32, 5, padding=2, bias_attr=False)
        layer.weight.set_value(weights)
        with paddle.no_grad():
            found, expected = (
                f(paddle.to_tensor(image)).numpy() for f in (native(layer, freeze=freeze), layer)
            )
        np.testing.assert_allclose(found, expected, 1e-4, 1e-3 if freeze else 2e-4)  # Of about 30.
        assert np.array_equal(found == 0, expected == 0)
    assert not is_transformed(((5, 5), (1, 1)), x, np.tril(w))


@pytest.mark.parametrize("size", [2, 4, 9, 30])
def test_dilated_windows_on_any_size(size):
    function = lambda x, w: F.conv2d(x, w, padding=8, dilation=4)
    x, w = tensors([floats(16, 32, size, size + 1), floats(64, 32, 5, 5)], grad=False)
    found, expected = native(function, dynamic=True)(x, w).numpy(), function(x, w).numpy()
    np.testing.assert_allclose(found, expected, 1e-4, 2e-4)
    assert np.array_equal(found == 0, expected == 0)


@pytest.mark.parametrize("size", [3, 5])
def test_dead_channels_take_the_fast_way_unless_they_hide_a_hole(size):
    is_live = (np.arange(32) % 4 > 0)[:, None, None]
    layer = paddle.nn.Conv2D(32, 32, size, padding=size // 2, bias_attr=False)
    layer.weight.set_value(floats(32, 32, size, size) * np.where(is_live, 1, 1e-20).astype("f"))
    image = floats(1, 32, 40, 40)
    hole = image * (~is_live | (np.arange(40) // 14 != 1))
    default, fast = (native(layer, freeze=True, fast_math=each) for each in (False, True))
    with paddle.no_grad():
        even, uneven = map(paddle.to_tensor, (image, hole))
        assert np.array_equal(default(even), fast(even))
        assert abs(default(uneven)[..., 18:24]).max() < 1e-15 < abs(fast(uneven)[..., 15:27]).max()
