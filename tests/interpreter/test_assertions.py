"""A branch on data that only raises is a node of the graph.

PYTEST_DONT_REWRITE: the traced functions need Python's own `assert`.
"""

import numpy as np
import paddle
import pytest
from support.tracing import check, ops

import sotjit


def by_assert(x, log):
    log.append("before")
    assert (x > 0).all(), f"{len(log)} so far"
    log.append("after")
    return x.log()


def by_raise(x, log):
    if paddle.isnan(x.sqrt()).any():
        log.append("failing")
        raise FloatingPointError("a negative number")
    return x * 2


def by_item(x, log):
    if x.min().item() < 1e-50:  # Zero in float32.
        raise ValueError("too small")
    return 1 / x


def by_bool_item(x, log):
    if not (x.sum() > 0).item():
        raise KeyError(len(log))
    return x + 1


def outcome(function, data):
    log = []
    try:
        return function(paddle.to_tensor(data), log).tolist(), log
    except Exception as error:
        return repr(error), log


FUNCTIONS = pytest.mark.parametrize("function", [by_assert, by_raise, by_item, by_bool_item])


@FUNCTIONS
def test_it_needs_no_break(function):
    assert "assertion" in ops(check(function, paddle.to_tensor([1.0, 4.0]), []))[0]


@FUNCTIONS
@pytest.mark.parametrize("backend", ["native", "eager", "pir"])
@pytest.mark.parametrize("order", [1, -1])
def test_bad_data_raises_the_programs_own_error(function, backend, order):
    compiled = sotjit.symbolic_translate(function, backend=backend)
    for data in ([1.0, 1.0], [0.0, 0.0], [1.0, 1.0], [-1.0, 0.5])[::order]:
        assert outcome(compiled, data) == outcome(function, data)


def test_a_branch_whose_error_is_caught_still_breaks():
    def function(x):
        try:
            if x.sum() > 0:
                raise ValueError
        except ValueError:
            return x + 1
        return x

    check(function, paddle.ones([2]), graphs=2, breaks=1)


@pytest.mark.parametrize("trains", [False, True])
def test_an_eager_op_does_not_run_before_the_assertion_that_guards_it(trains):
    def function(x, w):
        assert paddle.isfinite(x * 2).all()
        y = paddle.sinh(paddle.as_complex(w)).real() * x
        return paddle.grad(y.sum(), w)[0] if trains else y

    compiled, w = sotjit.symbolic_translate(function), paddle.ones([1, 2])
    w.stop_gradient = False
    with sotjit.record() as report:
        found = compiled(paddle.ones([1]), w)
    np.testing.assert_allclose(found.numpy(), function(paddle.ones([1]), w).numpy(), 1e-6)
    assert "sinh" not in {node.name for node in report.fragments[0].kernels()}
    paddle.amp.debugging.enable_operator_stats_collection()
    try:
        with pytest.raises(AssertionError):
            compiled(paddle.full([1], np.inf), w)
        assert "sinh" not in paddle.base.core.get_low_precision_op_list()
    finally:
        paddle.amp.debugging.disable_operator_stats_collection()


def test_a_failed_assertion_in_a_step_leaves_the_weights_alone():
    layer = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())

    @sotjit.symbolic_translate
    def step(x):
        loss = layer(x).square().mean()
        assert paddle.isfinite(loss)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(2):
        step(paddle.ones([3, 2]))
    before, graphs = layer.weight.numpy(), sotjit.stats().graphs
    with pytest.raises(AssertionError):
        step(paddle.full([3, 2], np.nan))
    np.testing.assert_array_equal(layer.weight.numpy(), before)
    step(paddle.ones([3, 2]))
    assert (layer.weight.numpy() != before).all() and sotjit.stats().graphs == graphs


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("shape", [[], [3], [1] * 6 + [2]])
def test_a_failed_assertion_undoes_a_write_of_any_rank(shape, backend):
    def function(x):
        x.add_(x)
        assert x.max() < 4
        return x * 2

    compiled = sotjit.symbolic_translate(function, backend=backend)
    compiled(paddle.ones(shape))
    with pytest.raises(AssertionError):
        compiled(x := paddle.full(shape, 3.0))
    assert (x.numpy() == 6).all()


@pytest.mark.parametrize(
    ("period", "full_graph", "breaks"), [(2, False, 1), (10, False, 0), (2, True, 0)]
)
def test_an_assertion_that_often_fails_becomes_a_break(period, full_graph, breaks):
    sotjit.reset()
    compiled = sotjit.symbolic_translate(by_assert, full_graph=full_graph)
    with sotjit.record() as report:
        for call in range(1, 60):
            data = [1.0, float(call % period > 0)]
            assert outcome(compiled, data) == outcome(by_assert, data)
    assert sum("branch" in each.reason for each in report.breaks) == breaks
