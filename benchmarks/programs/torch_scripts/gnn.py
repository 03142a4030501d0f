"""Trains a graph attention network on batches of graphs whose sizes change."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def scatter_sum(x, index, count):
    return x.new_zeros(count, x.shape[1]).index_add_(0, index, x)


def scatter_mean(x, index, count):
    return scatter_sum(x, index, count) / scatter_sum(x.new_ones(len(x), 1), index, count).clamp(
        min=1
    )


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.value, self.own = nn.Linear(width, width), nn.Linear(width, width)
        self.left, self.right, self.norm = (
            nn.Linear(width, 1),
            nn.Linear(width, 1),
            nn.LayerNorm(width),
        )

    def forward(self, x, source, target):
        value, count = self.value(x), x.shape[0]
        score = self.left(value).index_select(0, source) + self.right(value).index_select(0, target)
        weight = F.leaky_relu(score).exp()
        total = scatter_sum(value.index_select(0, source) * weight, target, count)
        scale = scatter_sum(weight, target, count)
        mean = scatter_mean(x.index_select(0, source), target, count)
        return self.norm(x + F.relu(total / (scale + 1e-6) + self.own(mean)))


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(Attention(width) for _ in range(3))

    def forward(self, kinds, source, target, graph, count):
        x = self.embed(kinds)
        for layer in self.layers:
            x = layer(x, source, target)
        return self.head(scatter_mean(x, graph, count))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def batch(number):
    sizes = rng.integers(10, 40, 32)
    graph, first = np.repeat(np.arange(32), sizes), np.cumsum(sizes) - sizes
    kinds, source = rng.integers(0, 30, len(graph)), np.repeat(np.arange(len(graph)), 3)
    target = first[graph[source]] + rng.integers(0, sizes[graph[source]])
    y = (np.bincount(graph, kinds) / sizes / 15).astype("float32")[:, None]
    return [torch.from_numpy(x) for x in (kinds, source, target, graph, y)]


def step(kinds, source, target, graph, y):
    loss = F.mse_loss(model(kinds, source, target, graph, len(y)), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
