"""Trains a 2-d Fourier neural operator."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Spectral(nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.modes = modes
        self.low, self.high = (
            nn.Parameter(torch.rand(width, width, modes, modes, 2) / width**2) for _ in range(2)
        )

    def forward(self, x):
        m, spectrum = self.modes, torch.fft.rfft2(x)
        out = torch.zeros_like(spectrum)
        out[:, :, :m, :m] = torch.einsum(
            "bixy,ioxy->boxy", spectrum[:, :, :m, :m], torch.view_as_complex(self.low)
        )
        out[:, :, -m:, :m] = torch.einsum(
            "bixy,ioxy->boxy", spectrum[:, :, -m:, :m], torch.view_as_complex(self.high)
        )
        return torch.fft.irfft2(out, s=x.shape[-2:])


class FNO(nn.Module):
    def __init__(self, width=16, modes=8):
        super().__init__()
        self.lift = nn.Conv2d(1, width, 1)
        self.spectral = nn.ModuleList(Spectral(width, modes) for _ in range(4))
        self.local = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(4))
        self.project = nn.Sequential(nn.Conv2d(width, 32, 1), nn.GELU(), nn.Conv2d(32, 1, 1))

    def forward(self, x):
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local):
            x = F.gelu(spectral(x) + local(x))
        return self.project(x)


model = FNO()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def batch(number):
    x = rng.standard_normal((8, 1, 32, 32), "float32")
    return torch.from_numpy(x), torch.from_numpy((np.roll(x, 1, 2) + np.roll(x, 1, 3)) / 2)


def step(x, y):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
