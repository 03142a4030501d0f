"""Trains a DeepAR forecaster: lagged and scaled counts, a GRU, a negative binomial."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1500
LAGS, CONTEXT, WINDOW = (1, 2, 3, 12, 24), 24, 48


class DeepAR(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(200, 8), nn.Linear(40, 2)
        self.rnn = nn.GRU(len(LAGS) + 11, 40, 2, dropout=0.1)

    def forward(self, series, observed, calendar, item):
        past, seen = series[:, :-CONTEXT], observed[:, :-CONTEXT]
        scale = 1 + past.sum(1, keepdim=True) / seen.sum(1, keepdim=True).clip(min=1)
        scaled = series / scale
        lagged = paddle.stack([scaled[:, -WINDOW - lag : -lag] for lag in LAGS], -1)
        static = paddle.concat([self.embedding(item), scale.log()], -1)
        x = paddle.concat([lagged, calendar, static.unsqueeze(1).tile([1, WINDOW, 1])], -1)
        mean, shape = (F.softplus(self.head(self.rnn(x)[0])) + 1e-4).unbind(-1)
        return mean * scale, shape / scale.sqrt()


def negative_binomial(counts, mean, shape):
    total, odds = 1 / shape, shape * mean
    ways = paddle.lgamma(counts + total) - paddle.lgamma(counts + 1) - paddle.lgamma(total)
    return ways + counts * odds.log() - (counts + total) * paddle.log1p(odds)


model = DeepAR()
optimizer = paddle.optimizer.Adam(
    1e-3, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(10.0)
)
levels = rng.lognormal(2, 1, (200, 1))


def batch(number):
    item = rng.integers(0, 200, 32)
    phase = (rng.integers(0, 24, (32, 1)) + np.arange(WINDOW + max(LAGS))) * np.pi / 12
    observed = rng.random(phase.shape) > 0.05
    series = rng.poisson(levels[item] * (1 + 0.5 * np.sin(phase))) * observed
    calendar = np.stack([np.sin(phase), np.cos(phase)], -1)[:, -WINDOW:]
    floats = [paddle.to_tensor(v.astype("float32")) for v in (series, observed, calendar)]
    return *floats, paddle.to_tensor(item)


def step(series, observed, calendar, item):
    likelihood = negative_binomial(series[:, -WINDOW:], *model(series, observed, calendar, item))
    weights = observed[:, -WINDOW:]
    loss = -(likelihood * weights).sum() / weights.sum().clip(min=1)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
