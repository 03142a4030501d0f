"""Samples of the random ops."""

import paddle
import paddle.nn.functional as F
from ops.drawing import FLOATS, NUMBERS
from ops.patterns import CPU, fractions, in_place, of_a_copy, with_tensor
from paddle import _C_ops as C


def fractional_pool(function, sides):
    return lambda d: (function, d.tensor([1, 2, *[d.count(7, 8)] * sides]), 3, None, None, True)


SAMPLES = {
    **{
        name: lambda d, name=name: (getattr(C, name), fractions(d, d.shape(1)))
        for name in ("bernoulli", "dirichlet", "poisson", "standard_gamma")
    },
    "binomial": lambda d: (
        paddle.binomial,
        x := d.tensor(None, low=1, high=9),
        fractions(d, x.shape),
    ),
    "class_center_sample": lambda d: (
        lambda x: F.class_center_sample(x, 20, 6)[0],
        d.index([d.count(2, 9)], 9),
    ),
    "dropout": lambda d: (
        lambda x, rate, training, mode: F.dropout(x, rate, training=training, mode=mode),
        d.tensor(),
        d.number(0.0, 1.0),
        d.often(),
        d.pick("upscale_in_train", "downscale_in_infer"),
    ),
    "exponential": in_place(C.exponential_, (0.5,)),
    "fractional_max_pool2d": fractional_pool(F.fractional_max_pool2d, 2),
    "fractional_max_pool3d": fractional_pool(F.fractional_max_pool3d, 3),
    "gaussian": lambda d: (paddle.normal, d.number(), d.number(0.0), d.shape()),
    "gaussian_inplace": in_place(paddle.normal_, (), (0.0,)),
    "gumbel_softmax": with_tensor(
        lambda d, x: (F.gumbel_softmax, d.number(0.5), d.flag(), d.axis(x)), dtypes=FLOATS
    ),
    "multinomial": lambda d: (
        paddle.multinomial,
        fractions(d, d.shape(1, 2)),
        d.count(1, 3),
        d.flag(),
    ),
    "randint": lambda d: (paddle.randint, d.count(-3, 2), d.count(2, 9), d.shape()),
    "random": lambda d: (of_a_copy(paddle.Tensor.random_), d.tensor(), 0, d.count(2, 9)),
    "randperm": lambda d: (paddle.randperm, d.size(), d.pick(*NUMBERS)),
    "rrelu": lambda d: (F.rrelu, d.tensor(), 0.1, d.number(0.2, 0.9), d.flag()),
    "truncated_gaussian_random": lambda d: (
        C.truncated_gaussian_random,
        d.shape(1),
        0.0,
        1.0,
        0,
        -2.0,
        2.0,
        paddle.float32,
        CPU,
    ),
    "uniform": lambda d: (
        paddle.uniform,
        d.shape(),
        d.pick(*FLOATS),
        d.number(-2, 0),
        d.number(0.5),
    ),
    "uniform_inplace": in_place(paddle.Tensor.uniform_, (-2, 0), (0.5,)),
}
