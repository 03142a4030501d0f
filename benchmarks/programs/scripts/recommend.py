"""Trains DeepFM with large sparse embeddings and lazy Adam."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 3300


ROWS, FIELDS = 500_000, 26


class DeepFM(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Embedding(ROWS, 1, sparse=True),
            nn.Embedding(ROWS, 16, sparse=True),
        )
        self.deep = nn.Sequential(
            nn.Linear(FIELDS * 16, 256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, 1),
        )

    def forward(self, ids):
        v = self.second(ids)
        pairs = 0.5 * (v.sum(1).square() - v.square().sum(1)).sum(1, keepdim=True)
        return self.first(ids).sum(1) + pairs + self.deep(v.flatten(1))


model = DeepFM()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters(), lazy_mode=True)


def batch(number):
    ids = rng.zipf(1.2, (256, FIELDS)) % ROWS
    return paddle.to_tensor(ids), paddle.to_tensor((ids[:, :1] % 2).astype("float32"))


def step(ids, y):
    loss = F.binary_cross_entropy_with_logits(model(ids), y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
