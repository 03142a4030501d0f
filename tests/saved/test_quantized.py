"""Quantized exports give what Paddle's predictor does, from native code."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from saved import quantized
from saved.exporting import Wrapped, assert_close, check, config_for, normal, predict, save
from saved.legacy.trial import assert_compiled, ours
from saved.legacy.writing import OldProgram, answers, config_of

import sotjit
from sotjit.backends.native.runtime.profile import profile
from sotjit.saved import quantized_weights

IMAGE = normal(2, *quantized.SHAPE, seed=7)
# A sum that is added up in another order may be rounded to the next whole number.
FEW_STEPS = 3 / 127


def count(report, name):
    return sum(node.name == name for graph in report.graphs for node in graph.nodes)


@pytest.mark.parametrize("name", quantized.EXPORTS)
def test_an_export_is_native(name, tmp_path):
    folder = quantized.EXPORTS[name](tmp_path)
    with sotjit.record() as report:
        stats = check(folder, [IMAGE], tolerance=FEW_STEPS, full_graph=True)
    assert stats.eager_ops == 0
    assert (count(report, "quantize_symmetric") == 0) == (name == "converted_json")
    assert count(report, "whole_weight") == 5 * ("frozen" in name) + 4 * (name == "converted_old")
    check(folder, [IMAGE], tolerance=1e-6, backend="eager")


@pytest.mark.parametrize("trains", [False, True])
def test_a_json_file_that_paddle_cannot_run_gives_what_the_old_format_does(trains, tmp_path):
    old = quantized.converted_to_old(tmp_path / "old", trains=trains, converts=not trains)
    new = quantized.converted(tmp_path / "new", trains=trains, converts=not trains)
    expected = predict(core.create_predictor(config_for(old)), IMAGE)
    assert_close(sotjit.load(new, full_graph=True, backend="eager")(IMAGE), expected, 1e-6)


def test_without_the_passes_that_delete_pairs_paddle_gets_the_model(tmp_path):
    config = config_for(quantized.EXPORTS["converted_json"](tmp_path))
    config.switch_ir_optim(False)
    with pytest.warns(sotjit.SotjitWarning, match="passes"):
        ours(config)


def test_a_loaded_layer_is_captured_whole(tmp_path):
    layer = paddle.jit.load(f"{quantized.EXPORTS['trained_json'](tmp_path)}/inference")
    layer.eval()
    sotjit.reset()
    x, compiled = paddle.to_tensor(IMAGE), sotjit.symbolic_translate(layer, backend="eager")
    with sotjit.record() as report:
        assert_close([compiled(x).numpy()], [layer(x).numpy()], 1e-6)
    assert count(report, "quantize_symmetric") and sotjit.stats().breaks == 0


def test_the_other_fake_ops_in_a_json_file(tmp_path):
    def forward(self, x):
        c = paddle._C_ops
        whole, scales = c.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 0, 1)
        coarse, scale = c.fake_quantize_abs_max(x, 4, 1)
        return (
            c.fake_channel_wise_dequantize_max_abs(whole, [scales, self.scale], [8, 8], 0, 1),
            c.fake_dequantize_max_abs(coarse, scale, 7.0),
            *c.fake_quantize_dequantize_abs_max(x, 8, 1),
            *c.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, 0),
        )

    save(Wrapped(forward, scale=np.float32([1.5])), tmp_path, [3, 5])
    assert check(tmp_path, [normal(3, 5)], tolerance=0).eager_ops == 0


def edges():
    """Each tie and its neighbours at a scale of 127, special values, and others."""
    ties = np.arange(-130, 130, dtype="float32") + 0.5
    special = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -1e-9, 3e38])
    beside = [np.nextafter(ties, np.float32(way)) for way in (-999, 999)]
    return np.concatenate([ties, *beside, special, normal(4000)])


def assert_same_bits(p, folder):
    paths = p.save(folder)
    expected = answers(core.create_predictor(config_of(*paths)), p.feeds)
    sotjit.reset()
    for (got, _), (wanted, _) in zip(answers(ours(config_of(*paths)), p.feeds), expected):
        np.testing.assert_array_equal(got, wanted)
        numbers = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))
    assert sotjit.stats().native_ops and sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("round_type", [0, 1])
def test_ties_limits_and_special_values_have_paddles_bits(round_type, tmp_path):
    p, scales = OldProgram(), np.float32([127, 2.7, 0.0123, 0, 1e-31, 1e30])
    x = p.input(np.tile(edges(), (len(scales), 1)))
    for axis, scale in ((0, scales), (-1, scales[:1]), (-1, scales[1:2])):
        reads = {"Scale": p.weight(scale), "ZeroPoint": p.weight(np.ones_like(scale))}
        options = {"quant_axis": axis, "round_type": round_type}
        whole = p.op("quantize_linear", reads | {"X": x}, {"Y": p.variable()}, **options)
        back = p.op("dequantize_linear", reads | {"X": whole}, {"Y": p.variable()}, **options)
        p.fetch(whole, back)
    assert_same_bits(p, tmp_path)


def test_a_nan_reaches_a_scale_only_as_it_does_in_paddle(tmp_path):
    p, data = OldProgram(), normal(3, 4, 5)
    data[1, 0, 0] = data[2, 1, 3] = np.nan
    data[1, 0, 2] = 9
    x, op = p.input(data), "fake_channel_wise_quantize_dequantize_abs_max"
    for kind, axis in (op, 0), (op, 1), ("fake_quantize_dequantize_abs_max", 0):
        writes = {"Out": p.variable(), "OutScale": p.variable()}
        p.op(kind, {"X": x}, writes, quant_axis=axis)
        p.fetch(*writes.values())
    assert_same_bits(p, tmp_path)


def product(weight):
    """It declares a weight of floats, whatever it stores, as Paddle's exporters do."""
    p = OldProgram()
    name, scale = p.weight(weight.astype("float32")), p.weight(np.float32([1, 2, 3]))
    p.weights[name] = weight
    reads = {"X": name, "Scale": scale, "ZeroPoint": scale}
    matrix = p.op("dequantize_linear", reads, {"Y": p.variable(shape=[4, 3])}, quant_axis=1)
    return p.fetch(p.op("matmul_v2", {"X": p.input(normal(2, 4)), "Y": matrix}))


WHOLE = np.arange(-6, 6).reshape(4, 3)


def test_one_program_is_compiled_for_each_kind_of_weight(tmp_path):
    kinds = (WHOLE.astype("float32"), 1), (WHOLE.astype("int8"), 0), (np.float32(WHOLE / 4), 0)
    for weight, rounded in kinds:
        with sotjit.record() as report:
            p = product(weight)
            assert assert_compiled(p.save(tmp_path), [p.feeds]).eager_ops == 0
        assert count(report, "whole_weight") == rounded


def test_a_weight_that_stops_being_whole_is_no_longer_rounded(tmp_path):
    p = product(WHOLE.astype("float32"))
    model = sotjit.load(p.save(tmp_path)[0])
    (before,) = model(**p.feeds)
    weight = next(x for x in model.parameters() if x.ndim == 2)
    weight.set_value(weight / 4)
    assert_close(model(**p.feeds), [before / 4])


def wide_network():
    unit = lambda *sizes, **more: (nn.Conv2D(*sizes, **more), norm(sizes[1]), nn.ReLU())
    return nn.Sequential(
        *(*unit(3, 32, 3, 1, 1), *unit(32, 32, 3, 2, 1, groups=32), *unit(32, 24, 1)),
        *(*unit(24, 20, 3, padding=1), nn.Flatten(), nn.Linear(320, 10)),
    )


def norm(channels):
    """With factors of both signs, and channels that are always on or always off."""
    layer = nn.BatchNorm2D(channels, 0.0)
    layer.weight.set_value(normal(channels, seed=1))
    layer.bias.set_value(normal(channels, seed=2) * 3)
    return layer


@pytest.mark.parametrize("name", ["trained_linear", "trained_fake", "post_training_frozen"])
def test_an_export_runs_in_integers(name, tmp_path):
    folder = quantized.EXPORTS[name](tmp_path, build=wide_network)
    odd, predictor = IMAGE.copy(), core.create_predictor(config_for(folder))
    odd[0, 1, 2, 3], odd[1, 0, 5, 5] = np.nan, np.inf
    for precision in ("fp32", "int8"):
        model = sotjit.load(folder, full_graph=True, precision=precision)
        for x in (IMAGE, IMAGE * 50, odd):
            with profile() as launches:
                assert_close(model(x), predict(predictor, x), FEW_STEPS)
            assert str([*launches]).count("int8 ") == 4


def test_a_config_may_ask_for_int8_kernels(tmp_path):
    config = config_for(quantized.EXPORTS["trained_linear"](tmp_path))
    expected = predict(core.create_predictor(config_for(tmp_path)), IMAGE)
    config.enable_onednn()
    config.enable_onednn_int8()
    with profile() as launches:
        assert_close(predict(ours(config), IMAGE), expected, FEW_STEPS)
    assert "conv" in str([*launches])


@pytest.mark.parametrize("channels", [5, 17])
def test_a_nan_reaches_only_the_windows_that_read_it(channels, tmp_path):
    build = lambda: nn.Sequential(nn.Conv2D(channels, 16, 3, 2, 1), nn.Conv2D(16, 16, 1))
    folder = quantized.EXPORTS["trained_linear"](tmp_path, build=build, shape=(channels, 8, 8))
    (x := normal(2, channels, 8, 8))[1, 3, 1, 3] = np.nan
    (y,), expected = sotjit.load(folder)(x), predict(core.create_predictor(config_for(folder)), x)
    assert np.isnan(y).sum() == 4 * 16
    np.testing.assert_allclose(y, expected[0], atol=FEW_STEPS * np.nanmax(abs(y)))


@pytest.mark.parametrize("scale", [np.inf, 3e38, np.nan])
@pytest.mark.parametrize("name", ["trained_linear", "post_training_frozen"])
def test_a_weights_scale_that_is_not_finite_gives_paddles_results(name, scale, tmp_path):
    build = lambda: nn.Sequential(nn.Conv2D(3, 24, 3), nn.ReLU(), nn.Conv2D(24, 16, 1))
    folder = quantized.EXPORTS[name](tmp_path, build=build)
    image, path = IMAGE * (np.arange(8) > 3).astype("float32"), folder / "inference.pdiparams"
    model, stored = sotjit.load(folder), path.read_bytes()
    numbers = quantized_weights.scales(model.program)
    scales = [model._engine.start[slot.number].numpy() for slot in numbers]
    for own in (next(x for x in scales if x.size == channels) for channels in (24, 16)):
        spoilt = np.where(np.arange(own.size) == 1, scale, own.ravel()).astype("float32")
        path.write_bytes(stored.replace(own.tobytes(), spoilt.tobytes()))
        (wanted,) = predict(core.create_predictor(config_for(folder)), image)
        slack = FEW_STEPS * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        with profile() as launches:
            np.testing.assert_allclose(sotjit.load(folder)(image)[0], wanted, 0, slack)
        assert "conv" in str([*launches]) and "int8 " not in str([*launches])
