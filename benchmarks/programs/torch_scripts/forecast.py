"""Trains a DeepAR forecaster: lagged and scaled counts, a GRU, a negative binomial."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
LAGS, CONTEXT, WINDOW = (1, 2, 3, 12, 24), 24, 48


class DeepAR(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(200, 8), nn.Linear(40, 2)
        self.rnn = nn.GRU(len(LAGS) + 11, 40, 2, batch_first=True, dropout=0.1)

    def forward(self, series, observed, calendar, item):
        past, seen = series[:, :-CONTEXT], observed[:, :-CONTEXT]
        scale = 1 + past.sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1)
        scaled = series / scale
        lagged = torch.stack([scaled[:, -WINDOW - lag : -lag] for lag in LAGS], -1)
        static = torch.cat([self.embedding(item), scale.log()], -1)
        x = torch.cat([lagged, calendar, static.unsqueeze(1).expand(-1, WINDOW, -1)], -1)
        mean, shape = (F.softplus(self.head(self.rnn(x)[0])) + 1e-4).unbind(-1)
        return mean * scale, shape / scale.sqrt()


def negative_binomial(counts, mean, shape):
    total, odds = 1 / shape, shape * mean
    ways = torch.lgamma(counts + total) - torch.lgamma(counts + 1) - torch.lgamma(total)
    return ways + counts * odds.log() - (counts + total) * torch.log1p(odds)


model = DeepAR()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
levels = rng.lognormal(2, 1, (200, 1))


def batch(number):
    item = rng.integers(0, 200, 32)
    phase = (rng.integers(0, 24, (32, 1)) + np.arange(WINDOW + max(LAGS))) * np.pi / 12
    observed = rng.random(phase.shape) > 0.05
    series = rng.poisson(levels[item] * (1 + 0.5 * np.sin(phase))) * observed
    calendar = np.stack([np.sin(phase), np.cos(phase)], -1)[:, -WINDOW:]
    floats = [torch.from_numpy(v.astype("float32")) for v in (series, observed, calendar)]
    return *floats, torch.from_numpy(item)


def step(series, observed, calendar, item):
    likelihood = negative_binomial(series[:, -WINDOW:], *model(series, observed, calendar, item))
    weights = observed[:, -WINDOW:]
    loss = -(likelihood * weights).sum() / weights.sum().clamp(min=1)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
