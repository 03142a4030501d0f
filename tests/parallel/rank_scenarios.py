"""What each rank runs: `rank_scenarios.py FOLDER NAME...`.

A scenario compares with a plain run in the same process. Its outcome is written to FOLDER.
"""

import copy
import itertools
import os
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn

import sotjit
from sotjit import parallel, shard, shard_guard

STEPS, ROWS = 5, 16
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def close(got, want):
    assert got.shape == want.shape and got.dtype == want.dtype
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-6)


def mine(tensor):
    return tensor.split(SIZE)[RANK].clone()


def everything(tensor):
    return tensor.clone()


def unchanged(layer):
    return layer


class Net(nn.Layer):
    def __init__(self, first=unchanged, second=unchanged):
        super().__init__()
        self.first, self.second = first(nn.Linear(8, 16)), second(nn.Linear(16, 8))

    def forward(self, x, label):
        logits = self.second(F.gelu(self.first(x)))
        return F.cross_entropy(logits, label), logits


def split(strategy):
    return lambda layer: shard(layer, strategy)


def train(net, wrap, rows, owned=None, local_loss=False, make_optimizer=paddle.optimizer.Adam):
    """Losses, results and gradients must be those of one process at every step."""
    plain = copy.deepcopy(net)
    run = wrap(net)
    optimizers = [make_optimizer(0.01, parameters=n.parameters()) for n in (plain, net)]
    for _ in range(STEPS):
        x, label = paddle.randn([ROWS, 8]), paddle.randint(0, 8, [ROWS])
        (want, logits), (loss, result) = plain(x, label), run(rows(x), rows(label))
        want.backward()
        loss.backward()
        if local_loss:
            loss = loss.detach() / SIZE
            dist.all_reduce(loss)
        close(loss, want)
        close(result, rows(logits))
        for (name, p), q in zip(net.named_parameters(), plain.parameters()):
            if owned is None or name.startswith(owned):
                close(parallel.gather(p, p.grad), q.grad)
            else:
                assert p.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()


def data_parallel_plan():
    train(Net(), parallel.parallelize, mine)


def sharded_weights():
    for mode in ("semi_auto", "auto"):
        for dataset, rows in (("data_parallel", mine), ("full_batch", everything)):
            net = Net(split(((1, 1), (1, 2))), split(((1, 2), (2, 1))))
            train(
                net, lambda n, m=mode, d=dataset: parallel.parallelize(n, mode=m, dataset=d), rows
            )


def each_rank_holds_its_slice():
    net = Net(split(((1, 1), (1, 2))))
    whole, x, label = net.first.weight.clone(), paddle.randn([4, 8]), paddle.zeros([4], "int64")
    run = parallel.parallelize(net)
    for rows in (4, 2):  # The second is traced after the weight has shrunk.
        run(x[:rows], label[:rows])[0].backward()
        weight = net.first.weight
        close(weight, whole[:, 8 * RANK : 8 * RANK + 8])
        assert weight.grad.shape == [8, 8] and weight.is_contiguous()
    close(parallel.gather(weight), whole)


def other_ops_and_gradients_of_arguments():
    norm = nn.BatchNorm1D(8)
    plain_norm = copy.deepcopy(norm)

    def fn(norm, x):
        h = shard(paddle.matmul, ((1, 2), (2, 1)))(x.T, x) * 0.5
        h.T[0] = 1.0
        h.scale_(2)
        y = norm(x @ h).reshape([-1, 2, 4])
        return F.softmax(y).cumsum(0), (y > 0).flatten(1), y.max(), x

    x = paddle.randn([ROWS, 8]) / 4
    x.stop_gradient = False
    piece = mine(x).detach()
    piece.stop_gradient = False
    want, got = fn(plain_norm, x), parallel.parallelize(fn)(norm, piece)
    for result in (want, got):
        ((result[0] ** 2).mean(0).sum() * result[0].shape[0] + result[2]).backward()
    close(got[0], mine(want[0]))
    close(got[1], mine(want[1]))
    close(norm._mean, plain_norm._mean)
    np.testing.assert_allclose(piece.grad, mine(x.grad), rtol=1e-3, atol=1e-2)
    assert got[3] is piece


def two_stage_pipeline():
    net = Net(shard_guard(stage=0), shard_guard(stage=1))
    wrap = lambda net: parallel.pipeline(net, micro_batches=4)
    train(net, wrap, everything, owned=("first", "second")[RANK])


def pipeline_follows_the_index():
    net = Net(shard_guard(index=1, stage=0), shard_guard(index=0, stage=1))
    wrap = lambda net: parallel.pipeline(net, micro_batches=2, backend="eager")
    train(net, wrap, everything, owned=("second", "first")[RANK])


def pipeline_with_skips_and_a_tied_weight():
    weight, x = paddle.create_parameter([8, 8], "float32"), paddle.randn([ROWS, 8])
    x.stop_gradient = False

    def fn(x):
        with paddle.static.ipu_shard_guard(stage=0):
            first = x @ weight
            mask = first > 0
        with paddle.static.ipu_shard_guard(stage=1):
            second = paddle.where(mask, first, first.tanh()) @ weight.T
        with paddle.static.ipu_shard_guard(index=0, stage=2):
            return ((second + first) ** 2).sum(), mask.sum()

    loss, count = parallel.pipeline(fn, micro_batches=4, reduction="sum")(x)
    got = paddle.grad(loss, [weight, x])
    want, positives = sotjit.symbolic_translate(fn, backend="eager")(x)
    for pair in zip([loss, count, *got], [want, positives, *paddle.grad(want, [weight, x])]):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


def a_stage_needs_its_rank():
    run = parallel.pipeline(shard_guard(stage=2)(lambda x: x + 1), micro_batches=1)
    with pytest.raises(parallel.PlanError, match="is for rank 2, but there are 2 ranks"):
        run(paddle.ones([2]))


def paddles_data_parallel():
    jit = sotjit.symbolic_translate
    for wrap in (lambda n: jit(paddle.DataParallel(n)), lambda n: paddle.DataParallel(jit(n))):
        sotjit.reset()
        train(Net(), wrap, mine, local_loss=True)
        assert sotjit.stats().native_ops > 0


def _data_parallel_steps(step, decorate, unused):
    """The losses, and then the weights and gradients, after some calls of `step`."""
    paddle.seed(0)
    net = Net()
    if unused:
        net.spare = nn.Linear(2, 2)
    model = paddle.DataParallel(net, find_unused_parameters=unused)
    optimizer, run = paddle.optimizer.Momentum(0.1, parameters=net.parameters()), decorate(step)
    found = []
    for _ in range(STEPS):
        batch = mine(paddle.randn([ROWS, 8])), mine(paddle.randint(0, 8, [ROWS]))
        found.append(run(model, optimizer, *batch))
    return found + [x for p in net.parameters() for x in (p, p.grad) if x is not None]


def whole_steps_under_data_parallel():
    def usual(model, optimizer, x, label):
        loss, _ = model(x, label)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    def reads_gradients(model, optimizer, x, label):
        optimizer.clear_grad()
        x = x.clone()
        x.stop_gradient = False
        model(x, label)[0].backward()
        norm = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
        optimizer.step()
        return norm + x.grad.sum()

    def has_a_penalty(model, optimizer, x, label):
        x = x.clone()
        x.stop_gradient = False
        loss, _ = model(x, label)
        (loss + paddle.grad(loss, x, retain_graph=True)[0].square().sum()).backward()
        optimizer.step()
        return loss

    def accumulates(model, optimizer, x, label):
        with model.no_sync():
            model(x * 2, label)[0].backward()
        return usual(model, optimizer, x, label)

    def breaks_before_backward(model, optimizer, x, label):
        loss, _ = model(x, label)
        sotjit.psdb.breakgraph()
        loss.backward()
        optimizer.step()
        return loss

    on_first_rank = sotjit.symbolic_translate if RANK == 0 else unchanged
    cases = itertools.product(
        (usual, reads_gradients, has_a_penalty, accumulates, breaks_before_backward), (False, True)
    )
    for step, unused in cases:
        sotjit.reset()
        with sotjit.record() as report:
            found = _data_parallel_steps(step, on_first_rank, unused)
        for pair in zip(found, _data_parallel_steps(step, unchanged, unused), strict=True):
            close(*pair)
        is_in_graph = any(node.name == "gradients" for x in report.graphs for node in x.nodes)
        assert is_in_graph == (RANK == 0 and step is not breaks_before_backward), report


def two_data_parallel_models_in_one_step():
    def weights_after(decorate):
        paddle.seed(0)
        first, second = (paddle.DataParallel(nn.Linear(4, 4)) for _ in range(2))
        weights = first.parameters() + second.parameters()
        optimizer = paddle.optimizer.SGD(0.1, parameters=weights)

        @decorate
        def step(x):
            second(first(x)).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        for _ in range(STEPS):
            step(mine(paddle.randn([ROWS, 4])))
        return weights

    found = weights_after(sotjit.symbolic_translate if RANK == 0 else unchanged)
    for pair in zip(found, weights_after(unchanged), strict=True):
        close(*pair)


def collectives_keep_their_order():
    def fn(x):
        a, b, parts = x * 2, x + 1, []
        dist.all_reduce(a)
        b = b * a
        dist.broadcast(b, 1)
        dist.all_gather(parts, a + b + x)
        dist.all_reduce(b, dist.ReduceOp.MAX)
        if RANK == 0:
            dist.send(b * 3, 1)
        else:
            dist.recv(a, 0)
        return paddle.concat([a, b, *parts])

    sotjit.reset()
    x, compiled = paddle.arange(4.0) + RANK, sotjit.symbolic_translate(fn)
    for _ in range(2):
        close(compiled(x), fn(x))
    assert sotjit.stats().graphs >= 4


def a_dead_rank_is_an_error():
    """It must be the last, as rank 1 ends here. Its status is 0, or the launcher would step in."""
    net, batch = Net(), (paddle.randn([4, 8]), paddle.zeros([4], "int64"))
    run = parallel.parallelize(net)
    run(*batch)[0].backward()
    if RANK == 1:
        report("a_dead_rank_is_an_error", "ok")
        os._exit(0)
    started = time.monotonic()
    with pytest.raises(parallel.RankError, match=f"rank {RANK} lost another rank"):
        run(*batch)
    print(f"the error came after {time.monotonic() - started:.3f} s")


def two_by_four_plan():
    for dataset, rows in (("data_parallel", mine), ("full_batch", everything)):
        net = Net(split(((2, 1), (1, 4))), split(((2, 4), (4, 1))))
        train(net, lambda net, d=dataset: parallel.parallelize(net, dataset=d), rows)
        assert (net.first.weight.shape, net.second.weight.shape) == ([8, 4], [4, 8])


def report(name, outcome):
    Path(sys.argv[1], f"{name}.{RANK}").write_text(outcome)


if __name__ == "__main__":
    dist.init_parallel_env()
    for name in sys.argv[2:]:
        paddle.seed(0)
        try:
            globals()[name]()
        except BaseException:
            report(name, traceback.format_exc())
            raise
        report(name, "ok")
