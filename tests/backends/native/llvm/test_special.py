"""The special functions are accurate over their whole range, which the drawn samples are not."""

import math

import numpy as np
import paddle
import pytest
from support.native_comparison import native

SIZES = np.geomspace(1e-30, 1e30, 600)
NUMBERS = np.concatenate([SIZES, -SIZES, np.linspace(-30, 30, 1202), [0, 1, 2, -1, 88.9, 710.2]])
FRACTIONS = np.concatenate([np.linspace(-1, 1, 2001), 1 - np.geomspace(1e-7, 0.1, 200)])


def slope(function):
    return lambda x: paddle.grad(function(x).sum(), x)[0]


# Each function, its arguments, and the size below which a result's error counts as absolute.
CASES = {
    **{name: (getattr(paddle, name), NUMBERS, 0) for name in "acosh asinh atan cosh sinh".split()},
    **{name: (getattr(paddle, name), FRACTIONS, 0) for name in ("acos", "asin", "atanh")},
    "atan2": (lambda x: paddle.atan2(x, x.flip(0) - 1), NUMBERS, 1e-30),
    "lgamma": (paddle.lgamma, NUMBERS, 1),
    "digamma": (paddle.digamma, NUMBERS, 1),
    "trigamma": (slope(paddle.digamma), NUMBERS[(NUMBERS > -30) & (abs(NUMBERS) > 1e-9)], 1e-30),
}


@pytest.mark.parametrize("dtype, bound", [("float32", 1e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("name", CASES)
@np.errstate(all="ignore")
def test_the_error_is_small_beside_eagers_float64(name, dtype, bound):
    function, numbers, floor = CASES[name]
    x = paddle.to_tensor(numbers.astype(dtype), stop_gradient=False)
    expected = function(x.astype("float64")).numpy().astype(dtype)
    np.testing.assert_allclose(native(function)(x).numpy(), expected, bound, bound * floor)


@pytest.mark.parametrize("dtype, bound", [("float32", 1e-6), ("float64", 1e-13)])
def test_erfinv_undoes_erf_far_into_the_tail(dtype, bound):
    gaps = 2.0 ** -np.arange(1, np.finfo(dtype).nmant)
    roots = native(paddle.erfinv)(paddle.to_tensor((1 - gaps).astype(dtype))).tolist()
    errors = [(math.erfc(y) - gap) * math.exp(y * y) / y for y, gap in zip(roots, gaps)]
    assert np.abs(errors).max() < bound
