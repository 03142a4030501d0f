"""Long scans and sorts give eager's very bits, and its order among equal elements."""

import numpy as np
import paddle
import pytest
from support.native_comparison import SPECIAL, check, floats

LENGTH = 3000
UP = np.arange(LENGTH, dtype="float32")
ROWS = np.stack(
    [
        (floats(LENGTH) * 5).round(),
        np.random.default_rng(0).choice(SPECIAL, LENGTH),
        np.zeros_like(UP),
        UP // 3,
        -UP // 3,
        (UP * UP % 701 < 3) * UP,  # Nearly all are ties.
        # These split so unevenly that the heap takes over from the partitions.
        np.minimum(UP, UP[::-1]),
        -np.minimum(UP, UP[::-1]),
    ]
)


@pytest.mark.parametrize("descending", [False, True])
def test_ties_are_sorted_into_eagers_order(descending):
    def positions(x):
        return [x.argsort(-1, descending, stable) for stable in (False, True)]

    check(positions, ROWS, grad=False, tolerance=0)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_topk_picks_eagers_among_ties(largest, axis):
    def best(x):
        counts = 1, 46, 47, 500, 1500, 2500, LENGTH
        return [y for k in counts for flag in (False, True) for y in x.topk(k, axis, largest, flag)]

    check(best, ROWS if axis else ROWS.T.copy(), grad=False, tolerance=0)


def test_running_sums_round_as_eagers_do():
    def sums(x):
        return x.cumsum(), x.cumsum(0), x.cumsum(1), paddle.arange(0.3, 500, 0.1)

    check(sums, floats(301, 203), grad=False, tolerance=0)


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 200)])
def test_one_sequence_is_searched_for_values_of_any_shape(shape, right):
    sequence, values = np.sort(floats(300).round(1)), np.asarray(floats(*shape)).round(1)
    check(lambda x, y: paddle.searchsorted(x, y, right=right), sequence, values)


def test_a_search_for_values_that_are_not_finite_ends_where_paddles_does():
    special = np.array([-np.inf, -0.0, 0.0, 1, np.inf, np.nan], "float32")
    check(lambda x: [paddle.searchsorted(x, x, right=side) for side in (False, True)], special)
