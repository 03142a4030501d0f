"""Trains a DDPM: a small U-Net with time embeddings and attention predicts the noise."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def time_embedding(t, width=32):
    angles = t.float()[:, None] * torch.exp(-9.21 * torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.sin(), angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, n), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time = nn.Linear(64, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, t):
        return self.second(self.first(x) + self.time(F.silu(t))[:, :, None, None]) + self.skip(x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.qkv, self.out = nn.Conv2d(width, 3 * width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).flatten(2).mT.contiguous()[:, None].chunk(3, -1)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 64))
        self.stem, self.down = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2, 1)
        self.encode, self.middle, self.decode = Block(16, 16), Block(16, 32), Block(48, 16)
        self.attention = Attention(32)
        self.out = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))

    def forward(self, x, t):
        t = self.time(time_embedding(t))
        skip = self.encode(self.stem(x), t)
        x = F.interpolate(self.attention(self.middle(self.down(skip), t)), scale_factor=2)
        return self.out(self.decode(torch.cat([x, skip], 1), t))


model = UNet()
optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
alpha_bars = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)


def batch(number):
    return (torch.from_numpy(2 * rng.random((8, 3, 16, 16), "float32") - 1),)


def step(images):
    t, noise = torch.randint(0, 1000, [images.shape[0]]), torch.randn_like(images)
    alpha_bar = alpha_bars[t].view(-1, 1, 1, 1)
    loss = F.mse_loss(model(alpha_bar.sqrt() * images + (1 - alpha_bar).sqrt() * noise, t), noise)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
