"""Trains a graph attention network on batches of graphs whose sizes change."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 800


G = paddle.geometric


class Attention(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.value, self.own = nn.Linear(width, width), nn.Linear(width, width)
        self.left, self.right, self.norm = (
            nn.Linear(width, 1),
            nn.Linear(width, 1),
            nn.LayerNorm(width),
        )

    def forward(self, x, source, target):
        value = self.value(x)
        weight = F.leaky_relu(
            G.send_uv(self.left(value), self.right(value), source, target, "add")
        ).exp()
        total = G.send_ue_recv(value, weight, source, target, "mul", "sum")
        scale = paddle.index_add(paddle.zeros_like(x[:, :1]), target, 0, weight)
        mean = G.send_u_recv(x, source, target, "mean")
        return self.norm(x + F.relu(total / (scale + 1e-6) + self.own(mean)))


class Net(nn.Layer):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, width), nn.Linear(width, 1)
        self.layers = nn.LayerList(Attention(width) for _ in range(3))

    def forward(self, kinds, source, target, graph):
        x = self.embed(kinds)
        for layer in self.layers:
            x = layer(x, source, target)
        return self.head(G.segment_mean(x, graph))


model = Net()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def batch(number):
    sizes = rng.integers(10, 40, 32)
    graph, first = np.repeat(np.arange(32), sizes), np.cumsum(sizes) - sizes
    kinds, source = rng.integers(0, 30, len(graph)), np.repeat(np.arange(len(graph)), 3)
    target = first[graph[source]] + rng.integers(0, sizes[graph[source]])
    y = (np.bincount(graph, kinds) / sizes / 15).astype("float32")[:, None]
    return [paddle.to_tensor(x) for x in (kinds, source, target, graph, y)]


def step(kinds, source, target, graph, y):
    loss = F.mse_loss(model(kinds, source, target, graph), y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
