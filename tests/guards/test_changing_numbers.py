"""A scalar attribute or count that changes is a run-time value from the second translation on."""

import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import assert_close, floats, native, outcome

import sotjit

BY_RATE = {
    "dropout": lambda x, r: F.dropout(x, r),
    "dropout by axis": lambda x, r: F.dropout2d(x[None, None], r),
    "dropout in inference": lambda x, r: F.dropout(x, r, training=False, mode="downscale_in_infer"),
    "alpha dropout": F.alpha_dropout,
    "slopes": lambda x, r: F.leaky_relu(x, r) + F.elu(x, r) + F.hardsigmoid(x, r, r) + F.celu(x, r),
    "selu": lambda x, r: F.selu(x, 1 + r, r),
    "thresholds": lambda x, r: F.hardshrink(x, r) + F.softshrink(x, r) + F.softplus(x, r, r),
    "bounds": lambda x, r: x.clip(-r, r) + F.hardtanh(x, -r, r),
    "smoothing": lambda x, r: F.cross_entropy(x, x.argmax(1), label_smoothing=r),
    "label_smooth": lambda x, r: F.label_smooth(x, epsilon=r),
    "huber": lambda x, r: F.smooth_l1_loss(x, x * x, delta=r),
    "temperature": lambda x, r: F.softmax(x / r) + F.gumbel_softmax(x, r),
    "fills": lambda x, r: (
        paddle.full_like(x, r) + x.masked_fill(x > 0, r) + F.pad(x, [0] * 4, value=r)
    ),
    "fill_": lambda x, r: paddle.full([1], r) * x + paddle.zeros_like(x).fill_(r),
    "std": lambda x, r: x + paddle.normal(r, r, x.shape) + paddle.uniform(x.shape, min=-r, max=r),
    "powers": lambda x, r: x.abs() ** r + paddle.scale(x, r, r) + paddle.lerp(x, x * x, r),
    "epsilon": lambda x, r: F.layer_norm(x, [24], epsilon=r / 1e3) + F.normalize(x, epsilon=r),
    "momentum": lambda x, r: F.batch_norm(
        x, paddle.zeros([24]), paddle.ones([24]), None, None, True, r
    ),
    "norm": lambda x, r: paddle.linalg.vector_norm(x, 2.5 + r, 1),
}
BY_COUNT = {
    "topk": lambda x, n: x.topk(n)[0],
    "linspace": lambda x, n: paddle.linspace(0, 1, n)[:, None, None] * x,
    "eye": lambda x, n: paddle.eye(n, 24) @ x.T,
    "one_hot": lambda x, n: F.one_hot(x.argmax(1) % 2, n).T @ x,
    "roll": lambda x, n: x.roll(n, 1) + x.roll(n),
    "randint": lambda x, n: x * paddle.randint(0, n, [1]).astype("float32"),
    "randperm": lambda x, n: x[:, paddle.randperm(n)] * 2,
    "triangle": lambda x, n: x.tril(n),
    "repeats": lambda x, n: x.tile([n]) + x.repeat_interleave(n, 1),
    "multinomial": lambda x, n: paddle.multinomial(x.abs(), n),
}


def results_of(function, number):
    return outcome(lambda x: function(x, number), [floats(4, 24)], grad=True)


@pytest.mark.parametrize("name", [*BY_RATE, *BY_COUNT])
def test_two_translations_serve_all_values(name):
    function = BY_RATE.get(name) or BY_COUNT[name]
    compiled = native(lambda x, number: function(x, number))
    sotjit.reset()
    for count in range(2, 12):
        number = count / 17 if name in BY_RATE else count
        assert_close(*(results_of(each, number) for each in (compiled, function)))
    assert sotjit.stats().translations == 2
