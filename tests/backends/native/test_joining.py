"""Consecutive segments become one native call, which does just what they did."""

import numpy as np
import paddle
import pytest
from support.case_values import ramp
from support.eager_ops import eager_op
from support.towers import tower
from support.tracing import same

import sotjit
from sotjit.backends.native.runtime import _runner

WARM_UP = 4


@pytest.fixture(autouse=True)
def no_gradients():
    with paddle.no_grad():
        yield


def native_calls(function, *args):
    """The result, and the number of native calls for it."""
    calls = []
    _runner.set_profiler(lambda *_: calls.append(None))
    try:
        return function(*args), len(calls)
    finally:
        _runner.set_profiler(None)


@pytest.mark.parametrize("freeze", [False, True])
def test_repeated_blocks_are_one_call_with_the_same_bits(freeze):
    model = tower()
    fast, x = sotjit.symbolic_translate(model, freeze=freeze), ramp(3, 8)
    (first, many), *_, (last, one) = (native_calls(fast, x) for _ in range(WARM_UP + 1))
    assert many > 5 and one == 1
    assert np.array_equal(first, last) and same(last, model(x))
    for other in ramp(50, 8), ramp(8, 7).T:
        found, calls = native_calls(fast, other)
        assert same(found, model(other)) and calls == 1
    model[100].body[0].weight.set_value(paddle.eye(8) * 3)
    assert same(fast(x), model(x)) and not same(fast(x), last)


def test_an_eager_op_parts_two_runs():
    first, second = tower(), tower()
    both = lambda x: second(eager_op(y := first(x))) + y
    fast, x = sotjit.symbolic_translate(both), ramp(3, 8)
    *_, (found, calls) = (native_calls(fast, x) for _ in range(WARM_UP + 1))
    assert same(found, both(x)) and calls == 2


def test_blocks_that_write_their_inputs_still_mind_overlaps():
    layers = tower()

    def step(x, states):
        for layer, state in zip(layers, states):
            state[1:2] = (x := layer(x + state[:1]))
        return x

    def run(function, states):
        return [function(ramp(1, 8), states), *states], states[5].inplace_version

    fast = sotjit.symbolic_translate(step)
    apart = lambda: [ramp(2, 8) / 9 for _ in layers]
    overlapping = lambda: [whole[k : k + 2] for whole in [ramp(121, 8) / 999] for k in range(120)]
    for make in [apart] * (WARM_UP + 1) + [overlapping]:
        (got, changes), (expected, eager_changes) = run(fast, make()), run(step, make())
        assert all(map(same, got, expected)) and bool(changes) == bool(eager_changes)
    assert native_calls(fast, ramp(1, 8), apart())[1] == 1


@pytest.mark.parametrize("key", [int, "layer_{}".format], ids=["tuples", "names"])
def test_the_caches_of_all_layers_share_their_symbols(key):
    layers = tower()

    def step(x, past):
        grown = {}
        for k, layer in enumerate(layers):
            own, cross = past[key(k)]
            own = paddle.concat([own, x := layer(x) + cross.mean(0)])
            grown[key(k)] = own, cross
        return x, grown

    fast = sotjit.symbolic_translate(step)
    past = {key(k): (ramp(2, 8), ramp(20, 8) / 99) for k in range(len(layers))}
    for _ in range(WARM_UP + 2):
        expected = step(ramp(1, 8), past)[0]
        (found, past), calls = native_calls(fast, ramp(1, 8), past)
    assert same(found, expected) and calls == 1
