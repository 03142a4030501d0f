"""Fits a 1-d Poisson problem with L-BFGS and a line search, as most PINN runs end."""

import torch
from torch import nn

torch.manual_seed(0)


model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.LBFGS(
    model.parameters(), max_iter=5, history_size=50, line_search_fn="strong_wolfe"
)
points, ends = torch.linspace(-1, 1, 256).unsqueeze(1), torch.tensor([[-1.0], [1.0]])
for layer in model[::2]:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)


def batch(number):
    return ()


@torch.compiler.disable  # A compiled graph cannot be differentiated twice.
def closure():
    x = points.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    loss = (curvature + 100 * torch.sin(10 * x)).square().mean() + model(ends).square().mean()
    optimizer.zero_grad()
    loss.backward()
    return loss.detach()


def step():
    return optimizer.step(closure)
