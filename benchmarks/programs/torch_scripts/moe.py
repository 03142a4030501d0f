"""Trains a mixture of experts with top-2 routing and a loop over the experts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Mixture(nn.Module):
    def __init__(self, width, count=8):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, x):
        h = self.norm(x)
        weights, chosen = self.gate(h).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if rows.shape[0] == 0:
                continue
            out.index_add_(0, rows, expert(h.index_select(0, rows)) * weights[rows, slots, None])
        return x + out


model = nn.Sequential(nn.Embedding(200, 64), Mixture(64), Mixture(64), nn.Linear(64, 200))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)


def batch(number):
    ids = rng.integers(0, 200, 256)
    return torch.from_numpy(ids), torch.from_numpy((ids * 7 + 1) % 200)


def step(ids, y):
    loss = F.cross_entropy(model(ids), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
