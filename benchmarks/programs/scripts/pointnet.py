"""Trains a PointNet++ classifier with farthest point sampling and kNN grouping."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 700


def index_points(points, index):
    rows = paddle.arange(points.shape[0]).reshape([-1] + [1] * (index.ndim - 1))
    return paddle.gather_nd(points, paddle.stack([rows.expand(index.shape), index], -1))


def farthest_points(xyz, count):
    distance = paddle.full(xyz.shape[:2], 1e10)
    farthest, chosen = paddle.randint(0, xyz.shape[1], [xyz.shape[0]]), []
    for _ in range(count):
        chosen.append(farthest)
        centre = index_points(xyz, farthest).unsqueeze(1)
        distance = paddle.minimum(distance, ((xyz - centre) ** 2).sum(-1))
        farthest = distance.argmax(-1)
    return paddle.stack(chosen, 1)


def square_distance(a, b):
    inner = paddle.matmul(a, b, transpose_y=True)
    return (a**2).sum(-1, keepdim=True) - 2 * inner + (b**2).sum(-1).unsqueeze(1)


class SetAbstraction(nn.Layer):
    def __init__(self, count, k, widths):
        super().__init__()
        self.count, self.k, parts = count, k, []
        for inputs, outputs in zip(widths, widths[1:]):
            parts += nn.Conv2D(inputs, outputs, 1), nn.BatchNorm2D(outputs), nn.ReLU()
        self.mlp = nn.Sequential(*parts)

    def forward(self, xyz, features=None):
        centres = index_points(xyz, farthest_points(xyz, self.count))
        _, nearest = paddle.topk(square_distance(centres, xyz), self.k, largest=False)
        grouped = index_points(xyz, nearest) - centres.unsqueeze(2)
        if features is not None:
            grouped = paddle.concat([grouped, index_points(features, nearest)], -1)
        return centres, self.mlp(grouped.transpose([0, 3, 1, 2])).max(-1).transpose([0, 2, 1])


class PointNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = SetAbstraction(32, 16, (3, 16, 32))
        self.second = SetAbstraction(8, 8, (35, 64, 128))
        self.head = nn.Sequential(
            nn.Linear(128, 64), nn.BatchNorm1D(64), nn.ReLU(), nn.Dropout(0.4), nn.Linear(64, 10)
        )

    def forward(self, xyz):
        return self.head(self.second(*self.first(xyz))[1].max(1))


model = PointNet()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters(), weight_decay=1e-4)
extents = rng.uniform(0.2, 1, (10, 1, 3)).astype("float32")


def batch(number):
    labels = rng.integers(0, 10, 8)
    xyz = rng.standard_normal((8, 256, 3), "float32") * extents[labels]
    return paddle.to_tensor(xyz), paddle.to_tensor(labels)


def step(xyz, labels):
    loss = F.cross_entropy(model(xyz), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
