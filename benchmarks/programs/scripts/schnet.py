"""Trains a SchNet force field on energies and forces, with neighbours inside a cut-off."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 750
MOLECULES, ATOMS, WIDTH, CUTOFF = 8, 18, 48, 3.0


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Silu(), nn.Linear(WIDTH, outputs))


def neighbours(positions):
    distances = paddle.linalg.norm(positions.unsqueeze(2) - positions.unsqueeze(1), axis=-1)
    molecule, i, j = paddle.nonzero((distances < CUTOFF) & (distances > 0)).unbind(1)
    return molecule * ATOMS + i, molecule * ATOMS + j


class Interaction(nn.Layer):
    def __init__(self):
        super().__init__()
        self.filter, self.update = mlp(20, WIDTH), mlp(WIDTH, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH, bias_attr=False)

    def forward(self, h, i, j, basis, envelope):
        messages = paddle.gather(self.project(h), j) * self.filter(basis) * envelope
        return h + self.update(paddle.index_add(paddle.zeros_like(h), i, 0, messages))


class SchNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(10, WIDTH), mlp(WIDTH, 1)
        self.interactions = nn.LayerList([Interaction() for _ in range(3)])
        self.register_buffer("centres", paddle.linspace(0, CUTOFF, 20))

    def forward(self, species, positions):
        i, j = neighbours(positions.detach())
        h, xyz = self.embedding(species.flatten()), positions.reshape([-1, 3])
        r = ((paddle.gather(xyz, i) - paddle.gather(xyz, j)) ** 2).sum(1, keepdim=True).sqrt()
        basis = paddle.exp(-20 * (r - self.centres) ** 2)
        envelope = 0.5 * (paddle.cos(r * (np.pi / CUTOFF)) + 1)
        for interaction in self.interactions:
            h = interaction(h, i, j, basis, envelope)
        return self.readout(h).reshape([-1, ATOMS]).sum(1)


model = SchNet()
optimizer = paddle.optimizer.Adam(5e-4, parameters=model.parameters())
lattice = 1.5 * np.indices((3, 3, 2), "float32").reshape(3, -1).T


def batch(number):
    shifts = 0.2 * rng.standard_normal((MOLECULES, ATOMS, 3), "float32")
    species = rng.choice([1, 6, 7, 8], (MOLECULES, ATOMS))
    arrays = species, lattice + shifts, 0.5 * np.square(shifts).sum((1, 2)), -shifts
    return [paddle.to_tensor(v) for v in arrays]


def step(species, positions, energies, forces):
    positions.stop_gradient = False
    energy = model(species, positions)
    force = -paddle.grad(energy.sum(), positions, create_graph=True)[0]
    loss = 0.05 * F.mse_loss(energy, energies) + 0.95 * F.mse_loss(force, forces)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
