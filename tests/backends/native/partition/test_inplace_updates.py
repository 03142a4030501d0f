"""Writes into part of an input, as into a cache, are native and touch only that part."""

import numpy as np
import paddle
import pytest
from support.native_comparison import assert_close, floats, native

import sotjit
from sotjit.backends.native.runtime.profile import profile

LAYERS, LENGTH, WIDTH = 3, 2100, 32  # Each cache is too large to be saved for an undo.


def at_a_number(caches, layer, t, where, row):
    caches[layer][t] = row


def in_a_slice(caches, layer, t, where, row):
    caches[layer][t : t + 1] = row[None]


def at_a_tensor(caches, layer, t, where, row):
    caches[layer][where] = row


def scattered(caches, layer, t, where, row):
    caches[layer].scatter_(where, row[None])


def put(caches, layer, t, where, row):
    caches[layer].index_put_((where,), row)


def decoder(write):
    def step(caches, t, where, x):
        for layer in range(LAYERS):
            write(caches, layer, t, where, x.tanh())
            x = x + caches[layer][: t + 1].mean(0)
        return x

    return step


def fresh(stacked=False):
    whole = floats(LAYERS, LENGTH, WIDTH)
    return paddle.to_tensor(whole) if stacked else [*map(paddle.to_tensor, whole)]


def decode(step, caches):
    x = paddle.to_tensor(floats(WIDTH))
    for t in range(3, 8):
        x = step(caches, t, paddle.to_tensor([t]), x)
    return [x.numpy(), *(cache.numpy() for cache in caches)]


WRITES = at_a_number, in_a_slice, at_a_tensor, scattered, put


@pytest.mark.parametrize(
    ("write", "stacked"), [*((x, False) for x in WRITES), *((x, True) for x in WRITES[:3])]
)
def test_a_step_is_one_native_call_that_copies_no_cache(write, stacked):
    sotjit.reset()
    plain, compiled = fresh(stacked), fresh(stacked)
    with profile() as steps:
        found = decode(native(decoder(write)), compiled)
    assert_close(found, decode(decoder(write), plain))
    assert compiled[0].inplace_version == plain[0].inplace_version
    assert (sotjit.stats().translations, sotjit.stats().eager_ops) == (2, 0)
    whole = (str(LENGTH * WIDTH), str(LAYERS * LENGTH * WIDTH), str(LENGTH))
    assert steps and not [label for label in steps if any(size in label for size in whole)]


def reads_before(cache, x):
    old = cache[1:3] * 2
    cache[2] = x
    return old + cache[2:4]


def shifts(cache, x):
    cache[1:] = cache[:-1] + x
    return x * 2


def keeps_a_view(cache, x):
    part = cache[1:4]
    cache[2] = x
    return part * 2, part


def keeps_a_copy(cache, x):
    cache[1] = x
    copy = cache.clone()
    cache[2] = x * 2
    return copy, cache + 1


def through_a_row(cache, x):
    row = cache[2]
    row[:5] = x[5:10]
    cache[2, 3] = 7.0
    return row * 2


def adds(cache, x):
    cache.index_put_((paddle.to_tensor([1, 4, 1]),), x, accumulate=True)
    return cache.sum(0)


@pytest.mark.parametrize("layout", ["dense", "strided", "overlapping"])
@pytest.mark.parametrize(
    "step", [reads_before, shifts, keeps_a_view, keeps_a_copy, through_a_row, adds]
)
def test_each_read_sees_what_it_does_in_eager(step, layout):
    def run(version):
        cache = paddle.to_tensor(floats(WIDTH, WIDTH))
        cache = cache.T if layout == "strided" else cache
        x = cache[7] if layout == "overlapping" else paddle.to_tensor(floats(WIDTH))
        results = version(cache, x)
        cache[3] = 0.0
        return [each.numpy() for each in (cache, *results)]

    sotjit.reset()
    assert_close(run(native(step)), run(step))
    assert sotjit.stats().fallbacks == 0


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_failure_leaves_the_writes_before_it_and_no_others(reads_first):
    def step(caches, table, where):
        caches[0][1] = caches[0][1] + 1 if reads_first else table[0]
        caches[1].scatter_(where[:1], table[:1])
        caches[2][1] = paddle.gather(table, where[1:])[0]

    def run(version):
        caches, table = fresh(), paddle.to_tensor(floats(4, WIDTH))
        version(caches, table, paddle.to_tensor([5, 2]))
        with pytest.raises((IndexError, ValueError)):
            version(caches, table * 2, paddle.to_tensor([6, 9]))
        return [cache.numpy() for cache in caches]

    with sotjit.record() as report:
        assert_close(run(sotjit.symbolic_translate(step)), run(step))
    assert bool(report.breaks) == reads_first


def test_a_frozen_model_may_write_to_a_cache_in_half_precision():
    layer = paddle.nn.Linear(WIDTH, 64)

    @paddle.no_grad()
    def step(cache, x):
        cache[2] = layer(x).astype("float16")
        return cache[:3].astype("float32").sum(0)

    x, caches = paddle.to_tensor(floats(WIDTH)), [paddle.zeros([9, 64], "float16") for _ in "ab"]
    with profile() as steps:
        found = native(step, freeze=True, weights="fp16")(caches[0], x)
    np.testing.assert_allclose(found, step(caches[1], x), atol=5e-3)
    np.testing.assert_allclose(*caches, atol=5e-3)
    assert any("in fp16" in label for label in steps)


@pytest.mark.parametrize("dtype", ["float32", "int64", "float16"])
def test_a_growing_cache_with_long_rows_is_copied_whole(dtype):
    grow = native(lambda cache, new: paddle.concat([cache, new], 1))
    for length in (3, 5, 1023, 1024, 1025, 1100, 2049):
        cache, new = (paddle.to_tensor(floats(3, n, 16) * 99).astype(dtype) for n in (length, 1))
        np.testing.assert_array_equal(grow(cache, new), np.concatenate([cache, new], 1))
