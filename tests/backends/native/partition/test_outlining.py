"""A block that repeats is compiled once."""

import paddle
import pytest
from paddle import nn
from support.case_values import ramp
from support.towers import tower
from support.tracing import check, same

import sotjit
from sotjit.backends.native import compiler
from sotjit.backends.native.runtime import packed_weights
from sotjit.prims.passes import weight_packing


@pytest.fixture
def compiled(monkeypatch, empty_cache):
    """The number of nodes in each segment that is compiled."""
    lengths, original = [], compiler._Compiler._compile

    def counting(self, segment, block):
        lengths.append(len(segment.nodes))
        return original(self, segment, block)

    monkeypatch.setattr(compiler._Compiler, "_compile", counting)
    with paddle.no_grad():
        yield lengths


@pytest.mark.parametrize("freeze", [False, True])
def test_equal_layers_share_code_and_keep_their_own_weights(compiled, freeze):
    model = tower(150)
    fast = sotjit.symbolic_translate(model, freeze=freeze)
    with sotjit.record() as report:
        for rows in (3, 1, 5):
            assert same(fast(ramp(rows, 8)), model(ramp(rows, 8)))
    assert [len(graph.nodes) for graph in report.graphs] == [900]
    assert 0 < sum(compiled) <= 300
    model[100].body[0].weight.set_value(paddle.eye(8) * 3)
    assert same(fast(ramp(3, 8)), model(ramp(3, 8)))


def test_the_turns_of_a_loop_differ_in_their_numbers(compiled):
    def run(x):
        total, steps = paddle.zeros([4]), []
        for turn in range(200):
            total = paddle.tanh(total * (turn / 256) + x[turn] - x[199 - turn, 1:2])
            steps.append(total)
        return total, steps

    report = check(run, ramp(200, 4), backend="native")
    assert 0 < sum(compiled) < len(report.graphs[0].nodes) / 3


def test_a_turn_that_is_wired_differently_is_not_taken_for_the_others(compiled):
    def run(a, b):
        for turn in range(300):
            first, second = (b, a) if turn == 170 else (a, b)
            a, b = paddle.sin(first) * 0.5 + first * 0.5, paddle.cos(second) * 0.001 + second
        return a, b

    report = check(run, ramp(4), ramp(4) + 1, backend="native")
    assert 0 < sum(compiled) < len(report.graphs[0].nodes) / 3


def test_the_matrices_of_a_large_frozen_model_get_no_copy(monkeypatch, tmp_path):
    for limit, copies in (2**20, 2), (2**19, 0):
        monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path / str(limit)))
        monkeypatch.setattr(weight_packing, "MOST_COPIED_BYTES", limit)
        model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300))
        fast = sotjit.symbolic_translate(model, freeze=True, dynamic=True)
        with paddle.no_grad():
            for rows in (2, 1, 3, 4, 5, 8, 9, 96, 97):
                x = paddle.randn([rows, 300])
                assert same(fast(x), model(x))
        assert len(packed_weights.sources() & set(map(id, model.parameters()))) == copies
        assert bool(sotjit.drop_originals(model)) == bool(copies)
