"""A graph that was planned before is neither lowered nor partitioned again."""

import numpy as np
import paddle
import pytest
from support.native_comparison import check, floats

import sotjit
from sotjit import disk_cache
from sotjit.backends.native import compiler, plan_cache
from sotjit.backends.native.partition import segments

X = floats(4, 4)


@pytest.fixture(autouse=True)
def plans(empty_cache, monkeypatch):
    """The graphs that were partitioned."""
    graphs, plan = [], segments.plan
    monkeypatch.setattr(plan_cache, "FEWEST_NODES", 1)
    monkeypatch.setattr(segments, "plan", lambda x, *rest: graphs.append(x) or plan(x, *rest))
    return graphs


def with_eager_ops(x):
    y = paddle.tanh(x) * 2
    return (y + paddle.rand([4])).sum(0) + y[y > 0].sum()


def with_an_update(x):
    x[1] = x[0] * 2
    return x + 1


def repeated(x):
    for k in range(220):
        x = paddle.tanh(x * (1 + k / 256) + x[k % 4])
    return x


def with_a_backward_pass(x):
    (gradient,) = paddle.grad((paddle.sin(x) * x).sum(), x)
    return gradient.reshape([16])


@pytest.mark.parametrize(
    ("function", "grad"),
    [(with_eager_ops, True), (with_an_update, 0), (repeated, 0), (with_a_backward_pass, True)],
)
def test_a_stored_plan_gives_the_same_results_and_report(function, grad, plans):
    def report():
        with sotjit.record() as recorded:
            check(function, X, grad=bool(grad), eager_ops=None, dynamic=True)
        counts = sotjit.stats()
        reasons = [[*x.reasons.values()] for x in recorded.fragments]
        return counts.native_ops, counts.eager_ops, reasons

    first, count = report(), len(plans)
    assert count and (report(), len(plans)) == (first, count)


def test_graphs_that_differ_in_one_detail_have_their_own_plans(plans):
    variants = [
        lambda x, y: (x - y) * 2,
        lambda x, y: (x - y) * 3,
        lambda x, y: (x - y - x) * 3,
        lambda x, y: (x - y - y) * 3,
        lambda x, y: (x - y)[:2] * 1,
        lambda x, y: (x - y)[::2] * 1,
        lambda x, y: (x - y) * paddle.to_tensor(np.array([1.0, 2.0], "float32")).sum(),
        lambda x, y: (x - y) * paddle.to_tensor(np.array([1.0, 3.0], "float32")).sum(),
    ]
    for variant in variants:  # On one line, as lines are part of the key.
        variant.__code__ = variant.__code__.replace(co_firstlineno=1)
        check(variant, X, floats(4, 4, seed=1), grad=False, eager_ops=None)
    assert len(plans) == len(variants)


def test_a_plan_whose_segment_is_gone_is_made_again(plans, monkeypatch):
    keys, load = [], compiler._Compiler._load
    monkeypatch.setattr(compiler._Compiler, "_load", lambda x, k: keys.append(k) or load(x, k))
    check(with_eager_ops, X, grad=False, eager_ops=None)
    next(disk_cache.folder().glob(f"{keys[0]}*")).unlink()
    check(with_eager_ops, X, grad=False, eager_ops=None)
    assert len(plans) == 2
