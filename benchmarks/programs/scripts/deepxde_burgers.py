"""Solves Burgers' equation with DeepXDE, as its own example does."""

import os
import sys

import numpy as np

os.environ["DDE_BACKEND"] = "paddle"
import deepxde as dde

dde.config.set_random_seed(0)
STEPS = 1000


def residual(x, u):
    u_x, u_t = dde.grad.jacobian(u, x, i=0, j=0), dde.grad.jacobian(u, x, i=0, j=1)
    return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)


domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
conditions = [
    dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on_boundary: on_boundary),
    dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, 0:1]), lambda _, on_initial: on_initial),
]
data = dde.data.TimePDE(domain, residual, conditions, 2540, num_boundary=80, num_initial=160)
model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
model.compile("adam", lr=1e-3)


def batch(number):
    return data.train_next_batch()


def step(inputs, targets, auxiliary):
    """DeepXDE's step keeps its loss to itself, so this returns a figure of the weights."""
    model.train_step(inputs, targets, auxiliary)
    return model.net.linears[-1].bias.detach().abs().sum()


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
