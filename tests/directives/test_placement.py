"""Markers stamp the ops inside them, through inlined calls and graph breaks."""

import copy
import inspect
import pickle
import threading

import paddle
import pytest

import sotjit
from sotjit import fp16_guard, psdb, shard, shard_guard
from sotjit.backends import eager

SPLIT = ((1, 1), (1, 2))


def captured(fn, *args, calls=1):
    """The marks of each graph's nodes."""
    graphs = []

    def backend(graph):
        graphs.append([node.marks for node in graph.nodes])
        return eager.compile_graph(graph).run

    compiled = sotjit.symbolic_translate(fn, backend=backend)
    for _ in range(calls):
        compiled(*(args or [paddle.ones([2, 2])]))
    return graphs


def places(fn, **options):
    return [[marks[:2] for marks in graph] for graph in captured(fn, **options)]


@pytest.fixture(params=[shard_guard, paddle.static.ipu_shard_guard], ids=["ours", "paddles"])
def guard(request):
    return request.param


def test_the_innermost_guard_sets_both_fields(guard):
    def fn(x):
        x = x + 1
        with guard(index=1, stage=2):
            x = x + 1
            with guard(index=0):
                x = x + 1
                with guard(stage=3):
                    x = x + 1
            x = x + 1
        return x + 1

    none = None, None
    assert places(fn, calls=3) == [[none, (1, 2), (0, None), (None, 3), (1, 2), none]]


def test_marks_survive_inlined_calls_and_breaks(guard):
    def inner(x):
        with guard(index=2, stage=2):
            x = x * 2
            psdb.breakgraph()
            return x * 3

    def fn(x):
        with guard(index=1, stage=0):
            x = inner(x + 1) + 1
            if x.sum() > 0:
                x = x - 1
        return -x

    assert places(fn, calls=3) == [
        [(1, 0), (2, 2)],
        [(2, 2), (1, 0), (1, 0), (1, 0)],
        [(1, 0), (None, None)],
    ]


def test_a_guard_in_a_loop_follows_the_counter(guard):
    def fn(x):
        for stage in range(4):
            with guard(stage=stage):
                x = x + 1
                psdb.breakgraph()
        return x

    assert places(fn) == [[(None, stage)] for stage in range(4)]


@pytest.mark.parametrize("half", [fp16_guard, paddle.static.amp.fp16_guard])
def test_half_regions_survive_breaks_and_keep_the_placement(half):
    def fn(x):
        with shard_guard(stage=1), half():
            x = x + 1
            psdb.breakgraph()
            with shard_guard(stage=2):
                x = x + 1
        return x + 1

    found = [(marks.stage, marks.half) for graph in captured(fn) for marks in graph]
    assert found == [(1, True), (2, True), (None, False)]


def test_guards_decorate_functions_methods_and_layers():
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.act = shard_guard(stage=2)(paddle.nn.ReLU())

        @shard_guard(stage=1)
        def forward(self, x):
            x = x + 1
            psdb.breakgraph()
            return self.act(x + 1)

    assert sum(places(Net()), []) == [(None, 1), (None, 1), (None, 2)]
    assert list(inspect.signature(Net().forward).parameters) == ["x"]


def test_a_guard_outside_the_decorator_counts_on_its_own_thread_only():
    found = []
    with shard_guard(index=3):
        thread = threading.Thread(target=lambda: found.extend(places(lambda x: x + 1)))
        thread.start()
        thread.join()
        found += places(lambda x: x + 1)
    assert found == [[(None, None)], [(3, None)]]


def test_an_exception_leaves_the_guard():
    def fn(x):
        with shard_guard(stage=1):
            psdb.breakgraph()
            raise KeyError

    with pytest.raises(KeyError):
        places(fn)
    assert places(lambda x: x + 1) == [[(None, None)]]


def test_strategies_may_be_given_outside_or_inside_traced_code():
    layer = paddle.nn.Linear(2, 2)
    matmul, linear = shard(paddle.matmul, SPLIT), shard(layer, [[1, 1], [1, 2]])

    def fn(x):
        x = linear(matmul(x, x)) + 1
        return shard(layer, SPLIT)(shard(paddle.matmul, SPLIT)(x, x))

    (graph,) = captured(fn)
    assert [marks.strategy for marks in graph] == [SPLIT, SPLIT, None, SPLIT, SPLIT]


def test_a_sharded_layer_is_like_the_original():
    layer, x = paddle.nn.Linear(2, 2), paddle.ones([2, 2])
    sharded = shard(layer, SPLIT)
    assert isinstance(sharded, paddle.nn.Linear) and sharded.weight is layer.weight
    assert list(paddle.nn.Sequential(sharded).state_dict()) == ["0.weight", "0.bias"]
    assert sharded(x).tolist() == layer(x).tolist()
    assert captured(layer)[0][0].strategy is None
    assert captured(copy.deepcopy(sharded))[0][0].strategy == SPLIT
    stateless = pickle.loads(pickle.dumps(shard(paddle.nn.ReLU(), ((1, 2),))))
    assert captured(stateless)[0][0].strategy == ((1, 2),)


def test_undecorated_code_is_unchanged():
    with shard_guard(1, 1), fp16_guard():
        result = shard(paddle.add, SPLIT)(paddle.ones([1]), paddle.full([1], 1e-4))
    assert result.dtype == paddle.float32 and result.item() > 1


@pytest.mark.parametrize("strategy", [(1, 2), ((0, 1),), ((1.0,),), None])
def test_a_malformed_strategy_is_named(strategy):
    with pytest.raises(ValueError, match="strategy cannot be"):
        shard(paddle.neg, strategy)


def test_other_bad_arguments_are_named():
    with pytest.raises(ValueError, match="stage cannot be -2"):
        shard_guard(stage=-2)
    with pytest.raises(TypeError, match="expected a callable"):
        shard(3, SPLIT)
