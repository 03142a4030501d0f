"""Sharding plans for 8 devices, made in one process."""

import functools
import operator

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from sotjit import GraphBreakError, psdb, shard
from sotjit.graph.ir import leaves
from sotjit.parallel import PlanError, axes, parallelize, plan, sharding, strategies

COLUMNS = ((1, 1), (1, 8))


def weight(*shape):
    return paddle.create_parameter(shape, "float32")


def attention():
    query, key, value = (nn.Linear(32, 32) for _ in range(3))
    last = shard(nn.Linear(32, 16), COLUMNS)

    def net(x):
        scores = paddle.matmul(query(x), key(x).transpose([1, 0]))
        return last(paddle.matmul(F.softmax(scores), value(x)))

    return net, [(64, 32)], {"linear_3": COLUMNS}, [(8, 1)]


def multiply_and_negate():
    w = weight(64, 32)
    multiply, negate = shard(paddle.multiply, ((2, 4), (2, 4))), shard(paddle.neg, ((2, 4),))

    def net(x):
        product = multiply(x, w)
        return product, negate(product)

    return net, [(64, 32)], {"multiply": ((2, 4), (2, 4)), "scale": ((2, 4),)}, [(8, 1)] * 2


def reshape_before():
    w, matmul = weight(28, 64), shard(paddle.matmul, COLUMNS)
    net = lambda x: matmul(x.reshape([64, 28]), w)
    return net, [(64, 28, 1)], {"matmul": COLUMNS}, [(8, 1)]


def reshape_after():
    w, matmul = weight(28, 64), shard(paddle.matmul, COLUMNS)
    net = lambda x: matmul(x, w).reshape([64, 8, 8])
    return net, [(64, 28)], {"matmul": COLUMNS}, [(8, 1, 1)]


def weight_times_itself():
    w, strategy = weight(128, 96), ((1, 2, 4), (2, 4))
    multiply = shard(paddle.multiply, strategy)
    net = lambda x: multiply(w.reshape([1, 128, 96]), w)
    return net, [(64, 8)], {"multiply": strategy}, [(1, 1, 1)]


def loss_output_and_label():
    linear = shard(nn.Linear(32, 16), COLUMNS)

    def net(x, label):
        output = linear(x)
        return F.mse_loss(output, label), output, label

    return net, [(64, 32), (64, 16)], {"linear": COLUMNS}, [(8, 1)]


NETS = (
    attention,
    multiply_and_negate,
    reshape_before,
    reshape_after,
    weight_times_itself,
    loss_output_and_label,
)


@pytest.mark.parametrize("dataset", ["data_parallel", "full_batch"])
@pytest.mark.parametrize("make", NETS)
def test_both_modes_keep_the_strategies_and_fix_the_outputs(make, dataset):
    net, shapes, kept, outputs = make()
    if dataset == "full_batch":
        outputs = [(1,) * len(splits) for splits in outputs]
    semi, auto = (
        plan(net, *map(paddle.ones, shapes), devices=8, mode=mode, dataset=dataset)
        for mode in ("semi_auto", "auto")
    )
    for made in (semi, auto):
        assert made.outputs == outputs
        assert kept.items() <= made.strategies.items()
    assert auto.cost <= semi.cost


def test_semi_auto_is_data_parallel_and_replicates_other_ops():
    linear = nn.Linear(4, 4)
    net = lambda x: (linear(x).cumsum(0) + linear.bias * 2).sum(0).tanh()
    made = plan(net, paddle.ones([16, 4]), devices=8)
    assert made.strategies == {
        "linear": ((8, 1), (1, 1)),
        "cumsum": ((1, 1),),
        "multiply": ((1,),),
        "add": ((8, 1), (1,)),
        "sum": ((8, 1),),
        "tanh": ((1,),),
    }
    assert made.outputs == [(1,)]


def test_auto_splits_large_weights_and_keeps_a_small_batch_whole():
    net = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))
    semi, auto = (
        plan(net, paddle.ones([8, 512]), devices=8, mode=mode, dataset="full_batch")
        for mode in ("semi_auto", "auto")
    )
    assert list(auto.strategies.values()) == [COLUMNS, ((1, 8),), ((1, 8), (8, 1))]
    assert auto.cost < semi.cost / 10


def test_a_loss_takes_a_strategy_for_its_own_arguments():
    loss = shard(F.cross_entropy, ((4, 1), (4,)))
    made = plan(loss, paddle.ones([8, 3]), paddle.ones([8], "int64"), devices=8)
    assert made.strategies["cross_entropy_with_softmax"] == ((4, 1), (4, 1))


def test_a_plan_prints_as_a_table():
    net, shapes, *_ = reshape_after()
    title, header, matmul, *_ = str(plan(net, paddle.ones(shapes[0]), devices=8)).splitlines()
    assert title.startswith("semi_auto plan for 8 devices, data_parallel: cost")
    assert matmul.index(str(COLUMNS)) == header.index("strategy")
    assert matmul[header.index("reshards") :] == "input 0: (8, 1) -> (1, 1)"


@pytest.mark.parametrize(
    ("op", "strategy", "problem"),
    [
        (paddle.matmul, ((8,), (1, 1)), "has the wrong rank"),
        (paddle.matmul, ((8, 1),), "has the wrong rank"),
        (paddle.matmul, ((1, 1), (1, 8)), "does not divide dimension 1 of input 1"),
        (paddle.matmul, ((4, 1), (1, 4)), "makes 16 pieces, which does not fit 8 devices"),
        (paddle.matmul, ((1, 1), (1, 3)), "makes 3 pieces, which does not fit 8 devices"),
        (paddle.matmul, ((1, 2), (4, 1)), "splits matching dimensions"),
        (F.softmax, ((1, 2),), "splits dimension 1 of input 0 2 ways, which this op cannot do"),
    ],
)
def test_a_bad_strategy_names_the_op_and_the_line(op, strategy, problem):
    sharded, count = shard(op, strategy), 1 if op is F.softmax else 2
    net = lambda *args: sharded(*args[:count]) + 1
    with pytest.raises(PlanError) as caught:
        plan(net, paddle.ones([16, 8]), paddle.ones([8, 12]), devices=8)
    line = f"{op.__name__.lstrip('_')} at {__file__}:{net.__code__.co_firstlineno}"
    assert str(caught.value).startswith(f"{line}: the strategy {strategy} {problem}")


def test_bad_options_and_breaks_are_errors():
    x = paddle.ones([8])
    with pytest.raises(ValueError, match="mode cannot be 'manual'"):
        parallelize(paddle.exp, mode="manual")
    with pytest.raises(ValueError, match="devices cannot be 0"):
        plan(paddle.exp, x, devices=0)
    with pytest.raises(GraphBreakError):
        plan(lambda x: (x + 1, psdb.breakgraph()), x, devices=8)
    with pytest.raises(PlanError, match="add_ at .* writes to an input that is split"):
        plan(lambda x: x.add_(x), x, devices=8)


def test_one_process_runs_a_plan_whole():
    linear, x = nn.Linear(4, 4), paddle.randn([8, 4])
    run = parallelize(linear)
    run(x).sum().backward()
    assert run(x).tolist() == linear(x).tolist() and run.bias.grad.tolist() == [8] * 4


def many_ops(x, w, v):
    label = (x[:, :, 0] > 0).astype("int64")
    yield x @ w, x @ v, v @ w, F.linear(x, w, w[0]), paddle.matmul(x, x, transpose_x=True)
    yield paddle.matmul(y=w, x=x[:1]), paddle.bmm(x, x.transpose([0, 2, 1])), x[:1] @ x.mT
    yield x + v, 2 - x, x[:, :1] * x, paddle.where(x > 0, x, v), F.gelu(x), x.astype("float64")
    yield x.reshape([6, 32]), x.reshape([2, 2, 1, 48]), x.flatten(1), x.unsqueeze(1).squeeze(1)
    yield x.sum(), x.mean(), x.mean([0, 2], keepdim=True), x.sum(1), x.max(-1), x.argmax(1)
    yield F.softmax(x, 1), F.log_softmax(x), F.cross_entropy(x, label), F.smooth_l1_loss(x, x * x)
    yield F.binary_cross_entropy_with_logits(x, x), F.kl_div(x, x.abs())
    yield [paddle.incubate.identity_loss(x, kind) for kind in ("sum", "mean", "none")]


def piece_of(array, layout, rank):
    index = zip(layout.local_shape(array.shape), layout.piece(rank))
    return array[tuple(slice(size * part, size * (part + 1)) for size, part in index)]


def test_every_choice_of_every_op_computes_the_whole_result():
    paddle.seed(0)
    args = paddle.randn([4, 6, 8]), paddle.randn([8, 4]), paddle.randn([8])
    made = plan(lambda *args: list(many_ops(*args)), *args, devices=4)
    values, whole = dict(zip(made.stored_layouts, args)), set()
    for node in made.choices:
        operands, out = [values[var] for var in axes.operands(node)], node.outputs[0]
        replicated, *choices = strategies.all_choices(node, axes.axes_of(node), 4)
        values.update(
            zip(node.outputs, leaves(sharding.call_on_pieces(node, replicated, operands)))
        )
        whole.update([] if choices or not out.meta.shape else [node.name])
        for choice in choices:
            layout, addends = choice.outputs[0], {}
            for rank in range(choice.ways):
                pieces = [piece_of(*pair, rank).clone() for pair in zip(operands, choice.inputs)]
                result = next(leaves(sharding.call_on_pieces(node, choice, pieces)))
                addends.setdefault(layout.piece(rank)[: len(layout.dims)], []).append(
                    (rank, result)
                )
            for parts in addends.values():
                got = functools.reduce(operator.add, [result for _, result in parts])
                want = piece_of(values[out], layout, parts[0][0])
                assert got.shape == want.shape, (node, choice)
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=str(node))
    assert whole == {"expand", "full", "getitem"}
