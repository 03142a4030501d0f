"""Solves Burgers' equation with DeepXDE's `Model.train`, as its own example does."""

import os
import sys

import numpy as np

os.environ["DDE_BACKEND"] = "paddle"
import deepxde as dde

STEPS = max(int(4000 * float(sys.argv[1])), 1)  # The argument is a share of the full run.
dde.config.set_random_seed(0)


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
history, _ = model.train(iterations=STEPS, display_every=500)
print([float(sum(losses)) for losses in history.loss_train])
