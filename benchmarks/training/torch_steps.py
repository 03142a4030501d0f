"""The steps of paddle_steps.py in PyTorch, with its fused optimizers."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn, optim


def training(jit, loss_of, updater, clipped=(), schedule=None):
    """Builds a training step in which `jit` compiles the loss, and the optimizer runs eagerly."""
    compiled = jit(loss_of)

    def step():
        (loss := compiled()).backward()
        if clipped:
            nn.utils.clip_grad_norm_(clipped, 1.0)
        updater.step()
        updater.zero_grad()
        if schedule:
            schedule.step()
        return loss

    return step


def dense(activation, widths):
    pairs = ((nn.Linear(*sizes), activation()) for sizes in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


def regression(jit, model, updater, batch):
    x, y = torch.randn(batch, model[0].in_features), torch.rand(batch, model[-1].out_features)
    return training(jit, lambda: F.mse_loss(model(x), y), updater)


def tiny_step(jit):
    model = dense(nn.Tanh, (16, 32, 1))
    return regression(jit, model, optim.SGD(model.parameters(), 0.01, 0.9, fused=True), 32)


def mlp_step(jit):
    model = dense(nn.ReLU, (784, 256, 256, 10))
    return regression(jit, model, optim.Adam(model.parameters(), fused=True), 64)


def pinn_step(jit):
    """A step for Burgers' equation. torch.compile cannot compile its gradients of gradients."""
    model, points = dense(nn.Tanh, (2, 64, 64, 64, 1)), torch.rand(1024, 2)

    def residual():
        u = model(x := points.detach().requires_grad_())
        slope = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
        curvature = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0][:, 0]
        return (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * curvature - 1).square().mean()

    return training(lambda function: function, residual, optim.Adam(model.parameters(), fused=True))


def finetune_step(jit):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.1, "gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model, head = nn.Sequential(nn.Embedding(30000, 256), body), nn.Linear(256, 2)
    ids, labels = torch.randint(0, 30000, [8, 48]), torch.arange(8) % 2
    weights = [*model.parameters(), *head.parameters()]
    updater = optim.AdamW(weights, 1e-4, fused=True)
    schedule = optim.lr_scheduler.PolynomialLR(updater, 10_000)
    loss_of = lambda: F.cross_entropy(head(model(ids)[:, 0]), labels)
    return training(jit, loss_of, updater, weights, schedule)
