"""Trains a small 3-d U-Net, as for medical volumes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.BatchNorm3d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.BatchNorm3d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.last = block(1, 8), block(8, 16), block(16, 8)
        self.pool, self.up = nn.MaxPool3d(2), nn.ConvTranspose3d(16, 8, 2, stride=2)
        self.head = nn.Conv3d(8, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(self.middle(self.pool(skip)))
        return self.head(self.last(torch.cat([x, skip], 1)))


model = UNet()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def batch(number):
    x = rng.standard_normal((2, 1, 16, 16, 16), "float32")
    return torch.from_numpy(x), torch.from_numpy(np.digitize(x[:, 0], [-0.5, 0.5]))


def step(x, y):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
