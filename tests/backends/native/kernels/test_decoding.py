"""Attention grows its cache as it reads it, with eager's results and a cache like eager's."""

import numpy as np
import paddle
import pytest
from support.kernel_harness import MACHINES
from support.native_comparison import assert_close, check, floats, native

import sotjit
from sotjit.backends.native.kernels import tasks
from sotjit.backends.native.kernels.attention import cached_attention
from sotjit.backends.native.runtime import threads
from sotjit.backends.native.runtime.profile import profile
from sotjit.prims.attributes import Attention, CachedAttention


def attend(q, k, v, mask):
    scores = paddle.matmul(q, k, transpose_y=True) * 0.25 + mask
    return paddle.nn.functional.softmax(scores) @ v


def heads_first(q, old_k, old_v, new_k, new_v, mask):
    k, v = paddle.concat([old_k, new_k], 2), paddle.concat([old_v, new_v], 2)
    return attend(q, k, v, mask), k, v


def grouped(q, old_k, old_v, new_k, new_v, mask):
    k, v = paddle.concat([old_k, new_k], 2), paddle.concat([old_v, new_v], 2)
    return attend(q, k.repeat_interleave(5, 1), v.repeat_interleave(5, 1), mask), k, v


def length_first(q, old_k, old_v, new_k, new_v, mask):
    k, v = paddle.concat([old_k, new_k], 1), paddle.concat([old_v, new_v], 1)
    return attend(q, k.transpose([0, 2, 1, 3]), v.transpose([0, 2, 1, 3]), mask), k, v


def heads_merged(q, old_k, old_v, new_k, new_v, mask):
    k, v = paddle.concat([old_k, new_k], 1), paddle.concat([old_v, new_v], 1)
    split = lambda x: x.reshape([x.shape[0], x.shape[1], 2, -1]).transpose([0, 2, 1, 3])
    return attend(q, split(k), split(v), mask), k, v


# For each way to keep a cache: the heads of the queries, and the shape of so many keys.
LAYOUTS = {
    heads_first: (2, lambda length, width: (3, 2, length, width)),
    grouped: (10, lambda length, width: (3, 2, length, width)),
    length_first: (2, lambda length, width: (3, length, 2, width)),
    heads_merged: (2, lambda length, width: (3, length, 2 * width)),
}


def operands(step, length, queries=1, widths=(32, 32)):
    heads, shape = LAYOUTS[step]
    parts = [(n, width) for n in (length, queries) for width in widths]
    caches = [floats(*shape(*each), seed=seed) for seed, each in enumerate(parts)]
    return floats(3, heads, queries, widths[0]), *caches, floats(3, 1, queries, length + queries)


@pytest.fixture(autouse=True)
def no_earlier_sizes():
    sotjit.reset()


def kernels_of(function, arrays):
    with profile() as launches:
        function(*map(paddle.to_tensor, arrays))
    return [label.split()[0] for label in launches]


@pytest.mark.parametrize("step", LAYOUTS)
def test_one_kernel_attends_and_appends_at_any_length(step):
    fast = native(step)
    for length in 5, 2, 127, 128, 300:
        tensors = [*map(paddle.to_tensor, arrays := operands(step, length))]
        got, expected = ([x.numpy() for x in f(*tensors)] for f in (fast, step))
        assert_close(got, expected)
        assert all(map(np.array_equal, got[1:], expected[1:]))
        assert all(x.is_contiguous() for x in fast(*tensors))
        assert kernels_of(fast, arrays) == ["cached_attention"]


def test_the_same_code_takes_one_query_or_several():
    fast = native(grouped)
    for length, queries in (6, 4), (9, 7), (200, 30), (11, 1):
        tensors = [*map(paddle.to_tensor, arrays := operands(grouped, length, queries, (8, 20)))]
        assert_close(*([x.numpy() for x in f(*tensors)] for f in (fast, grouped)))
    assert kernels_of(fast, arrays) == ["cached_attention"]


@pytest.mark.parametrize("oddity", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("operand", [1, 4, 5])
def test_odd_numbers_spread_as_in_eager(operand, oddity):
    arrays = operands(heads_first, 18)
    arrays[operand][1, 0, 0, 3] = oddity
    check(heads_first, *arrays, grad=False)


def test_a_cache_that_something_else_reads_is_made_first():
    def step(q, old_k, old_v, new_k, new_v, mask):
        k, v = paddle.concat([old_k, new_k], 2), paddle.concat([old_v, new_v], 2)
        return attend(q + k.mean(), k, v, mask), k, v

    check(step, *(arrays := operands(heads_first, 9)), grad=False)
    assert "attention" in kernels_of(native(step), arrays)


def test_the_number_of_threads_changes_no_bit():
    tensors = [*map(paddle.to_tensor, operands(grouped, 3000))]
    fast = native(grouped)
    one, three = (threads.run_with(n, lambda: fast(*tensors)[0].numpy()) for n in (1, 3))
    assert np.array_equal(one, three) and sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("name", ["float64", "threads", "AVX-512 tiles", "NEON tiles"])
@pytest.mark.parametrize("misalignment", [0, 1])
def test_the_kernel_on_other_machines(name, misalignment, monkeypatch):
    monkeypatch.setattr(tasks, "_CYCLES_PER_THREAD", 1)
    machine = MACHINES[name]
    *parts, mask = (x.astype(machine.dtype) for x in operands(heads_first, 150, 1, (48, 7)))
    expected = [x.numpy() for x in heads_first(*map(paddle.to_tensor, [*parts, mask]))]

    def blank(like):
        room = np.full(like.size + 32, np.nan, like.dtype)
        start = -room.ctypes.data % 64 // like.itemsize + misalignment
        return room[start : start + like.size].reshape(like.shape)

    results, attrs = (
        [*map(blank, expected)],
        CachedAttention(Attention(0.25), (*((k, 1) for k in range(4)),)),
    )
    machine.run(cached_attention, *parts, *results, mask, attrs=attrs)
    assert_close(results, expected)
