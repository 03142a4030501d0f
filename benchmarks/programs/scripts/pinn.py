"""A PINN for steady Navier-Stokes, written as the PINN libraries write it.

One result is split into u, v and p, derivatives are kept in a cache that is replaced after each
pass, and each term is logged with item().
"""

import sys

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1200


class Derivatives:
    def __init__(self):
        self.known = {}

    def __call__(self, field, points, axis):
        if (field, points) not in self.known:
            self.known[field, points] = paddle.grad(field, points, create_graph=True)[0]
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
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
d, log = Derivatives(), {}


def batch(number):
    return (rng.random((500, 2), "float32"),)


def step(array):
    x = paddle.to_tensor(array, stop_gradient=False)
    u, v, p = paddle.split(model(x), 3, axis=1)
    terms = {"mass": d(u, x, 0) + d(v, x, 1), "lid": u - x[:, 1:2]}
    for axis, (name, w) in enumerate((("along", u), ("across", v))):
        friction = d(d(w, x, 0), x, 0) + d(d(w, x, 1), x, 1)
        terms[name] = u * d(w, x, 0) + v * d(w, x, 1) + d(p, x, axis) - 0.01 * friction
    d.forget()
    terms = {name: term.square().mean() for name, term in terms.items()}
    log.update({name: term.item() for name, term in terms.items()})
    loss = sum(terms.values())
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
