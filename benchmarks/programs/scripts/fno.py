"""Trains a 2-d Fourier neural operator."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 450


class Spectral(nn.Layer):
    def __init__(self, width, modes):
        super().__init__()
        self.modes = modes
        start = nn.initializer.Uniform(0, 1 / width**2)
        self.low = self.create_parameter([width, width, modes, modes, 2], default_initializer=start)
        self.high = self.create_parameter(
            [width, width, modes, modes, 2], default_initializer=start
        )

    def forward(self, x):
        m, spectrum = self.modes, paddle.fft.rfft2(x)
        out = paddle.zeros(spectrum.shape, "complex64")
        out[:, :, :m, :m] = paddle.einsum(
            "bixy,ioxy->boxy", spectrum[:, :, :m, :m], paddle.as_complex(self.low)
        )
        out[:, :, -m:, :m] = paddle.einsum(
            "bixy,ioxy->boxy", spectrum[:, :, -m:, :m], paddle.as_complex(self.high)
        )
        return paddle.fft.irfft2(out, s=x.shape[-2:])


class FNO(nn.Layer):
    def __init__(self, width=16, modes=8):
        super().__init__()
        self.lift = nn.Conv2D(1, width, 1)
        self.spectral = nn.LayerList(Spectral(width, modes) for _ in range(4))
        self.local = nn.LayerList(nn.Conv2D(width, width, 1) for _ in range(4))
        self.project = nn.Sequential(nn.Conv2D(width, 32, 1), nn.GELU(), nn.Conv2D(32, 1, 1))

    def forward(self, x):
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local):
            x = F.gelu(spectral(x) + local(x))
        return self.project(x)


model = FNO()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def batch(number):
    x = rng.standard_normal((8, 1, 32, 32), "float32")
    return paddle.to_tensor(x), paddle.to_tensor((np.roll(x, 1, 2) + np.roll(x, 1, 3)) / 2)


def step(x, y):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
