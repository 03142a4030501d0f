"""Trains one model with sharded weights, and then as a two-stage pipeline.

Run it with `python`, or on two ranks as docs/parallelism.md shows.
"""

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn

from sotjit import parallel, shard, shard_guard


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = shard(nn.Linear(32, 64), ((1, 1), (1, 2)))
        self.down = shard(nn.Linear(64, 8), ((1, 2), (2, 1)))

    def forward(self, x, target):
        with shard_guard(stage=0):
            hidden = F.relu(self.up(x))
        with shard_guard(stage=1):
            return F.mse_loss(self.down(hidden), target)


def train(name, wrap):
    paddle.seed(0)
    net, x, target = Net(), paddle.randn([16, 32]), paddle.randn([16, 8])
    step, optimizer = wrap(net), paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for _ in range(5):
        loss = step(x, target)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    print(f"{name}: loss {loss.item():.5f}, up.weight {list(net.up.weight.shape)}")


batch = paddle.ones([16, 32]), paddle.ones([16, 8])
print(parallel.plan(Net(), *batch, devices=2, mode="auto", dataset="full_batch"))
train("one process", lambda net: net)
train("pipeline", lambda net: parallel.pipeline(net, micro_batches=4))
if dist.get_world_size() == 2:
    train("sharded", lambda net: parallel.parallelize(net, mode="auto", dataset="full_batch"))
