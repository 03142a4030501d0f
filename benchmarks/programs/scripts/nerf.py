"""Trains a NeRF by volume rendering, with stratified and then importance sampling."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 600


def encode(x, octaves):
    waves = [f(x * 2.0**n) for n in range(octaves) for f in (paddle.sin, paddle.cos)]
    return paddle.concat([x] + waves, -1)


class Field(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(39, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.second, self.density = nn.Sequential(nn.Linear(103, 64), nn.ReLU()), nn.Linear(64, 1)
        self.colour = nn.Sequential(nn.Linear(79, 32), nn.ReLU(), nn.Linear(32, 3), nn.Sigmoid())

    def forward(self, points, views):
        x = encode(points, 6)
        h = self.second(paddle.concat([x, self.first(x)], -1))
        colour = self.colour(paddle.concat([h, encode(views, 2)], -1))
        return colour, F.softplus(self.density(h).squeeze(-1) - 1)


def render(field, origins, directions, z):
    points = origins[:, None] + directions[:, None] * z[..., None]
    colour, density = field(points, directions[:, None].expand(points.shape))
    deltas = paddle.concat([z[:, 1:] - z[:, :-1], paddle.full([z.shape[0], 1], 1e10)], -1)
    alpha = 1 - paddle.exp(-density * deltas)
    passed = paddle.concat([paddle.ones([z.shape[0], 1]), 1 - alpha + 1e-10], -1)
    weights = alpha * paddle.cumprod(passed, -1)[:, :-1]
    return (weights[..., None] * colour).sum(1), weights


def sample_pdf(bins, weights, count):
    weights = weights + 1e-5
    cdf = paddle.cumsum(weights / weights.sum(-1, keepdim=True), -1)
    cdf = paddle.concat([paddle.zeros_like(cdf[:, :1]), cdf], -1)
    u = paddle.rand([cdf.shape[0], count])
    index = paddle.searchsorted(cdf, u, right=True)
    ends = (index - 1).clip(min=0), index.clip(max=cdf.shape[-1] - 1)
    low, high = (paddle.take_along_axis(cdf, end, 1) for end in ends)
    near, far = (paddle.take_along_axis(bins, end, 1) for end in ends)
    span = paddle.where(high - low < 1e-5, paddle.ones_like(low), high - low)
    return near + (u - low) / span * (far - near)


coarse, fine = Field(), Field()
schedule = paddle.optimizer.lr.ExponentialDecay(5e-4, 0.9995)
optimizer = paddle.optimizer.Adam(schedule, parameters=coarse.parameters() + fine.parameters())


def batch(number):
    origins, directions = rng.standard_normal((2, 128, 3), "float32")
    return [paddle.to_tensor(v) for v in (origins, directions, 0.5 + 0.5 * np.sin(directions))]


def step(origins, directions, target):
    directions = F.normalize(directions, axis=-1)
    z = paddle.linspace(2, 5.75, 16) + 0.25 * paddle.rand([origins.shape[0], 16])
    rough, weights = render(coarse, origins, directions, z)
    more = sample_pdf(0.5 * (z[:, 1:] + z[:, :-1]), weights[:, 1:-1].detach(), 16)
    colour, _ = render(fine, origins, directions, paddle.sort(paddle.concat([z, more], -1), -1))
    loss = F.mse_loss(rough, target) + F.mse_loss(colour, target)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    schedule.step()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
