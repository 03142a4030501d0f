"""Loops are right at every size, in tiles and on threads, and are compiled once."""

import concurrent.futures
import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, check, floats, native, outcome

import sotjit
from sotjit.backends.native.codegen import loop_chains
from sotjit.backends.native.llvm import objects


def mixture(x):
    y = F.softmax(x * 2) + x.T.sum(1) / 8
    return F.layer_norm(y, y.shape[-1:]), (x > 0).any(0), x.max(-1), x.T[::2] * 3, y.mean()


def test_every_tail_is_right_and_new_sizes_compile_nothing():
    sotjit.reset()
    compiled, counts = native(mixture, dynamic=True), set()
    for columns in range(9, 44):
        x = [floats(columns % 5 + 3, columns)]
        expected = outcome(mixture, x, True)  # First, as `max` warns once in Paddle 3.2.
        assert_close(outcome(compiled, x, True), expected, 1e-4)
        counts.add(objects.compile_count())
    assert (len(counts), sotjit.stats().translations, sotjit.stats().eager_ops) == (1, 1, 0)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_large_tensors_are_right_in_tiles(threads, dynamic, monkeypatch):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", threads)
    check(mixture, floats(1031, 257), tolerance=1e-4, dynamic=dynamic)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transposed_operands_are_right_in_squares(dtype):
    x, y = floats(3, 131, 256, dtype=dtype), floats(256, 131, dtype=dtype)
    check(lambda x, y: (x.mT * y, y.T + 1, (x > 0).mT & (y > 0)), x, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(2, 130, 12), (2, 7, 193), (3, 65, 66), (2, 3, 5)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_many_operands_are_transposed_both_ways(shape, dtype, dynamic):
    def function(x, y, z):
        mixed = x * y.mT + (y * 2).flip(1).mT * z.mT + z.flip(0).mT
        return mixed, mixed.mT.tanh(), (x * z.mT).sum(1), paddle.concat([x.mT, y], 1) + 1

    other = floats(shape[0], *shape[:0:-1], dtype=dtype)
    check(function, floats(*shape, dtype=dtype), other, other + 1, dynamic=dynamic)


def test_a_long_sum_is_accurate():
    x = paddle.full([2**20, 3], 0.1)
    total, columns = native(lambda x: (x.sum(), x.sum(0)))(x)
    np.testing.assert_allclose([total.item() / 3, *columns.tolist()], 2**20 * 0.1, rtol=1e-6)


def test_repeated_layers_share_their_kernels():
    def stack(depth):
        def function(x):
            for _ in range(depth):
                x = F.layer_norm(F.gelu(x), [24])
            return x

        return native(function)(paddle.ones([8, 24]))

    stack(3)
    before = objects.compile_count()
    stack(30)
    assert objects.compile_count() == before


def test_a_long_chain_is_split_into_kernels():
    def function(x):
        for _ in range(400):
            x = x * 0.999 + x[::-1] * 0.001
        return x

    check(function, floats(9), tolerance=1e-4)


def test_numbers_that_change_are_passed_at_run_time():
    sotjit.reset()
    compiled, x = native(lambda x, rate, step: x * rate + step / 2), paddle.ones([3])
    for step in range(2, 9):
        assert compiled(x, step / 4, step).tolist() == [step * 0.75] * 3
    assert (sotjit.stats().translations, sotjit.stats().eager_ops) == (2, 0)


def test_a_large_output_is_recycled_only_when_its_last_view_dies():
    compiled, x = native(lambda x: x + 1), paddle.zeros([300, 1001])
    row = compiled(x)[0]
    address, others = row.data_ptr(), [compiled(x + k) for k in range(1, 4)]
    assert [t.mean().item() for t in (row, *others)] == [1, 2, 3, 4]
    del row
    assert compiled(x).data_ptr() == address


def test_large_outputs_of_every_dtype():
    dtypes = "bool", "int32", "int64", "float64"
    check(lambda x: [(x * 3).floor().astype(each) for each in dtypes], floats(400, 400), grad=False)


def test_threads_call_one_program_at_once():
    compiled = native(mixture)
    inputs = [paddle.to_tensor(floats(200, 130, seed=k)) for k in range(4)]
    expected = [compiled(x)[0].numpy() for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: compiled(x)[0].numpy(), inputs * 20))
    np.testing.assert_array_equal(results, expected * 20)


def convnet():
    layers = nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Flatten(), nn.Linear(4096, 5)
    model = nn.Sequential(*layers)
    model[1]._mean.set_value(paddle.randn([16]))
    model.eval()
    return model


def test_a_changed_weight_shows_in_the_next_call():
    model, x = convnet(), paddle.randn([2, 3, 18, 18])
    compiled = native(model)
    with paddle.no_grad():
        for parameter in model.parameters():
            compiled(x)
            parameter.set_value(paddle.rand(parameter.shape) + 0.1)
            assert_close([compiled(x).numpy()], [model(x).numpy()])


def test_frozen_models_that_share_code_keep_their_own_weights_and_can_die():
    models, compiled = [convnet(), convnet()], native(lambda model, x: model(x), freeze=True)
    with paddle.no_grad():
        for batch in (2, 3, 4):
            x = paddle.randn([batch, 3, 18, 18])
            assert_close([compiled(m, x).numpy() for m in models], [m(x).numpy() for m in models])
        before = compiled(models[0], x).numpy()
        models[0][1]._mean.add_(paddle.ones([16]))  # It was folded, so this cannot show.
        np.testing.assert_array_equal(compiled(models[0], x).numpy(), before)
    weight = weakref.ref(models[0][0].weight)
    models.clear()
    gc.collect()
    assert weight() is None


def test_a_frozen_model_follows_set_state_dict():
    def make():
        model = nn.Sequential(
            nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.Flatten(), nn.Linear(64, 40)
        )
        model[1]._mean.set_value(paddle.rand([16]))
        model.eval()
        return model

    model, other, x = make(), make(), paddle.rand([8, 3, 4, 4])
    sotjit.reset()
    frozen = native(model, freeze=True)
    with paddle.no_grad():
        frozen(x)
        model.set_state_dict(other.state_dict())
        assert_close([frozen(x).numpy()], [other(x).numpy()])
    assert sotjit.stats().translations == 1


@pytest.mark.parametrize("columns", [2, 3, 4, 6, 8, 16, 20, 48])
@pytest.mark.parametrize("dynamic", [False, True])
def test_many_short_rows_are_right_as_one_long_row(columns, dynamic):
    def by_column(x, scale):
        x = x.reshape([-1, columns])
        y = x * scale.reshape([columns])
        return y + 1, y.sum(0), (y * x).mean(0), y.max(0), (y > 5).any(0)

    check(by_column, floats(2111 * columns), floats(columns), tolerance=1e-3, dynamic=dynamic)


def test_threads_share_one_image_of_a_batch_that_may_grow(monkeypatch):
    def gated(x):
        return x * F.sigmoid(x.mean(1, keepdim=True))

    monkeypatch.setenv("SOTJIT_NUM_THREADS", "3")
    chains, table_of = [], loop_chains._chain_table
    monkeypatch.setattr(loop_chains, "_chain_table", lambda x: chains.append(x) or table_of(x))
    sotjit.reset()
    compiled = native(gated, dynamic=True)
    for shape in (2, 3001, 40), (5, 1234, 40):
        x = [floats(*shape)]
        assert_close(outcome(compiled, x, False), outcome(gated, x, False))
    assert any(len(x.loops) > 1 for x in chains) and any(x.axis == 1 for x in chains)
