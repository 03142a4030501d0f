"""Views, writes and ops without a rule keep eager's aliasing and order."""

import numpy as np
import paddle
import pytest
from support.eager_ops import eager_op
from support.native_comparison import check, floats, native

import sotjit


def test_an_op_without_a_rule_runs_between_native_ones():
    check(lambda x: eager_op(x * 2 + 1).tanh() * x, floats(3, 5), eager_ops=1)


def test_equal_outputs_are_distinct_tensors():
    x = paddle.ones([3])
    outputs = native(lambda x: (x * 2, x * 2, x.clone(), x * 1, paddle.zeros([3])))(x)
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 6


def test_returned_views_share_memory_with_their_bases():
    def function(x):
        y = x * 2
        return y, y.T[1], x.reshape([-1]), y[0] + 1

    x = paddle.zeros([2, 3])
    y, column, flat, fresh = native(function)(x)
    column[0], flat[5] = 7.0, 9.0
    assert (y[0, 1].item(), x[1, 2].item(), fresh.tolist()) == (7, 9, [1, 1, 1])


def test_a_write_shows_in_an_earlier_view():
    def function(x):
        y = x * 2
        row = y[0]
        before = row + 1
        y.scale_(3.0)
        x[1] = 5.0
        return before, row * x[1]

    check(function, floats(2, 3), grad=False, eager_ops=None)


def test_a_write_to_one_input_shows_in_another_that_overlaps():
    def function(a, b):
        tail = b[1:]
        first = tail * 2
        a[2] = 40.0
        return first + tail

    bases = paddle.arange(5.0), paddle.arange(5.0)
    got, expected = (f(t[:4], t[1:]) for f, t in zip((native(function), function), bases))
    assert got.tolist() == expected.tolist()


def test_a_strided_input_is_read_but_not_changed():
    base = paddle.to_tensor(floats(4, 6))
    view, compiled = base.T[::2], native(lambda x: x * 2 + 1)
    np.testing.assert_allclose(compiled(view).numpy(), base.numpy().T[::2] * 2 + 1, rtol=1e-6)
    assert not view.is_contiguous()


@pytest.mark.parametrize("x", [np.zeros((0, 3), "float32"), np.ones(3, "int16")])
def test_empty_and_unusual_tensors_stay_eager(x):
    sotjit.reset()
    assert native(lambda x: x + x)(paddle.to_tensor(x)).tolist() == (x + x).tolist()
    assert (sotjit.stats().native_ops, sotjit.stats().eager_ops) == (0, 1)


@pytest.mark.parametrize(
    "pick",
    [
        lambda index: (slice(2, None), slice(3, None), index),
        lambda index: (slice(2, None), slice(2, None), index),
        lambda index: (slice(2, None), slice(1, None)),
    ],
)
def test_a_write_to_no_elements_stays_eager(pick):
    def function(x, index, value):
        y = x * 2
        y[pick(index)] = value
        return y + 1

    check(function, floats(2, 3, 4), np.array([0, 2]), floats(1), grad=False, eager_ops=1)


def written(key):
    def function(x, value):
        y = x * 2
        y[key] = value
        return y + 1

    return function


@pytest.mark.parametrize(
    ("key", "shape"), [(np.s_[0, :3, ..., None], (3, 1)), (np.s_[::3, ..., None], (2, 1, 1))]
)
def test_a_tensor_written_through_a_new_axis_gets_eagers_gradient(key, shape):
    check(written(key), floats(5, 4), floats(*shape), eager_ops=1)


def test_a_write_through_new_axes_is_refused_where_eager_refuses_it(monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")  # It would run the op, which raises.
    sotjit.reset()
    function, args = written(np.s_[None, ::-1, None]), ([4, 3, 1], [1, 4, 1, 3, 1])
    for version in function, native(function):
        with pytest.raises(ValueError, match="must match the shape"):
            version(*map(paddle.ones, args))


def test_a_value_that_is_never_used_keeps_no_update_of_its_weight_eager():
    def trained(decorate):
        paddle.seed(0)
        weight = paddle.create_parameter([3, 3], "float32")
        optimizer = paddle.optimizer.SGD(0.1, [weight])

        @decorate
        def step(x):
            h = x @ weight.T
            h.exp() @ weight
            h.square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        step(x := paddle.to_tensor(floats(2, 3)))
        sotjit.reset()
        step(x)
        return weight.numpy()

    expected = trained(lambda step: step)
    np.testing.assert_allclose(trained(native), expected, 1e-5, 1e-6)
    assert sotjit.stats().native_ops and not sotjit.stats().eager_ops
