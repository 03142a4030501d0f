"""Trains DeepFM with large sparse embeddings: SparseAdam for the tables, Adam for the rest."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
ROWS, FIELDS = 500_000, 26


class DeepFM(nn.Module):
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
tables = [nn.init.xavier_uniform_(table.weight) for table in (model.first, model.second)]
optimizers = (
    torch.optim.SparseAdam(tables, 1e-3),
    torch.optim.Adam(model.deep.parameters(), 1e-3, fused=True),
)


def batch(number):
    ids = rng.zipf(1.2, (256, FIELDS)) % ROWS
    return torch.from_numpy(ids), torch.from_numpy((ids[:, :1] % 2).astype("float32"))


def step(ids, y):
    loss = F.binary_cross_entropy_with_logits(model(ids), y)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()
