"""Fits a 1-d Poisson problem with L-BFGS and a line search, as most PINN runs end."""

import sys

import paddle
from paddle import nn

paddle.seed(0)
STEPS = 650


model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = paddle.optimizer.LBFGS(
    max_iter=5, history_size=50, line_search_fn="strong_wolfe", parameters=model.parameters()
)
points, ends = paddle.linspace(-1, 1, 256).unsqueeze(1), paddle.to_tensor([[-1.0], [1.0]])


def batch(number):
    return ()


def closure():
    x = points.detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(model(x), x, create_graph=True)
    (curvature,) = paddle.grad(slope, x, create_graph=True)
    loss = (curvature + 100 * paddle.sin(10 * x)).square().mean() + model(ends).square().mean()
    optimizer.clear_grad()
    loss.backward()
    return loss


def step():
    return optimizer.step(closure)


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
