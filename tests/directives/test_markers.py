"""`paddle.jit.marker.force_dynamic` on the class of a Layer."""

import paddle
from paddle.jit.marker import force_dynamic
from support.tracing import check, ops

from sotjit import psdb


@force_dynamic
class Dynamic(paddle.nn.Layer):
    def forward(self, x):
        return x.exp() + psdb.in_sot()


class Derived(Dynamic):
    def forward(self, x):
        return x.exp()


class Block(paddle.nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.body = paddle.nn.Sequential(paddle.nn.Tanh(), inner, paddle.nn.ReLU())

    def forward(self, x):
        return self.body(x)


def test_a_marked_layer_runs_in_cpython_between_two_graphs():
    report = check(Block(Dynamic()), paddle.ones([2]), graphs=2, breaks=1)
    assert ops(report) == [["tanh"], ["relu"]]
    assert report.breaks[0].reason == "a Dynamic is marked to run in CPython"


def test_the_mark_holds_among_layers_that_are_traced_alike():
    blocks = [Block(inner()) for inner in (Derived, Derived, Derived, Dynamic, Derived)]
    report = check(paddle.nn.Sequential(*blocks), paddle.ones([2]), graphs=2, breaks=1)
    assert sum(ops(report), []).count("exp") == 4


def test_the_hook_leaves_a_marked_layer_alone():
    layer = Dynamic()

    def after_fallback(x):
        y = x.tanh()
        psdb.fallback()
        return layer(y)

    assert ops(check(after_fallback, paddle.ones([2]), fallbacks=2)) == [["tanh"]]
