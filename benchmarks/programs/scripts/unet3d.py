"""Trains a small 3-d U-Net, as for medical volumes."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 550


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv3D(inputs, outputs, 3, padding=1),
        nn.BatchNorm3D(outputs),
        nn.ReLU(),
        nn.Conv3D(outputs, outputs, 3, padding=1),
        nn.BatchNorm3D(outputs),
        nn.ReLU(),
    )


class UNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.last = block(1, 8), block(8, 16), block(16, 8)
        self.pool, self.up = nn.MaxPool3D(2), nn.Conv3DTranspose(16, 8, 2, stride=2)
        self.head = nn.Conv3D(8, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(self.middle(self.pool(skip)))
        return self.head(self.last(paddle.concat([x, skip], 1)))


model = UNet()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def batch(number):
    x = rng.standard_normal((2, 1, 16, 16, 16), "float32")
    return paddle.to_tensor(x), paddle.to_tensor(np.digitize(x[:, 0], [-0.5, 0.5]))


def step(x, y):
    loss = F.cross_entropy(model(x), y, axis=1)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
