"""Each lowering rule gives eager's values and gradients, with no node left eager."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import SPECIAL, check, floats, integers, native, tensors

import sotjit
from sotjit.paddle_compat import versions

UNARY = {
    **{name: getattr(paddle, name) for name in "abs ceil cos erf exp expm1 floor sign".split()},
    **{name: getattr(paddle, name) for name in "sin square tanh trunc log log2 log10".split()},
    **{name: getattr(paddle, name) for name in "log1p sqrt rsqrt reciprocal".split()},
    **{name: getattr(paddle, name) for name in "isnan isinf isfinite".split()},
    **{name: getattr(F, name) for name in "relu relu6 hardtanh hardsigmoid hardswish".split()},
    **{name: getattr(F, name) for name in "leaky_relu elu silu swish gelu softplus mish".split()},
    **{name: getattr(F, name) for name in "sigmoid log_sigmoid softsign tanhshrink".split()},
    "gelu_tanh": lambda x: F.gelu(x, approximate=True),
    "selu": F.selu,
    "hardshrink": F.hardshrink,
    "tan": paddle.tan,
    "clip": lambda x: x.clip(-0.3, 0.8),
    "negative": lambda x: -x,
    "numbers": lambda x: (2 - x) * 3 / 7 + 1,
    "over": lambda x: 2 / x,
    "cube": lambda x: x**3,
    "root": lambda x: x**0.5,
    "power": lambda x: x**1.7,
    "exponential": lambda x: 1.5**x,
    "scale": lambda x: paddle.scale(x, 3.0, 2.0, bias_after_scale=False),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_tensor(name):
    function = UNARY[name]
    positive = name.startswith("log") or name in ("sqrt", "rsqrt", "root", "power")
    x = floats(3, 7) * 2
    check(lambda x: function(x), abs(x) + 0.1 if positive else x)


@pytest.mark.parametrize("name", UNARY)
def test_nan_infinity_and_signed_zero_are_eagers(name):
    function = UNARY[name]
    # In pairs, as Paddle's vector code is at odds with its scalar code: there sqrt(inf) is NaN.
    pairs = tensors(SPECIAL.reshape(-1, 2), grad=False)
    expected = np.concatenate([function(x).numpy() for x in pairs])
    got = native(lambda x: function(x))(paddle.concat(pairs)).numpy()
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
    if name in ("negative", "relu", "relu6", "clip", "abs", "root", "numbers", "sign", "tanh"):
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))


X, Y, ROW = floats(4, 5, 6), floats(4, 5, 6, seed=1), floats(6)
IMAGE, PICKS = floats(2, 4, 6, 8), integers(4, 3)
WHOLE, DIVISORS = integers(50, 3, 11, low=-50), integers(9, 11, low=1) * np.resize([1, -1], 11)
LABELS = np.array([1, 0, -100, 8])


def assigned(x, y):
    z = x * 2
    z[1:3, ::2] = y[0, :3]
    z[0, 1] = 4.0
    return z.add_(y)


CASES = {
    "arithmetic": (lambda x, y: (x + y) * x - y / (x * x + 1), X, ROW),
    "promotion": (lambda x, y: x * y + x, X, ROW.astype("float64")),
    "extremes": (lambda x, y: paddle.maximum(x, y) * paddle.minimum(x, y), X.round(), Y.round()),
    "tensor_power": (lambda x, y: (x.abs() + 0.5) ** y, X, Y),
    "integers": (lambda a, b: (a // b, a % b, a * b - 3, a / b, a.abs(), a**2), WHOLE, DIVISORS),
    "huge_integers": (lambda a: (a * (2**53 + 1), a + (2**53 + 1), (2**53 + 1) - a), WHOLE),
    "bits": (lambda a, b: (a & b, a | b, a ^ b, ~a), WHOLE, DIVISORS),
    "logic": (lambda x, y: (~(x > y) & (x <= 0.5)) | (x == y) ^ (y != 0), X, Y),
    "casts": (lambda x: ((x.detach() * 9).astype("int32").astype("bool"), x.astype("float64")), X),
    "where": (lambda x, y: paddle.where(x > 0, x, y), X, ROW),
    "masked_fill": (lambda x, y: x.masked_fill(y > 0, -2.0), X, ROW),
    "add_n": (lambda x, y: paddle.add_n([x, y, x]), X, Y),
    "prelu": (lambda x, w: F.prelu(x, w), IMAGE, floats(4)),
    "swiglu": (lambda x: (paddle.incubate.nn.functional if versions.IS_3_2 else F).swiglu(x), X),
    "sums": (lambda x: (x.sum(), x.sum(0), x.sum([0, 2], keepdim=True), x.mean(1)), X),
    "count": (lambda x: ((x > 0).sum(1), (x > 0).any(0), (x > -2).all()), X),
    "largest": (lambda x: (x.max(1), x.min(), x.amax(-1), x.amin(0)), X.round()),
    "positions": (lambda x: (x.argmax(1), x.argmin(), x.argmax(-1, keepdim=True)), X.round()),
    "product": (lambda x: x.prod(1), X),
    "norms": (lambda x: (paddle.logsumexp(x, 1), F.normalize(x, axis=-1)), X),
    "softmax": (lambda x: (F.softmax(x), F.softmax(x * 40, 0), F.log_softmax(x * 40, 1)), X),
    "cross_entropy": (lambda x, y: F.cross_entropy(x, y), floats(4, 9), LABELS),
    "soft_labels": (
        lambda x, y: F.cross_entropy(x, F.softmax(y.detach()), soft_label=True),
        floats(4, 9),
        floats(4, 9, seed=1),
    ),
    "logistic_loss": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, F.label_smooth((y > 0).astype(x.dtype))),
        X,
        Y,
    ),
    "bce_loss": (lambda x, y: F.binary_cross_entropy(F.sigmoid(x), (y > 0).astype(x.dtype)), X, Y),
    "view_shape": (lambda x: (x * 2).view([2, -1]).tanh(), X),
    "huber_loss": (lambda x, y: F.smooth_l1_loss(x, y), X, Y),
    "lerp": (lambda x, y: paddle.lerp(x, y, 0.3), X, ROW),
    "einsum": (lambda x, y: paddle.einsum("bik,bjk->jbi", x, y), X, Y),
    "spreads": (lambda x, v: (x.repeat_interleave(2, 1), *paddle.meshgrid(v, v * 2)), X, ROW),
    "pixel_shuffle": (
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_shuffle(x, 2, "NHWC") * x.numel()),
        IMAGE,
    ),
    "index_sample": (lambda x, i: x.index_sample(i), X[0], integers(6, 5, 9)),
    "identity_loss": (
        lambda x: [paddle.incubate.identity_loss(x * x, way) for way in ("sum", 1, "none")],
        X,
    ),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [6], w, b), X, ROW, ROW * 2),
    "group_norm": (lambda x, w: F.group_norm(x, 2, weight=w, bias=w * 2), IMAGE, floats(4)),
    "group_norm_last": (
        lambda x, w: F.group_norm(x, 2, weight=w, bias=w * 2, data_format="NHWC"),
        IMAGE,
        floats(8),
    ),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w, bias=w * 2), IMAGE, floats(4)),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=2), integers(5, 3, 4), floats(5, 9)),
    "dropout": (lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"), X),
    "views": (lambda x: x.transpose([2, 0, 1]).reshape([3, 2, -1]).unsqueeze(1).flatten(2) * 2, X),
    "slices": (lambda x: x[1:, None, ::2, -1] * x[0, :3, 2] + x[..., ::-1].sum(), X),
    "slice_op": (lambda x: paddle.slice(x, [0, 2], [1, -4], [9, -1]) * 2, X),
    "pieces": (lambda x: x.chunk(3, -1)[1] * x.split([2, 4], 2)[0] + x.unbind(0)[2][:, :2], X),
    "joins": (lambda x, y: (paddle.concat([x, y * 2, x], 1), paddle.stack([x, y], -1)), X, Y),
    "repeats": (lambda x: (x.tile([2, 1, 2]), x.expand([3, -1])), ROW),
    "turns": (lambda x: (x.flip([0, 2]), x.roll([1, -2], [0, 1]), x.roll(7)), X),
    "triangles": (lambda x: x.tril(1) + x.triu(-1), X),
    "pads": (
        lambda x: [F.pad(x, [1, 2, 0, 3], mode) for mode in ("constant", "reflect", "replicate")],
        IMAGE,
    ),
    "gathers": (lambda x, i: (x.gather(i, 1), x.index_select(i, 2), x[:, i] * 2), X, PICKS),
    "along_axis": (lambda x, i: x.take_along_axis(i, 2), X, integers(6, 4, 5, 9)),
    "gather_nd": (lambda x, i: x.gather_nd(i), X, integers(4, 3, 2)),
    "one_hot": (lambda i: F.one_hot(i, 5), PICKS),
    "constants": (
        lambda x: x * paddle.arange(6.0) + paddle.to_tensor([1.0, 2, 3, 4, 5, 6]) + x.shape[0],
        X,
    ),
    "fills": (lambda x: (paddle.zeros_like(x), paddle.full([3], 2, "int32"), paddle.shape(x)), X),
    "assignment": (assigned, X, Y),
    "resize": (
        lambda x: (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, [9, 5], mode="bilinear"),
            F.interpolate(x, [7, 11], mode="bilinear", align_corners=True),
        ),
        IMAGE,
    ),
    "matmuls": (lambda x, y, v: (x @ y.mT, x @ v, v @ y.mT, F.linear(x, y[0].T)), X, Y, ROW),
    "attention": (
        lambda q, k, m: F.softmax(q @ k.mT / 3 + m.detach()) @ (k * 2),
        X,
        Y,
        floats(5, 5),
    ),
    "fused attention": (lambda q, k: F.softmax(q.sin() @ k.cos().mT / 3) @ (k * 2), X, Y),
    "convolutions": (
        lambda x, w, d: (
            F.conv2d(x, w, d[:, 0, 0, 0], stride=2, padding="SAME"),
            F.conv2d(x, d, padding=[1, 0, 2, 1], groups=4),
            F.conv2d_transpose(x, w, stride=2, padding=1, output_padding=1),
            F.conv2d(x.transpose([0, 2, 3, 1]), w, dilation=2, data_format="NHWC"),
        ),
        IMAGE,
        floats(4, 4, 3, 3),
        floats(4, 1, 3, 3),
    ),
    "pools": (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1, exclusive=False),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, [3, 2]),
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_and_its_gradient(name):
    check(*CASES[name])


def refusals(function, arrays):
    """For each input and result in turn, whether backward fails after it was overwritten."""
    found = []
    while True:
        inputs = tensors(arrays, grad=True)
        results = function(*inputs)
        results = list(results) if isinstance(results, list | tuple) else [results]
        losses = [result.astype("float64").sum() for result in results if not result.stop_gradient]
        if not losses or len(found) == len(inputs + results):
            return found
        (inputs + results)[len(found)]._bump_inplace_version()
        try:
            sum(losses).backward()
            found.append(False)
        except RuntimeError:
            found.append(True)


# Paddle 3.2 keeps a tensor that another indexes, and only a copy of a transposed one.
OTHERWISE_IN_3_2 = {"gathers": 0, "matmuls": 1, "attention": 1}


@pytest.mark.parametrize("name", [*UNARY, *CASES])
def test_backward_refuses_the_overwritten_tensors_that_eager_does(name):
    function, *arrays = CASES.get(name) or (lambda x: UNARY[name](x), floats(3, 7))
    sotjit.reset()
    expected = refusals(function, arrays)
    if versions.IS_3_2 and name in OTHERWISE_IN_3_2:
        expected[OTHERWISE_IN_3_2[name]] ^= True
    assert refusals(native(function), arrays) == expected


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "attention", "fused attention", "sums"])
def test_float64_is_computed_in_float64(name):
    function, *arrays = CASES[name]
    check(function, *(array.astype("float64") for array in arrays), tolerance=1e-12)


@pytest.mark.parametrize(
    "function", [lambda x: F.group_norm(x, 2), lambda x: F.avg_pool2d(x, 2, 3, 1, ceil_mode=True)]
)
def test_where_paddles_kernel_is_peculiar_it_runs(function):
    check(lambda x: function(x) * 2, floats(2, 4, 7, 9), eager_ops=1)


@pytest.mark.parametrize("length", [3, 8, 13])
def test_softmax_of_a_masked_row_is_eagers(length):
    x = floats(3, length)
    x[0], x[1, 1:] = -np.inf, -np.inf
    check(lambda x: (F.softmax(x), F.softmax(x, 0), x.max(1), x.argmax(1)), x, grad=False)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), 4),
        (lambda x, i: (x.gather(i), x * 2)[1], 9),
        (lambda x, i: F.cross_entropy(x[:1], i), 3),
        (lambda x, i: (i + 1) // i, 0),
    ],
)
def test_bad_data_raises_eagers_error(function, bad):
    sotjit.reset()
    x, compiled = paddle.ones([4, 3]), native(function)
    compiled(x, paddle.to_tensor([1]))
    assert sotjit.stats().eager_ops == 0
    with pytest.raises(Exception) as expected:
        function(x, paddle.to_tensor([bad]))
    with pytest.raises(expected.type):
        compiled(x, paddle.to_tensor([bad]))
