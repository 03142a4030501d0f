"""Trains a mixture of experts with top-2 routing and a loop over the experts."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1700


class Mixture(nn.Layer):
    def __init__(self, width, count=8):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, count)
        self.experts = nn.LayerList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.Silu(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, x):
        h = self.norm(x)
        weights, chosen = paddle.topk(F.softmax(self.gate(h)), 2)
        out = paddle.zeros_like(x)
        for number, expert in enumerate(self.experts):
            found = paddle.nonzero(chosen == number)
            if found.shape[0] == 0:
                continue
            rows = found[:, 0]
            out = paddle.index_add(
                out, rows, 0, expert(h[rows]) * paddle.gather_nd(weights, found).unsqueeze(-1)
            )
        return x + out


model = nn.Sequential(nn.Embedding(200, 64), Mixture(64), Mixture(64), nn.Linear(64, 200))
optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())


def batch(number):
    ids = rng.integers(0, 200, 256)
    return paddle.to_tensor(ids), paddle.to_tensor((ids * 7 + 1) % 200)


def step(ids, y):
    loss = F.cross_entropy(model(ids), y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
