"""Samples of pointwise ops."""

import operator

import numpy as np
import paddle
import paddle.nn.functional as F
from ops.drawing import ANY, FLOATS, NUMBERS
from ops.patterns import DTYPES, alike, binary, unary, with_tensor, without
from paddle import _C_ops as C

WHOLE = ("int64", "int32", "bool")


ACTIVATIONS = "hardswish logsigmoid relu relu6 silu softsign swish tanh_shrink"


FUNCTIONS = """abs acos asin atan atanh ceil cos cosh erf erfinv exp expm1 floor
    isfinite isinf isnan lgamma log log10 log1p log2 reciprocal rsqrt sigmoid sign sin sinh sqrt
    square tan tanh trunc"""


COMPARISONS = dict(equal="eq", not_equal="ne", less_than="lt", less_equal="le")
COMPARISONS |= dict(greater_than="gt", greater_equal="ge")


ARITHMETIC = dict(add="add", subtract="sub", multiply="mul", divide="truediv", remainder="mod")
ARITHMETIC |= dict(floor_divide="floordiv", elementwise_pow="pow")


SAMPLES = {
    **{name: unary(getattr(C, name)) for name in f"{FUNCTIONS} {ACTIVATIONS}".split()},
    **{name: unary(getattr(C, name), ANY) for name in ("assign", "logical_not")},
    **{name: unary(getattr(C, name), FLOATS, 1) for name in ("elu", "leaky_relu")},
    **{name: unary(getattr(C, name), FLOATS, 1, 0.0) for name in ("hardshrink", "softshrink")},
    **{n: without([np.inf, -np.inf], unary(getattr(C, n))) for n in ("acosh", "asinh")},
    "bitwise_not": unary(C.bitwise_not, WHOLE),
    "cast": with_tensor(
        lambda d, x: (C.cast, d.pick(*DTYPES, paddle.float16, paddle.uint8, paddle.int8))
    ),
    "celu": unary(C.celu, FLOATS, 1, 0.5),
    "clip": lambda d: (
        paddle.clip,
        d.tensor(None, NUMBERS),
        d.maybe(d.number(-2, 0.5)),
        d.maybe(d.number(0)),
    ),
    "clone": unary(paddle.Tensor.clone, ANY),
    "digamma": lambda d: (C.digamma, d.pick(d.tensor(low=-6, high=30), d.tensor(low=0, high=2))),
    "gelu": lambda d: (F.gelu, d.tensor(), d.pick(False, True, "none", "tanh")),
    "hardsigmoid": unary(C.hardsigmoid, FLOATS, 2),
    "hardtanh": unary(C.hardtanh, FLOATS, 2),
    "logit": unary(C.logit, FLOATS, 1, 0.0, 0.1),
    "mish": unary(C.mish, FLOATS, 1, 1.0, 20.0),
    "round": lambda d: (paddle.round, d.tensor(None, NUMBERS), d.whole(0, 2)),
    "scale": lambda d: (C.scale, d.tensor(None, NUMBERS), d.number(), float(d.number()), d.flag()),
    "selu": unary(C.selu, FLOATS, 2, 1.01),
    "softplus": unary(F.softplus, FLOATS, 2, 0.5, 20.0),
    "stanh": unary(paddle.stanh, FLOATS, 2),
    "thresholded_relu": unary(C.thresholded_relu, FLOATS, 2),
    **{n: binary(getattr(C, n), getattr(operator, m)) for n, m in ARITHMETIC.items()},
    **{n: binary(getattr(C, n), getattr(operator, m), ANY) for n, m in COMPARISONS.items()},
    **{name: binary(getattr(C, name)) for name in ("maximum", "minimum", "fmax", "fmin")},
    **{
        f"bitwise_{n}": binary(getattr(C, f"bitwise_{n}"), None, WHOLE)
        for n in ("and", "or", "xor")
    },
    **{f"logical_{n}": binary(getattr(C, f"logical_{n}"), None, ANY) for n in ("and", "or", "xor")},
    "add_n": alike(lambda x, y: paddle.add_n([x, y, x])),
    "atan2": alike(C.atan2),
    "isclose": alike(paddle.isclose),
    "lerp": with_tensor(
        lambda d, x: (C.lerp, *(d.tensor(d.broadcasting(x.shape)) for _ in "ab")), dtypes=FLOATS
    ),
    "masked_fill": with_tensor(
        lambda d, x: (paddle.masked_fill, d.mask(d.broadcasting(x.shape)), d.number())
    ),
    "pow": unary(paddle.pow, FLOATS, 1, -2.0, 4.0),
    "swiglu": with_tensor(
        lambda d, x: (C.swiglu, d.pick(None, d.tensor(x.shape))), 1, dtypes=FLOATS
    ),
    "where": with_tensor(
        lambda d, x: (
            lambda x, y, m: paddle.where(m, x, y),
            d.tensor(d.broadcasting(x.shape), ANY),
            d.mask(x.shape),
        )
    ),
}

# Eager is wrong at these values, as docs/limits.md says.
for names, values in {
    "sqrt rsqrt pow elementwise_pow": [0, np.inf, -np.inf],
    "silu swish swiglu": [np.inf, -np.inf, 1e10, -1e10, -500, -89],
}.items():
    SAMPLES |= {name: without(values, SAMPLES[name]) for name in names.split()}
