"""A convolutional WGAN-GP: three updates of the critic, then one of the generator."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.head = nn.Linear(512, 1)

    def forward(self, x):
        x = F.leaky_relu(self.second(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return self.head(x.reshape(x.shape[0], -1))


generator = nn.Sequential(
    nn.Linear(32, 512),
    nn.Unflatten(1, [32, 4, 4]),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.ConvTranspose2d(32, 16, 4, 2, 1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
)
critic = Critic()
generator_optimizer, critic_optimizer = (
    torch.optim.Adam(m.parameters(), 1e-4, (0.5, 0.9), fused=True) for m in (generator, critic)
)


def batch(number):
    return [torch.from_numpy(v) for v in np.tanh(rng.standard_normal((3, 16, 1, 16, 16), "f"))]


@torch.compiler.disable  # A compiled graph cannot be differentiated twice.
def gradient_penalty(real, fake):
    mixed = fake.lerp(real, torch.rand(real.shape[0], 1, 1, 1)).requires_grad_()
    gradient = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)[0].flatten(1)
    return ((gradient.norm(dim=1) - 1) ** 2).mean()


def step(*reals):
    for real in reals:
        with torch.no_grad():
            fake = generator(torch.randn(real.shape[0], 32))
        loss = critic(fake).mean() - critic(real).mean() + 10 * gradient_penalty(real, fake)
        critic_optimizer.zero_grad()
        loss.backward()
        critic_optimizer.step()
    generator_loss = -critic(generator(torch.randn(real.shape[0], 32))).mean()
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    return loss.detach()
