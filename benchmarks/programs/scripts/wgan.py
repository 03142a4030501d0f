"""A convolutional WGAN-GP: three updates of the critic, then one of the generator."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 800


class Critic(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2D(1, 16, 4, 2, 1), nn.Conv2D(16, 32, 4, 2, 1)
        self.head = nn.Linear(512, 1)

    def forward(self, x):
        x = F.leaky_relu(self.second(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return self.head(x.reshape([x.shape[0], -1]))


generator = nn.Sequential(
    nn.Linear(32, 512),
    nn.Unflatten(1, [32, 4, 4]),
    nn.BatchNorm2D(32),
    nn.ReLU(),
    nn.Conv2DTranspose(32, 16, 4, 2, 1),
    nn.BatchNorm2D(16),
    nn.ReLU(),
    nn.Conv2DTranspose(16, 1, 4, 2, 1),
    nn.Tanh(),
)
critic = Critic()
generator_optimizer, critic_optimizer = (
    paddle.optimizer.Adam(1e-4, 0.5, 0.9, parameters=m.parameters()) for m in (generator, critic)
)


def batch(number):
    return [paddle.to_tensor(v) for v in np.tanh(rng.standard_normal((3, 16, 1, 16, 16), "f"))]


def gradient_penalty(real, fake):
    share = paddle.rand([real.shape[0], 1, 1, 1])
    mixed = share * real + (1 - share) * fake
    mixed.stop_gradient = False
    gradient = paddle.grad(critic(mixed), mixed, create_graph=True)[0].flatten(1)
    return ((paddle.sqrt((gradient**2).sum(1) + 1e-12) - 1) ** 2).mean()


def step(*reals):
    for real in reals:
        with paddle.no_grad():
            fake = generator(paddle.randn([real.shape[0], 32]))
        loss = critic(fake).mean() - critic(real).mean() + 10 * gradient_penalty(real, fake)
        critic_optimizer.clear_grad()
        loss.backward()
        critic_optimizer.step()
    generator_loss = -critic(generator(paddle.randn([real.shape[0], 32]))).mean()
    generator_optimizer.clear_grad()
    generator_loss.backward()
    generator_optimizer.step()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
