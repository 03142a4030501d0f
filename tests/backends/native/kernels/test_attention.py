"""Attention reads shared keys once and skips hidden ones, with eager's results."""

import numpy as np
import paddle
import pytest
from support.native_comparison import check, floats, native

from sotjit.backends.native.runtime.profile import profile


def attend(q, k, v, mask):
    scores = paddle.matmul(q, k, transpose_y=True) * 0.25 + mask
    return paddle.nn.functional.softmax(scores) @ v


def by_expanding(x):
    batch, heads, length, width = x.shape
    spread = x[:, :, None].expand([batch, heads, 3, length, width])
    return spread.reshape([batch, 3 * heads, length, width])


def by_tiling(x):
    batch, heads, length, width = x.shape
    return x.unsqueeze(2).tile([1, 1, 3, 1, 1]).reshape([batch, 3 * heads, length, width])


def by_interleaving(x):
    return x.repeat_interleave(3, 1)


def causal(queries, keys, hidden=-1e30):
    return np.triu(np.full((queries, keys), hidden, "float32"), keys - queries + 1)


@pytest.mark.parametrize("repeat", [by_expanding, by_tiling, by_interleaving])
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (2, 1), (2, 20)])
def test_grouped_heads_do_not_repeat_their_keys(repeat, batch, queries):
    def grouped(q, k, v, mask):
        return attend(q, repeat(k), repeat(v), mask)

    q, k, v = floats(batch, 6, queries, 16), *(floats(batch, 2, 40, 16, seed=n) for n in (1, 2))
    arrays = q, k, v, causal(queries, 40)
    check(grouped, *arrays, grad=False)
    with profile() as steps:
        native(grouped)(*map(paddle.to_tensor, arrays))
    assert ["attention" in label for label in steps] == [True]


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min, -1e4, -70.0])
@pytest.mark.parametrize("oddity", ["none", "large key", "large value", "nan value", "hidden row"])
def test_only_keys_that_cannot_matter_are_skipped(hidden, oddity):
    q, k, v = (floats(2, 300, 16, seed=n) for n in range(3))
    mask = causal(300, 300, hidden)
    if oddity == "large key":
        k[:, -1] *= 1e5
    elif oddity == "hidden row":
        mask[5] = max(hidden, -1e30)
    elif oddity != "none":
        v[:, -1, 3] = 1e30 if oddity == "large value" else np.nan
    found, expected = (f(*map(paddle.to_tensor, (q, k, v, mask))) for f in (native(attend), attend))
    np.testing.assert_allclose(found, expected, 2e-3, 2e-3)


MASKINGS = {
    "filled": lambda scores, mask: (scores * 0.25).masked_fill(mask < 0, -np.inf),
    "where": lambda scores, mask: paddle.where(mask == 0, scores / 4, paddle.to_tensor(-1e4)),
    "two biases": lambda scores, mask: (
        scores * 0.25 + mask + paddle.arange(200.0).sin() + paddle.ones([1])
    ),
    "a tensor's scale": lambda scores, mask: scores * (mask[0, 0] + 0.3) + mask,
}


@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
@pytest.mark.parametrize("queries", [1, 200])
def test_other_ways_to_mask_and_scale_are_fused_too(masking, queries):
    def masked(q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True)
        return paddle.nn.functional.softmax(masking(scores, mask)) @ v

    arrays = floats(2, queries, 16), floats(2, 200, 16, seed=1), floats(2, 200, 16, seed=2)
    mask = causal(queries, 200)
    mask[:, 7], arrays[1][0, 7] = -1e30, np.inf if masking is MASKINGS["where"] else 1
    check(masked, *arrays, mask, grad=False, eager_ops=None)
    with profile() as steps:
        native(masked)(*map(paddle.to_tensor, (*arrays, mask)))
    assert any("attention" in label for label in steps)
