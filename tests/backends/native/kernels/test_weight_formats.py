"""Matrices in small formats: those of `weights=`, and those that the user keeps narrow."""

import gc

import numpy as np
import paddle
import pytest
from saved import exporting
from support.native_comparison import SPECIAL, check, floats, integers, native

import sotjit
from sotjit.backends.native import target
from sotjit.backends.native.runtime import packed_weights
from sotjit.backends.native.runtime.profile import profile
from sotjit.paddle_compat.versions import IRREGULAR_CASTS
from sotjit.prims.passes import weight_packing

ERRORS = {"fp16": 6e-4, "bf16": 4e-3, "int8": 2e-2, "int4": 0.15}  # Of a row, in the 2-norm.

pytestmark = pytest.mark.usefixtures("inference")


def error(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def frozen(layer, weights):
    return native(layer, freeze=True, weights=weights)


class Tied(paddle.nn.Layer):
    def __init__(self, words=300, width=96):
        super().__init__()
        self.table, self.mix = paddle.nn.Embedding(words, width), paddle.nn.Linear(width, width)

    def forward(self, ids):
        return paddle.matmul(self.mix(self.table(ids)).tanh(), self.table.weight, transpose_y=True)


@pytest.mark.parametrize("weights", ERRORS)
@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (75, 131), (1100, 250)])
def test_a_product_is_as_close_as_its_format_allows(weights, depth, columns):
    layer = paddle.nn.Linear(depth, columns)
    fast = frozen(layer, weights)
    for rows in (1, 2, 7, 70):
        x = paddle.to_tensor(floats(rows, depth))
        with profile() as steps:
            found = fast(x)
        assert found.dtype == paddle.float32
        assert ERRORS[weights] / 50 < error(found, layer(x)) < ERRORS[weights]
        assert any(f"in {weights}" in label for label in steps)


@pytest.mark.parametrize("weights", [None, *ERRORS])
def test_weights_that_are_read_past_the_caches_give_the_same_bits(weights, monkeypatch, tmp_path):
    model, ids = Tied(width=75), paddle.to_tensor([7])
    cached = frozen(model, weights)(ids)
    sotjit.reset()
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weight_packing, "MOST_CACHED_BYTES", 0)
    with profile() as steps:
        assert np.array_equal(frozen(model, weights)(ids), cached)
    assert any("streamed" in label for label in steps)


@pytest.mark.parametrize("width", [96, 75])
def test_with_bfloat16_precision_the_cpus_dot_product_takes_both_operands(width):
    model = Tied(width=width)
    fast = native(model, freeze=True, weights="bf16", precision="bf16")
    for count in 1, 2, 7, 70:
        ids = paddle.to_tensor(integers(300, count))
        assert error(fast(ids), model(ids)) < 3 * ERRORS["bf16"]
    # The difference of the two inputs is lost only if they are rounded before the product.
    layer = paddle.nn.Linear(width, 64, bias_attr=False)
    layer.weight.set_value(paddle.eye(width)[:, :1].tile([1, 64]) - paddle.eye(width)[:, 1:2])
    layer.weight.set_value(layer.weight * paddle.linspace(1.1, 2.3, 64))
    x = paddle.ones([3, width]) + paddle.eye(width)[0] / 1024
    rounds = not native(layer, freeze=True, weights="bf16", precision="bf16")(x).astype(bool).any()
    assert rounds == target.Target.host().has("avx512bf16") and (frozen(layer, "bf16")(x) > 0).all()


@pytest.mark.parametrize("weights", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    "features", ["sse2", "ssse3", "ssse3 avx2 fma", "avx2 fma avxvnni", "avx512f avx512bw"]
)
def test_other_instructions_give_the_same_product(weights, features, monkeypatch):
    host, features = target.Target.host(), features.split()
    if not all(map(host.has, features)):
        pytest.skip("this CPU lacks them")
    older = host.triple, "x86-64", ",".join(f"+{each}" for each in features)
    monkeypatch.setattr(target, "_host", lambda: older)
    model, ids = Tied(), paddle.to_tensor(integers(300, 9))
    for part in (ids, ids[:1]):
        assert error(frozen(model, weights)(part), model(part)) < 2 * ERRORS[weights]


@pytest.mark.parametrize("weights", ERRORS)
def test_a_tied_table_is_packed_once_for_all_translations(weights):
    model = Tied()
    fast = frozen(model, weights)
    before = len(packed_weights._packed)
    for shape in ((1, 5), (1, 1), (3, 4)):
        ids = paddle.to_tensor(integers(300, *shape))
        assert error(fast(ids), model(ids)) < 2 * ERRORS[weights]
    assert sotjit.stats().translations > 1 and len(packed_weights._packed) == before + 2
    with pytest.raises(ValueError, match="300"):
        fast(paddle.to_tensor([[300]]))
    sotjit.reset()
    gc.collect()
    assert len(packed_weights._packed) == before


@pytest.mark.parametrize("weights", ERRORS)
def test_zeros_and_nan_stay_in_their_rows_and_columns(weights):
    layer, x, matrix = paddle.nn.Linear(64, 64, bias_attr=False), floats(5, 64), floats(64, 64)
    x[1], x[2, 40], matrix[:, 7] = 0, np.nan, 0
    x[3] *= 1e20
    x[4] *= 1e-20
    layer.weight.set_value(matrix)
    found = frozen(layer, weights)(paddle.to_tensor(x)).numpy()
    assert not found[1].any() and np.isnan(found[2]).all() and not found[[0, 3, 4], 7].any()
    assert error(found[[0, 3, 4]], x[[0, 3, 4]] @ matrix) < ERRORS[weights]


def test_new_weights_are_packed_again():
    model, other, ids = Tied(), Tied(), paddle.to_tensor([[1, 2]])
    fast = frozen(model, "int8")
    fast(ids)
    held = list(packed_weights._packed.values())  # As the traceback of an interrupted call does.
    model.set_state_dict(other.state_dict())
    assert held and error(fast(ids), other(ids)) < 2 * ERRORS["int8"]


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_a_later_promise_shares_only_the_matrices_that_are_still_the_same(weights):
    model, ids = Tied(290, 70), paddle.to_tensor([[1, 2]])
    frozen(lambda ids: model(ids), weights)(ids)
    before = dict(packed_weights._packed)
    model.mix.weight.scale_(-1)
    assert error(frozen(lambda ids: model(ids) * 1, weights)(ids), model(ids)) < 0.3
    changed = [key[1] for key, array in before.items() if packed_weights._packed[key] is not array]
    assert changed == [(id(model.mix.weight),)]


def test_gradients_come_from_the_originals():
    layer = paddle.nn.Linear(64, 64)
    sotjit.errors.warn_once.cache_clear()
    with paddle.enable_grad(), pytest.warns(sotjit.SotjitWarning, match="no_grad"):
        check(layer, floats(3, 64), parameters=layer.parameters(), freeze=True, weights="int4")


@pytest.mark.parametrize("make", [sotjit.symbolic_translate, sotjit.install])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3", "freeze": True}, "'int3'.*'fp16', 'bf16', 'int8', 'int4'"),
        ({"weights": "int8"}, "needs freeze=True"),
        ({"weights": "int8", "freeze": True, "backend": "pir"}, "needs the backend 'native'"),
    ],
)
def test_a_wrong_choice_names_its_cause(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_a_saved_model_takes_the_option_and_drops_its_originals(tmp_path):
    model, ids = Tied(), integers(300, 2, 6)
    with paddle.enable_grad():
        exporting.save(model, tmp_path, paddle.static.InputSpec([None, None], "int64"))
    loaded = sotjit.load(tmp_path, weights="int8")
    (found,) = loaded(ids)
    assert 1e-4 < error(found, model(paddle.to_tensor(ids))) < 2 * ERRORS["int8"]
    assert sotjit.drop_originals(loaded) >= 4 * (300 + 96) * 96
    np.testing.assert_array_equal(loaded(ids)[0], found)


def test_dropped_originals_keep_their_values_and_can_change(tmp_path):
    model, other, ids = Tied(), Tied(), paddle.to_tensor([[1, 2, 3]])
    fast, expected = frozen(model, "int8"), model(ids).numpy()
    with pytest.raises(ValueError, match="call it once first"):
        sotjit.drop_originals(fast)
    found, address = fast(ids).numpy(), model.table.weight.data_ptr()
    sotjit.drop_originals(fast, tmp_path)
    assert model.table.weight.data_ptr() != address and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(model(ids), expected)
    np.testing.assert_array_equal(fast(ids), found)
    assert sotjit.stats().translations == 1
    model.set_state_dict(other.state_dict())
    assert error(fast(ids), other(ids)) < 2 * ERRORS["int8"]


def narrow(dtype, *shape):
    if "float" in dtype:
        return paddle.to_tensor(floats(*shape)).astype(dtype)
    return paddle.to_tensor(integers(127, *shape, low=0 if dtype == "uint8" else -128, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.astype("float32"),
        lambda x, w: x @ w.astype("float32").T,
        lambda x, w: w.astype("float32") @ x.T,
    ],
)
def test_a_users_cast_fuses_into_the_product(dtype, product):
    fast, w = native(product), narrow(dtype, 90, 90)
    for rows in (1, 20):
        x = paddle.to_tensor(floats(rows, 90))
        with profile() as steps:
            assert error(fast(x, w).flatten(), product(x, w).flatten()) < 1e-6
        assert not [label for label in steps if "cast" in label]
    assert sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("scale_shape", [(), (70,), (90, 1), (90, 70)])
def test_a_users_own_scales_are_right(scale_shape):
    def product(x, w, scale):
        return x @ (w.astype("float32") * scale)

    check(product, floats(3, 90), narrow("int8", 90, 70).numpy(), floats(*scale_shape), grad=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_casts_to_half_round_as_eagers_do(dtype):
    def there_and_back(x):
        return (x * 1).astype(dtype).astype("float32")

    edges = np.array([65504, 65520, 1e-8, 6e-8, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 3.4e38])
    x = paddle.to_tensor(np.concatenate([SPECIAL, edges, floats(999)]).astype("float32"))
    np.testing.assert_array_equal(native(there_and_back)(x), there_and_back(x))
    assert sotjit.stats().eager_ops == (("float32", dtype) in IRREGULAR_CASTS)


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "bool", "float64"])
def test_casts_from_half_are_eagers(source, dtype):
    x = paddle.to_tensor([0, -3.5, 100, 130, 200, 255, 300]).astype(source)
    np.testing.assert_array_equal(native(lambda x: x.astype(dtype))(x), x.astype(dtype))
    assert sotjit.stats().eager_ops == ((source, dtype) in IRREGULAR_CASTS)


def test_a_first_import_runs_the_graph_before_it_in_float32(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    layer, x = paddle.nn.Linear(64, 64), paddle.randn([2, 64])

    def project(x):
        y = layer(x)
        import imported_late

        return y, imported_late

    fast = frozen(project, "int8")
    assert error(fast(x)[0], layer(x)) == 0
    assert 0 < error(fast(x)[0], layer(x)) < ERRORS["int8"]
