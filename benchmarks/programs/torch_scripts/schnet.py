"""Trains a SchNet force field on energies and forces, with neighbours inside a cut-off."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
MOLECULES, ATOMS, WIDTH, CUTOFF = 8, 18, 48, 3.0


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs))


def neighbours(positions):
    distances = (positions.unsqueeze(2) - positions.unsqueeze(1)).norm(dim=-1)
    molecule, i, j = torch.nonzero((distances < CUTOFF) & (distances > 0), as_tuple=True)
    return molecule * ATOMS + i, molecule * ATOMS + j


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.update = mlp(20, WIDTH), mlp(WIDTH, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, h, i, j, basis, envelope):
        messages = self.project(h).index_select(0, j) * self.filter(basis) * envelope
        return h + self.update(torch.zeros_like(h).index_add_(0, i, messages))


class SchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(10, WIDTH), mlp(WIDTH, 1)
        self.interactions = nn.ModuleList([Interaction() for _ in range(3)])
        self.register_buffer("centres", torch.linspace(0, CUTOFF, 20))

    def forward(self, species, positions):
        i, j = neighbours(positions.detach())
        h, xyz = self.embedding(species.flatten()), positions.reshape(-1, 3)
        r = (xyz.index_select(0, i) - xyz.index_select(0, j)).norm(dim=1, keepdim=True)
        basis = torch.exp(-20 * (r - self.centres) ** 2)
        envelope = 0.5 * (torch.cos(r * (np.pi / CUTOFF)) + 1)
        for interaction in self.interactions:
            h = interaction(h, i, j, basis, envelope)
        return self.readout(h).view(-1, ATOMS).sum(1)


model = SchNet()
optimizer = torch.optim.Adam(model.parameters(), 5e-4, fused=True)
lattice = 1.5 * np.indices((3, 3, 2), "float32").reshape(3, -1).T


def batch(number):
    shifts = 0.2 * rng.standard_normal((MOLECULES, ATOMS, 3), "float32")
    species = rng.choice([1, 6, 7, 8], (MOLECULES, ATOMS))
    arrays = species, lattice + shifts, 0.5 * np.square(shifts).sum((1, 2)), -shifts
    return [torch.from_numpy(v) for v in arrays]


@torch.compiler.disable  # A compiled graph cannot be differentiated twice.
def predict(species, positions):
    energy = model(species, positions.requires_grad_())
    return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def step(species, positions, energies, forces):
    energy, force = predict(species, positions)
    loss = 0.05 * F.mse_loss(energy, energies) + 0.95 * F.mse_loss(force, forces)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
