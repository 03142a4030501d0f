"""A PINN for steady Navier-Stokes, with a cache of derivatives and each term logged with item()."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Derivatives:
    def __init__(self):
        self.known = {}

    def __call__(self, field, points, axis):
        if (field, points) not in self.known:
            self.known[field, points] = torch.autograd.grad(
                field, points, torch.ones_like(field), create_graph=True
            )[0]
        return self.known[field, points][:, axis : axis + 1]

    def forget(self):
        self.known = {}


model = nn.Sequential(
    nn.Linear(2, 40),
    nn.Tanh(),
    nn.Linear(40, 40),
    nn.Tanh(),
    nn.Linear(40, 40),
    nn.Tanh(),
    nn.Linear(40, 3),
)
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
d, log = Derivatives(), {}


def batch(number):
    return (rng.random((500, 2), "float32"),)


@torch.compiler.disable  # A compiled graph cannot be differentiated twice.
def residuals(array):
    x = torch.from_numpy(array).requires_grad_()
    u, v, p = model(x).split(1, 1)
    terms = {"mass": d(u, x, 0) + d(v, x, 1), "lid": u - x[:, 1:2]}
    for axis, (name, w) in enumerate((("along", u), ("across", v))):
        friction = d(d(w, x, 0), x, 0) + d(d(w, x, 1), x, 1)
        terms[name] = u * d(w, x, 0) + v * d(w, x, 1) + d(p, x, axis) - 0.01 * friction
    d.forget()
    return terms


def step(array):
    terms = {name: term.square().mean() for name, term in residuals(array).items()}
    log.update({name: term.item() for name, term in terms.items()})
    loss = sum(terms.values())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
