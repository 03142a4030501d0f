"""Sizes that are likely to vary are symbols in the first translation, and 1 is one of them."""

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.case_values import ramp
from support.tracing import same

import sotjit


def translations(compiled, plain, *calls):
    sotjit.reset()
    for args in calls:
        assert same(compiled(*args), plain(*args))
    assert not (sotjit.stats().breaks or sotjit.stats().fallbacks)
    return sotjit.stats().translations


def long(x):
    for _ in range(110):
        x = paddle.sin(x) + 1
    return x


def test_a_large_graph_is_translated_once():
    calls = [[ramp(*shape)] for shape in ((1, 5), (4, 9), (1, 1), (7, 2))]
    assert translations(sotjit.symbolic_translate(long), long, *calls) == 1
    assert translations(sotjit.symbolic_translate(long, dynamic=False), long, *calls) == 4


def test_training_and_small_graphs_start_with_fixed_sizes():
    x = ramp(3, 4)
    assert not sotjit.explain(lambda x: paddle.sin(x) + 1, x).graphs[0].symbols
    assert sotjit.explain(long, x).graphs[0].symbols
    x.stop_gradient = False
    assert not sotjit.explain(long, x).graphs[0].symbols


BY_ONE = {
    "squeeze": lambda x: x.squeeze() * 2,
    "squeeze an axis": lambda x: x.squeeze(0) * 2,
    "branch": lambda x: x * 2 if x.shape[0] > 1 else x - 2,
    "dimensions": lambda x: x.sum() * x.squeeze().ndim,
    "all but the first": lambda x: x[1:].sum(0) + x[0],
    "linspace": lambda x: paddle.linspace(2, 3, x.shape[0]),
    "broadcast": lambda x: x[:2] + paddle.ones([2, 4]),
}


@pytest.mark.parametrize("fn", BY_ONE.values(), ids=BY_ONE)
@pytest.mark.parametrize("rows", [(1, 3, 5, 1), (3, 1, 5, 2)])
def test_code_that_depends_on_a_one_gets_its_own_graph(fn, rows):
    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    assert translations(compiled, fn, *([ramp(n, 4)] for n in rows)) <= 3


AS_A_NUMBER = {
    "full": lambda x: paddle.full([2], x),
    "scale": lambda x: paddle.scale(paddle.ones([2]), x),
}


@pytest.mark.parametrize("fn", AS_A_NUMBER.values(), ids=AS_A_NUMBER)
def test_only_a_lone_element_passes_for_a_number(fn):
    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    assert translations(compiled, fn, [ramp(1) + 2]) == 1
    with pytest.raises(ValueError, match="1 element"):
        compiled(ramp(3))


@pytest.mark.parametrize("order", [1, -1])
def test_a_one_that_broadcasts_gets_its_gradient_summed(order):
    def gradient(fn):
        def run(x, y):
            x.stop_gradient = False
            return paddle.grad(fn(x, y), x)[0]

        return run

    fn = lambda x, y: paddle.tanh(x * y) * x
    calls = [(ramp(m, 4), ramp(n, 4)) for m, n in ((1, 1), (1, 3), (3, 3), (3, 1), (1, 5))]
    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    assert translations(gradient(compiled), gradient(fn), *calls[::order]) <= 3


def test_a_line_that_is_resized_to_one_point_has_eagers_gradient():
    def gradient(fn):
        def run(like):
            x = ramp(1, 2, 6)
            x.stop_gradient = False
            return paddle.grad(fn(x, like), x)[0]

        return run

    fn = lambda x, like: nn.functional.interpolate(x, like.shape, mode="linear") * 2
    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    assert translations(gradient(compiled), gradient(fn), [ramp(3)], [ramp(1)]) == 1


def test_paddles_marker_opens_an_axis():
    fn = lambda x: paddle.tanh(x) + 1
    first = ramp(2, 4)
    paddle.jit.marker.dynamic_dims(first, [0])
    compiled = sotjit.symbolic_translate(fn)
    assert translations(compiled, fn, [first], [ramp(5, 4)], [ramp(1, 4)]) == 1
    assert translations(compiled, fn, [first], [ramp(2, 5)]) == 2


def test_an_input_spec_opens_its_unknown_sizes():
    class Net(nn.Layer):
        def forward(self, x, more):
            return paddle.tanh(x).sum(0) + more[0].mean(1)

    specs = [InputSpec([None, 4]), [InputSpec([4, -1])]]
    calls = [(ramp(n, 4), [ramp(4, n + 2)]) for n in (1, 3, 6)]
    sotjit.install()
    try:
        assert translations(paddle.jit.to_static(Net(), specs), Net(), *calls) == 1
    finally:
        sotjit.uninstall()
