"""A key-value cache grows in place only where no other tensor could show it."""

import numpy as np
import paddle
import pytest
from support.native_comparison import floats

import sotjit
from sotjit.backends.native import growth

SHAPE = 1, 1, 1, 8


@pytest.fixture(autouse=True)
def every_size(monkeypatch):
    monkeypatch.setattr(growth, "LEAST_BYTES", 0)
    sotjit.reset()
    with paddle.no_grad():
        yield


class Cache:
    def __init__(self, shape):
        self.keys, self.pair = token(0, shape), (token(1, shape), token(2, shape))


def token(seed, shape=SHAPE):
    return paddle.to_tensor(floats(*shape) + seed)


def attend(cache, new):
    before = cache.keys.sum(2)
    cache.keys = paddle.concat([cache.keys, new * 2], -2)
    cache.pair = tuple(paddle.concat([each, new], 2) for each in cache.pair)
    scores = paddle.matmul(new, cache.keys, transpose_y=True).softmax()
    return scores @ cache.pair[0] + cache.pair[1].mean(2, True) + before.unsqueeze(2) / 100


def decode(step, turns, shape=SHAPE, between=lambda cache, turn: None):
    """Each turn's result and the last caches, and in how many turns the keys stayed in place."""
    cache, results, stays = Cache(shape), [], 0
    for turn in range(turns):
        address = cache.keys.data_ptr()
        results.append(step(cache, token(turn / turns, shape)).numpy())
        stays += cache.keys.data_ptr() == address
        between(cache, turn)
    return [*results, *(x.numpy() for x in (cache.keys, *cache.pair))], stays, cache


def compiled(**options):
    return sotjit.symbolic_translate(attend, dynamic=True, full_graph=True, **options)


def assert_same(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-4, atol=1e-4)


def test_a_cache_is_copied_once_in_many_tokens():
    found, stays, cache = decode(compiled(), 140)
    assert_same(found, decode(attend, 140)[0])
    assert stays >= 135 and cache.keys.is_contiguous()
    assert sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("shape", [(2, 1, 1, 8), (1, 3, 1, 8)])
def test_a_cache_that_would_be_strided_is_copied(shape):
    found, stays, cache = decode(compiled(freeze=True), 6, shape)
    assert_same(found, decode(attend, 6, shape)[0])
    assert cache.keys.is_contiguous() and not stays


def test_a_cache_is_copied_if_paddle_has_no_views():
    def append(cache, new):
        cache.keys = paddle.concat([cache.keys, new], 2)
        return cache.keys.sum()

    with paddle.base.framework.flag_guard("FLAGS_use_stride_kernel", False):
        found, stays, _ = decode(sotjit.symbolic_translate(append, dynamic=True), 4)
    assert_same(found, decode(append, 4)[0])
    assert not stays and sotjit.stats().graphs


def test_returned_views_of_an_old_cache_share_memory():
    def split(cache, new):
        old, cache.keys = cache.keys, paddle.concat([cache.keys, new], 2)
        return old[:, :, :1], old.detach()

    step, cache = sotjit.symbolic_translate(split, dynamic=True, full_graph=True), Cache(SHAPE)
    for turn in range(4):
        first, whole = step(cache, token(turn))
        first[...] = -7
        assert whole[0, 0, 0, 0] == -7 and cache.keys[0, 0, 0, 0] != -7
        del first, whole


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.detach(), lambda x: x[:, :, :1]])
def test_a_cache_that_is_taken_while_the_graph_runs_has_memory_of_its_own(keep, monkeypatch):
    def interrupted(run, *args):
        return run_growing(lambda *xs: kept.append(keep(cache.keys)) or run(*xs), *args)

    (_, stays, cache), kept, run_growing = decode(step := compiled(), 5), [], growth.run_growing
    monkeypatch.setattr(growth, "run_growing", interrupted)
    step(cache, token(0))
    cache.keys[...] = -7
    assert stays and not (kept[0] == -7).any()


KEEPERS = {
    "the tensor": lambda cache: cache.keys,
    "a view": lambda cache: cache.keys[:, :, 1:],
    "a detached twin": lambda cache: cache.keys.detach(),
    "its tuple": lambda cache: cache.pair,
    "an item": lambda cache: cache.pair[1],
}


@pytest.mark.parametrize("name", KEEPERS)
def test_what_is_kept_of_an_old_cache_has_memory_of_its_own(name):
    def run(step):
        kept = []

        def between(cache, turn):
            if turn == 3:
                kept.append(KEEPERS[name](cache))
            for each in paddle.utils.flatten(kept) if turn in (4, 6) else ():
                each[...] = turn

        results, stays, _ = decode(step, 9, between=between)
        return [*results, *(x.numpy() for x in paddle.utils.flatten(kept))], stays

    (found, stays), (expected, _) = run(compiled()), run(attend)
    assert_same(found, expected)
    assert stays >= 4


def test_changes_to_a_cache_between_tokens_count():
    def between(cache, turn):
        cache.keys[0, 0, 1] = turn
        if turn == 3:  # As after a rejected guess.
            cache.keys, cache.pair = cache.keys[:, :, :-2], tuple(x[:, :, :-2] for x in cache.pair)
        if turn == 5:
            cache.keys = cache.keys.index_select(paddle.to_tensor([0]), 0)

    found, stays, _ = decode(compiled(), 9, between=between)
    assert_same(found, decode(attend, 9, between=between)[0])
    assert stays >= 4


def test_an_old_cache_that_the_function_keeps_is_copied():
    def remember(cache, new):
        cache.last, cache.keys = cache.keys, paddle.concat([cache.keys, new], 2)
        return cache.keys.sum()

    _, stays, cache = decode(sotjit.symbolic_translate(remember, dynamic=True), 5)
    assert stays == 0 and not cache.keys._is_shared_buffer_with(cache.last)


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    def look_up(cache, new, index):
        result = paddle.nn.functional.embedding(index, new[0, :, 0])
        cache.keys = paddle.concat([cache.keys, new], 2)
        return result + cache.keys.sum()

    step = sotjit.symbolic_translate(look_up, dynamic=True)
    _, stays, cache = decode(lambda *args: step(*args, paddle.to_tensor([0])), 5)
    before = cache.keys.numpy()
    with pytest.raises(ValueError):
        step(cache, token(9), paddle.to_tensor([7]))
    assert stays >= 3 and np.array_equal(cache.keys.numpy(), before)
