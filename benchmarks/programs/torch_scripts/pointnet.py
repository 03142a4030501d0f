"""Trains a PointNet++ classifier with farthest point sampling and kNN grouping."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def index_points(points, index):
    return points[torch.arange(points.shape[0]).view([-1] + [1] * (index.ndim - 1)), index]


def farthest_points(xyz, count):
    distance = torch.full(xyz.shape[:2], 1e10)
    farthest, chosen = torch.randint(0, xyz.shape[1], [xyz.shape[0]]), []
    for _ in range(count):
        chosen.append(farthest)
        centre = index_points(xyz, farthest).unsqueeze(1)
        distance = torch.minimum(distance, ((xyz - centre) ** 2).sum(-1))
        farthest = distance.argmax(-1)
    return torch.stack(chosen, 1)


def square_distance(a, b):
    return (a**2).sum(-1, keepdim=True) - 2 * (a @ b.mT) + (b**2).sum(-1).unsqueeze(1)


class SetAbstraction(nn.Module):
    def __init__(self, count, k, widths):
        super().__init__()
        self.count, self.k, parts = count, k, []
        for inputs, outputs in zip(widths, widths[1:]):
            parts += nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.ReLU()
        self.mlp = nn.Sequential(*parts)

    def forward(self, xyz, features=None):
        centres = index_points(xyz, farthest_points(xyz, self.count))
        _, nearest = torch.topk(square_distance(centres, xyz), self.k, largest=False)
        grouped = index_points(xyz, nearest) - centres.unsqueeze(2)
        if features is not None:
            grouped = torch.cat([grouped, index_points(features, nearest)], -1)
        return centres, self.mlp(grouped.permute(0, 3, 1, 2)).max(-1).values.mT


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = SetAbstraction(32, 16, (3, 16, 32))
        self.second = SetAbstraction(8, 8, (35, 64, 128))
        self.head = nn.Sequential(
            nn.Linear(128, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.4), nn.Linear(64, 10)
        )

    def forward(self, xyz):
        return self.head(self.second(*self.first(xyz))[1].max(1).values)


model = PointNet()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4, fused=True)
extents = rng.uniform(0.2, 1, (10, 1, 3)).astype("float32")


def batch(number):
    labels = rng.integers(0, 10, 8)
    xyz = rng.standard_normal((8, 256, 3), "float32") * extents[labels]
    return torch.from_numpy(xyz), torch.from_numpy(labels)


def step(xyz, labels):
    loss = F.cross_entropy(model(xyz), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
