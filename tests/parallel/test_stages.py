"""Cutting a graph into stages. With one process, they all run on it."""

import numpy as np
import paddle
import pytest

import sotjit
from sotjit import shard_guard
from sotjit.parallel import PlanError, pipeline, stages


def cut(fn):
    (graph,) = sotjit.explain(fn, paddle.ones([4, 4])).graphs
    return [(s.number, s.rank, [node.name for node in s.graph.nodes]) for s in stages.cut(graph)]


def test_unmarked_ops_follow_their_inputs_or_else_their_users():
    def fn(x):
        early, late = x.abs(), x.square()
        with shard_guard(stage=0):
            first = early.exp()
        first = first.sin()
        with shard_guard(index=5, stage=1):
            second = first * late
        return second + first

    assert cut(fn) == [(0, 0, ["abs", "exp", "sin"]), (1, 5, ["square", "multiply", "add"])]


def test_stages_run_in_the_order_of_their_data():
    def fn(x):
        with shard_guard(stage=1):
            first = x.exp()
        with shard_guard(index=0):
            second = first.sin()
        return first + second

    assert cut(fn) == [(1, 1, ["exp"]), (0, 0, ["sin", "add"])]


def test_a_cycle_names_its_lines():
    def fn(x):
        with shard_guard(stage=0):
            x = x.exp()
        with shard_guard(stage=1):
            x = x.sin()
        with shard_guard(stage=0):
            return x.cos()

    with pytest.raises(PlanError, match="in a cycle") as caught:
        pipeline(fn, micro_batches=2)(paddle.ones([4]))
    for name, offset in (("exp", 2), ("sin", 4), ("cos", 6)):
        assert f"{name} at {__file__}:{fn.__code__.co_firstlineno + offset}" in str(caught.value)


def test_a_stage_has_one_index():
    with pytest.raises(PlanError, match=r"index 0 \(exp at .* and index 1 \(sin at"):
        cut(lambda x: shard_guard(1, 0)(paddle.sin)(shard_guard(0, 0)(paddle.exp)(x)))


def test_a_write_that_two_stages_would_see_is_refused():
    def fn(x):
        with shard_guard(stage=0):
            y = x.exp()
            view = y.T
        with shard_guard(stage=1):
            y.add_(x)
        return view + 1

    with pytest.raises(PlanError, match="add_ at .* writes in place"):
        cut(fn)


def test_micro_batches_must_divide_the_batch():
    with pytest.raises(ValueError, match="micro_batches cannot be 0"):
        pipeline(paddle.exp, micro_batches=0)
    with pytest.raises(PlanError, match="3 micro-batches do not divide a batch of 4"):
        pipeline(paddle.exp, micro_batches=3)(paddle.ones([4]))


def test_results_and_gradients_are_those_of_the_whole_batch():
    linear, x = paddle.nn.Linear(3, 3), paddle.randn([8, 3])

    def fn(x):
        with shard_guard(stage=0):
            hidden = linear(x)
        with shard_guard(stage=1):
            hidden.scale_(2)
            return hidden.tanh().mean(), hidden.sin(), (linear.bias + 1).square()

    def outcome(run):
        results = run(x)
        total = sum(result.sum() for result in results)
        first = paddle.grad(total, linear.parameters(), retain_graph=True)
        return [*results, *first, *paddle.grad(results[0], linear.parameters())]

    for got, want in zip(outcome(pipeline(fn, micro_batches=4)), outcome(fn), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert x.shape == [8, 3]
