"""Trains a DDPM: a small U-Net with time embeddings and attention predicts the noise."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 700


def time_embedding(t, width=32):
    frequencies = paddle.exp(-9.21 * paddle.arange(width // 2, dtype="float32") / (width // 2))
    angles = t.astype("float32")[:, None] * frequencies[None]
    return paddle.concat([angles.sin(), angles.cos()], -1)


class Block(nn.Layer):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, n), nn.Silu(), nn.Conv2D(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time = nn.Linear(64, outputs)
        self.skip = nn.Conv2D(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, t):
        return self.second(self.first(x) + self.time(F.silu(t))[:, :, None, None]) + self.skip(x)


class Attention(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.qkv, self.out = nn.Conv2D(width, 3 * width, 1), nn.Conv2D(width, width, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).flatten(2).chunk(3, 1)
        weights = F.softmax(paddle.einsum("bci,bcj->bij", q, k) * x.shape[1] ** -0.5)
        return x + self.out(paddle.einsum("bij,bcj->bci", weights, v).reshape(x.shape))


class UNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(32, 64), nn.Silu(), nn.Linear(64, 64))
        self.stem, self.down = nn.Conv2D(3, 16, 3, padding=1), nn.Conv2D(16, 16, 3, 2, 1)
        self.encode, self.middle, self.decode = Block(16, 16), Block(16, 32), Block(48, 16)
        self.attention = Attention(32)
        self.out = nn.Sequential(nn.GroupNorm(4, 16), nn.Silu(), nn.Conv2D(16, 3, 3, padding=1))

    def forward(self, x, t):
        t = self.time(time_embedding(t))
        skip = self.encode(self.stem(x), t)
        x = F.interpolate(self.attention(self.middle(self.down(skip), t)), scale_factor=2)
        return self.out(self.decode(paddle.concat([x, skip], 1), t))


model = UNet()
optimizer = paddle.optimizer.AdamW(
    2e-4, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
)
alpha_bars = paddle.cumprod(1 - paddle.linspace(1e-4, 0.02, 1000), 0)


def batch(number):
    return (paddle.to_tensor(2 * rng.random((8, 3, 16, 16), "float32") - 1),)


def step(images):
    t, noise = paddle.randint(0, 1000, [images.shape[0]]), paddle.randn(images.shape)
    alpha_bar = paddle.gather(alpha_bars, t).reshape([-1, 1, 1, 1])
    loss = F.mse_loss(model(alpha_bar.sqrt() * images + (1 - alpha_bar).sqrt() * noise, t), noise)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
