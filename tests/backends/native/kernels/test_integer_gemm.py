"""`precision="int8"`: products in integers, on scales that come from the data."""

import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from saved import exporting
from support.native_comparison import floats, native
from support.versions import needs_paddle_3_3

import sotjit
from sotjit.backends.native import target
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.llvm import dots
from sotjit.backends.native.runtime.profile import profile

ERROR = 0.02  # In the 2-norm.

pytestmark = pytest.mark.usefixtures("inference")


def int8(layer, **options):
    return native(layer, freeze=True, precision="int8", **options)


def run(function, x):
    """The result, and how many integer kernels made it."""
    with profile() as launches:
        y = function(paddle.to_tensor(x)).numpy()
    return y, sum(label.count("int8 ") * len(times) for label, times in launches.items())


def error(found, layer, x):
    expected = layer(paddle.to_tensor(x)).numpy()
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class Residual(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(33, 33, 1), nn.BatchNorm2D(33)

    def forward(self, x):
        y = nn.functional.gelu(x)
        return nn.functional.relu(self.norm(self.conv(y)) + y).mean(1)


LAYERS = {
    "1x1": (lambda: nn.Conv2D(64, 130, 1), (2, 64, 21, 19)),
    "odd channels": (Residual, (3, 33, 9, 30)),
    "strided 1x1": (lambda: nn.Conv2D(32, 16, 1, 2), (2, 32, 7, 9)),
    "padded 1x1": (lambda: nn.Conv2D(32, 16, 1, padding=1), (2, 32, 7, 9)),
    "window": (lambda: nn.Conv2D(19, 24, (3, 2), (2, 1), (2, 1), (1, 2)), (3, 19, 9, 12)),
    "long line": (lambda: nn.Conv1D(32, 16, 1), (2, 32, 500)),
    "volume": (lambda: nn.Conv3D(16, 16, 2, padding=1), (1, 16, 3, 4, 5)),
    "deep matrix": (lambda: nn.Linear(2100, 70), (2, 7, 2100)),
    "one row": (lambda: nn.Linear(40, 300), (1, 40)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_in_integers_at_every_size(name):
    build, shape = LAYERS[name]
    (layer := build()).eval()
    fast = int8(layer)
    for more in (0, 1, 2):
        x = floats(shape[0] + more, *shape[1:])
        y, kernels = run(fast, x)
        assert kernels == 1 and ERROR / 100 < error(y, layer, x) < ERROR


def signed_dot(sums, first, second):
    """NEON's `sdot`, for any CPU."""
    for shift in (0, 8, 16, 24):
        sums += ((first << shift) >> 24) * ((second << shift) >> 24)
    return sums


@pytest.mark.parametrize("features", ["sse2", "ssse3 avx2 fma", "avx2 fma avxvnni", "sse2 sse3"])
def test_every_instruction_gives_the_same_sums(features, monkeypatch):
    layer = nn.Sequential(nn.Conv2D(35, 20, 1), nn.ReLU(), nn.Conv2D(20, 17, 2, padding=1))
    x, host = floats(2, 35, 9, 11), target.Target.host()
    expected, _ = run(int8(layer), x)
    if not all(map(host.has, features.split())):
        pytest.skip("this CPU lacks them")
    if "sse3" in features.split():
        row = next(x for x in table.MICROKERNELS if x.instruction is dots.SDOT)
        row = row._replace(instruction=dots.SDOT._replace(accumulate=signed_dot), feature="sse3")
        monkeypatch.setattr(table, "MICROKERNELS", (row, *table.MICROKERNELS))
    older = host.triple, "x86-64", ",".join(f"+{each}" for each in features.split())
    monkeypatch.setattr(target, "_host", lambda: older)
    sotjit.reset()
    y, kernels = run(int8(layer), x)
    assert kernels == 2 and np.linalg.norm(y - expected) < 2e-3 * np.linalg.norm(expected)


def test_a_bias_in_each_channel_costs_no_precision():
    layer, x = nn.Conv2D(64, 32, 1), floats(1, 64, 20, 20)
    shifted = x + 50 * floats(1, 64, 1, 1)
    y, _ = run(int8(layer), shifted)
    expected = layer(paddle.to_tensor(shifted)).numpy()
    assert (y - expected).std() < ERROR * expected.std((2, 3)).mean()


def test_large_pixels_cost_the_small_ones_no_precision():
    layer, x = nn.Conv2D(64, 64, 1), floats(1, 64, 8, 12)
    x[:, :, :3] *= 1e6
    y, _ = run(int8(layer), x)
    assert error(y[:, :, 3:], layer, x[:, :, 3:]) < ERROR


@pytest.mark.parametrize("size", [1, 2])
def test_an_image_does_not_depend_on_its_batch_or_on_the_threads(size, monkeypatch):
    layer, x = nn.Conv2D(32, 48, size), floats(3, 32, 30, 25)
    x[0] *= 1e6
    x[2, 5, 3, 3] = np.nan
    alone, _ = run(int8(layer), x[1:2])
    monkeypatch.setenv("SOTJIT_NUM_THREADS", "2")
    sotjit.reset()
    y, _ = run(int8(layer), x)
    assert np.array_equal(y[1:2], alone) and error(y[:1], layer, x[:1]) < ERROR
    assert np.isnan(y[2, :, 3, 3]).all()
    assert np.isnan(y[2]).sum() == (48 if size == 1 else y[2].size)


def test_zeros_and_extreme_rows():
    layer = nn.Linear(32, 32, bias_attr=False)
    x = floats(4, 32) * np.array([[0], [1e-25], [1e30], [1]], "float32")
    x[3, 0] = np.inf
    y, _ = run(int8(layer), x)
    expected = x[1:3] @ layer.weight.numpy()
    assert not y[0].any() and not np.isfinite(y[3]).any()
    assert (abs(y[1:3] - expected).max(1) < 2 * ERROR * abs(expected).max(1)).all()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv2D(3, 32, 5), (1, 3, 9, 9)),
        (lambda: nn.Conv2D(32, 32, 3, groups=32), (1, 32, 9, 9)),
        (lambda: nn.Conv2D(16, 16, 7), (1, 16, 9, 9)),
        (lambda: nn.Conv2D(64, 2, 1), (1, 64, 9, 9)),
        (lambda: nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Conv2D(64, 64, 1)), (1, 64, 9, 9)),
    ],
)
def test_a_layer_that_would_gain_nothing_stays_in_float32(build, shape):
    layer, x = build(), floats(*shape)
    y, kernels = run(int8(layer), x)
    assert kernels == 0 and error(y, layer, x) < 1e-5


def test_weights_keeps_its_meaning():
    layer = nn.Sequential(nn.Conv1D(32, 32, 1), nn.Linear(64, 64))
    with profile() as launches:
        int8(layer, weights="fp16")(paddle.to_tensor(floats(2, 32, 64)))
    assert "int8 conv" in str([*launches]) and "64x64 in fp16" in str([*launches])


def test_new_weights_are_rounded_again():
    layer, x = nn.Linear(32, 32), floats(5, 32)
    run(fast := int8(layer), x)
    layer.weight.set_value(floats(32, 32) * 9)
    assert error(run(fast, x)[0], layer, x) < ERROR


def test_a_nan_among_the_weights_spoils_one_channel():
    layer, x = nn.Conv2D(32, 32, 1), floats(1, 32, 4, 4)
    run(fast := int8(layer), x)
    layer.weight.set_value(
        np.where(np.arange(1024).reshape(32, 32, 1, 1) == 70, np.nan, layer.weight)
    )
    assert np.isnan(run(fast, x)[0]).any((0, 2, 3)).nonzero()[0].tolist() == [2]


def test_an_unpickled_layer_runs_in_integers():
    needs_paddle_3_3("pickling of tensors")
    layer, x = nn.Conv2D(32, 32, 1), floats(1, 32, 4, 4)
    fast = sotjit.symbolic_translate(layer, freeze=True, precision="int8")
    y, kernels = run(pickle.loads(pickle.dumps(fast)), x)
    assert kernels == 1 and error(y, layer, x) < ERROR


def test_a_saved_model_takes_the_option(tmp_path):
    layer, x = nn.Conv2D(32, 32, 1), floats(2, 32, 8, 8)
    paddle.jit.save(layer, f"{tmp_path}/inference", [paddle.static.InputSpec([None, 32, 8, 8])])
    model = sotjit.load(tmp_path, precision="int8")
    y, kernels = run(lambda x: model(x)[0], x)
    assert kernels == 1 and error(y, layer, x) < ERROR
    sotjit.install(precision="int8")
    try:
        predictor = paddle.inference.create_predictor(exporting.config_for(tmp_path))
        assert np.array_equal(exporting.predict(predictor, x)[0], y)
        with pytest.raises(ValueError, match="needs freeze=True"):
            paddle.jit.to_static(layer, full_graph=False)(paddle.to_tensor(x))
    finally:
        sotjit.uninstall()
    needs_paddle_3_3("pickling of tensors")
    assert np.array_equal(pickle.loads(pickle.dumps(model))(x)[0], y)


def test_a_model_that_is_not_frozen_or_is_trained_gets_an_error():
    layer, x = Residual(), paddle.to_tensor(floats(2, 33, 4, 4))
    with pytest.raises(ValueError, match="precision='int8' needs freeze=True"):
        sotjit.symbolic_translate(layer, precision="int8")
    with pytest.raises(ValueError, match="backend 'native'"):
        sotjit.symbolic_translate(layer, precision="int8", freeze=True, backend="eager")
    with pytest.raises(ValueError, match="being trained: its weights or statistics are updated"):
        int8(layer)(x)
    assert not layer.norm._mean.numpy().any()
    layer.eval()
    with paddle.enable_grad(), pytest.raises(ValueError, match="gradients are recorded"):
        int8(layer)(x)
