"""Trains a NeRF by volume rendering, with stratified and then importance sampling."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def encode(x, octaves):
    waves = [f(x * 2.0**n) for n in range(octaves) for f in (torch.sin, torch.cos)]
    return torch.cat([x] + waves, -1)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(39, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.second, self.density = nn.Sequential(nn.Linear(103, 64), nn.ReLU()), nn.Linear(64, 1)
        self.colour = nn.Sequential(nn.Linear(79, 32), nn.ReLU(), nn.Linear(32, 3), nn.Sigmoid())

    def forward(self, points, views):
        x = encode(points, 6)
        h = self.second(torch.cat([x, self.first(x)], -1))
        colour = self.colour(torch.cat([h, encode(views, 2)], -1))
        return colour, F.softplus(self.density(h).squeeze(-1) - 1)


def render(field, origins, directions, z):
    points = origins[:, None] + directions[:, None] * z[..., None]
    colour, density = field(points, directions[:, None].expand_as(points))
    alpha = 1 - torch.exp(-density * F.pad(z.diff(), (0, 1), value=1e10))
    weights = alpha * torch.cumprod(F.pad(1 - alpha + 1e-10, (1, 0), value=1), -1)[:, :-1]
    return (weights[..., None] * colour).sum(1), weights


def sample_pdf(bins, weights, count):
    weights = weights + 1e-5
    cdf = F.pad(torch.cumsum(weights / weights.sum(-1, keepdim=True), -1), (1, 0))
    u = torch.rand(cdf.shape[0], count)
    index = torch.searchsorted(cdf, u, right=True)
    ends = (index - 1).clamp(min=0), index.clamp(max=cdf.shape[-1] - 1)
    low, high = (cdf.gather(1, end) for end in ends)
    near, far = (bins.gather(1, end) for end in ends)
    return near + (u - low) / torch.where(high - low < 1e-5, 1.0, high - low) * (far - near)


coarse, fine = Field(), Field()
parameters = [*coarse.parameters(), *fine.parameters()]
optimizer = torch.optim.Adam(parameters, torch.tensor(5e-4), fused=True)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995)


def batch(number):
    origins, directions = rng.standard_normal((2, 128, 3), "float32")
    return [torch.from_numpy(v) for v in (origins, directions, 0.5 + 0.5 * np.sin(directions))]


def step(origins, directions, target):
    directions = F.normalize(directions, dim=-1)
    z = torch.linspace(2, 5.75, 16) + 0.25 * torch.rand(origins.shape[0], 16)
    rough, weights = render(coarse, origins, directions, z)
    more = sample_pdf(0.5 * (z[:, 1:] + z[:, :-1]), weights[:, 1:-1].detach(), 16)
    colour, _ = render(fine, origins, directions, torch.cat([z, more], -1).sort(-1).values)
    loss = F.mse_loss(rough, target) + F.mse_loss(colour, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    return loss.detach()
