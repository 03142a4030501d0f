"""NumPy arrays that enter a graph through `to_tensor`, and leave it through `numpy()`."""

import warnings

import numpy as np
import paddle
import pytest
from support.tracing import check, jit

import sotjit
from sotjit.directives import graph_breaks

BACKENDS = pytest.mark.parametrize("backend", ["eager", "native"])


def grid(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def double(a):
    return [(paddle.to_tensor(a[0]) * 2).cpu().numpy()]


def counts(report):
    return len(report.graphs), len(report.breaks)


@BACKENDS
@pytest.mark.parametrize(
    "array",
    [
        grid(2, 3),
        grid(2, 3).T,
        grid(4, 6)[::-1, ::2],
        grid(7)[1:],
        np.broadcast_to(grid(3), (2, 3)),
        read_only(grid(2, 3)),
        np.frombuffer(b"\0" + grid(4).tobytes(), "float32", offset=1),
        np.array(2.5),
        grid(0, 3),
        grid(2, 3, dtype="int32"),
        grid(2, 3, dtype="longlong"),
    ],
    ids="plain transposed strided offset broadcast read-only unaligned 0-d empty int long".split(),
)
def test_arrays_in_and_out_make_one_graph(array, backend):
    with sotjit.record() as report:
        sotjit.reset()
        (actual,) = sotjit.symbolic_translate(double, backend=backend)([array])
    np.testing.assert_array_equal(actual, double([array])[0], strict=True)
    assert counts(report) == (1, 0) and actual.flags.writeable


@BACKENDS
def test_new_sizes_and_contents_need_no_further_translation(backend):
    def flat(a):
        return (paddle.to_tensor(a).reshape([len(a) * a.shape[1]]) + a.size).numpy()

    fast = sotjit.symbolic_translate(flat, backend=backend)
    with sotjit.record() as report:
        for size in range(3, 9):
            for array in (grid(size, size + 1), -grid(size + 1, size).T):
                np.testing.assert_array_equal(fast(array), flat(array))
    assert counts(report) == (2, 0)
    assert report.recompiles[0].guard == "a.shape == [3, 4]"


def test_a_new_dtype_or_rank_is_translated_again():
    fast = jit(lambda a: double(a))
    with sotjit.record() as report:
        for array in (grid(2), grid(2, dtype="float64"), grid(2, 1)):
            np.testing.assert_array_equal(fast([array])[0], array * 2, strict=True)
    assert counts(report) == (3, 0)


@BACKENDS
def test_each_tensor_and_array_is_a_copy(backend):
    def copies(a):
        x, y, z = paddle.to_tensor(a), paddle.to_tensor(a), paddle.to_tensor(a)
        x[0] = 7
        return x, y, z.reshape([2, 2]), y.numpy(), y.numpy()

    array = grid(4)
    check(copies, array, backend=backend)
    results = sotjit.symbolic_translate(copies, backend=backend)(array)
    assert array.tolist() == [0, 1, 2, 3]
    views = [array, *map(np.from_dlpack, results)]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(views) for b in views[:at])


@BACKENDS
def test_a_write_to_the_array_shows_only_in_later_tensors(backend):
    def rewrite(a):
        before = paddle.to_tensor(a)
        a[0] = 9
        return before + 10 * paddle.to_tensor(a)

    check(rewrite, grid(3), graphs=2, breaks=1, backend=backend)


@BACKENDS
def test_a_backward_pass_sees_the_array_as_it_was(backend):
    weight, array = paddle.to_tensor(grid(64), stop_gradient=False), grid(64)
    weigh = sotjit.symbolic_translate(
        lambda a: (paddle.to_tensor(a) * weight).sum(), backend=backend
    )
    with sotjit.record() as report:
        loss = weigh(array)
    array[:] = -1
    loss.backward()
    assert weight.grad.tolist() == grid(64).tolist() and counts(report) == (1, 0)


def test_an_array_on_a_written_tensors_memory_is_read_after_the_write():
    def write_then_read(x, a):
        x.add_(x)
        return paddle.to_tensor(a)

    array = grid(4)
    with sotjit.record() as report:
        result = jit(write_then_read)(paddle.from_dlpack(array), array[::2])
    assert result.tolist() == [0, 4] and counts(report) == (1, 1)


@BACKENDS
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        {"dtype": np.int32},
        {"dtype": np.dtype("float16")},
        {"dtype": paddle.bool},
        {"dtype": "bfloat16"},
        {"place": "cpu"},
        {"place": paddle.CPUPlace()},
        {"stop_gradient": False},
        {"dtype": "int64", "stop_gradient": False},
    ],
    ids=str,
)
def test_the_arguments_of_to_tensor(options, backend):
    check(lambda a: paddle.to_tensor(a, **options), np.linspace(-2, 2, 7), backend=backend)


def test_an_array_keeps_its_dtype_under_another_default():
    paddle.set_default_dtype("float64")
    try:
        assert check(lambda a: paddle.tensor(a), grid(2)).result.dtype == paddle.float32
    finally:
        paddle.set_default_dtype("float32")


def test_a_tensor_from_an_array_can_be_a_leaf():
    def gradient(a):
        x = paddle.to_tensor(a, stop_gradient=False)
        (x * x).sum().backward()
        return x.grad.numpy()

    check(gradient, grid(3), backend="native")


def test_a_conversion_that_overflows_warns_as_in_eager():
    narrow = jit(lambda a: paddle.to_tensor(a, "float32") + 1)
    with sotjit.record() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [narrow(np.array([x])).item() for x in (1.0, 1e300, 2.0, 1e300)]
    assert results == [2, np.inf, 3, np.inf] and len(report.breaks) == 1
    assert [str(each.message) for each in caught] == ["overflow encountered in cast"] * 2


@pytest.mark.parametrize("array", [np.ma.array(grid(3)), grid(3, dtype="complex64")])
def test_subclasses_and_rare_dtypes_are_converted_by_paddle(array):
    check(lambda a: paddle.to_tensor(a) * 2, array, breaks=1)


@pytest.mark.parametrize("dtype", [">f4", "uint32", "object"])
def test_an_array_that_paddle_refuses_raises_its_error(dtype):
    fast = jit(lambda a: double(a))
    assert counts(sotjit.explain(fast, [grid(3)])) == (1, 0)
    fast([grid(3)])
    with pytest.raises(ValueError, match="incompatible array data type"):
        fast([grid(3, dtype=dtype)])


@BACKENDS
def test_a_result_has_eagers_layout_and_can_be_stored(backend):
    def store(x, log):
        y = (x + 1).T.numpy()
        log.append(y)
        return {"y": y, "sizes": (y.shape, len(y), y.ndim, isinstance(y, np.ndarray))}, log

    found, log = check(store, paddle.ones([2, 3]), [], backend=backend).result
    assert found["y"] is log[0] and found["y"].strides == (4, 12)


def test_a_result_is_taken_before_a_later_write():
    def own(x):
        y = x + 1
        before = y[:2].numpy()
        y.scale_(2.0)
        return before, y

    def shared(x, alias):
        before = x.numpy()
        alias.scale_(2.0)
        return before

    check(own, paddle.ones([3]), graphs=2, breaks=1)
    x = paddle.ones([3])
    assert jit(shared)(x, x[:2]).tolist() == [1, 1, 1]


def test_a_gradient_is_read_before_it_is_cleared():
    def read_and_clear(leaf, gradient):
        before = gradient.numpy()
        leaf.clear_gradient()
        return before

    leaf = paddle.to_tensor([1.0], stop_gradient=False)
    (leaf * 3).backward()
    with sotjit.record() as report:
        assert sotjit.symbolic_translate(read_and_clear)(leaf, leaf.grad).tolist() == [3]
    assert len(report.breaks) == 1  # The graph zeroes a gradient that is also its input.


def test_the_use_of_a_results_data_breaks_where_it_is_made():
    report = check(lambda x: (x + 1).numpy()[0], paddle.ones([3]), breaks=2)
    assert report.breaks[0].reason.startswith("numpy() needs")


def test_a_0d_array_has_no_length():
    with pytest.raises(TypeError, match="unsized"):
        jit(lambda a: len(a))(np.array(1))


def test_repeated_calls_each_convert_their_own_array():
    def scaled(a):
        return paddle.to_tensor(a) * len(a) + a.shape[0]

    arrays = [grid(n) + k for k, n in enumerate((2, 2, 2, 3, 2))]
    check(lambda arrays: [scaled(a).numpy() for a in (*arrays, *arrays)], arrays)


def test_a_graph_holds_a_limited_number_of_arrays():
    def total(arrays):
        result = paddle.zeros([2])
        for a in arrays:
            result = result + paddle.to_tensor(a, "float32")
        return result

    arrays = [np.full(2, k) for k in range(graph_breaks.MAX_ARRAYS + 2)]
    check(total, arrays[:-2])
    check(total, arrays, graphs=2, breaks=1)


@pytest.mark.parametrize(
    "index", [np.s_[1:3], np.s_[2], np.s_[::-2, 1], np.s_[..., None, :2], np.s_[9:], np.s_[()]]
)
def test_a_view_of_an_array_needs_no_break(index):
    report = check(lambda a: paddle.to_tensor(a[0][index]) * 2, [grid(4, 3)])
    assert counts(report) == (1, 0)


def test_views_are_new_objects_on_the_same_memory():
    def fn(a, x):
        first, second = a[1:], a[1:]
        return first, second, first is second, x + 1

    compiled = jit(fn)
    for array in grid(4), grid(4):
        first, second, is_same, _ = compiled(array, paddle.ones([1]))
        assert first is not second and not is_same
        first[0] = 7
        assert second[0] == array[1] == 7


def test_a_moving_slice_is_translated_twice_and_a_bad_index_raises():
    data, batch = (
        grid(40, 2),
        jit(lambda a, k: paddle.to_tensor(a[k : k + 4]) + paddle.to_tensor(a[k])),
    )
    sotjit.reset()
    for k in range(0, 36, 4):
        np.testing.assert_array_equal(batch(data, k).numpy(), data[k : k + 4] + data[k])
    assert (sotjit.stats().translations, sotjit.stats().breaks) == (2, 0)
    with pytest.raises(IndexError, match="out of bounds"):
        batch(data, 40)


def test_the_id_of_a_view_is_not_guarded():
    def fn(a, cache):
        part = a[1:]
        return paddle.to_tensor(part) * {id(part): 2}[id(part)], cache.pop(id(part), None)

    check(fn, grid(3, 2), {})
