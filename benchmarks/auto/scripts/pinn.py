"""Solves Burgers' equation with a physics-informed network."""

import math
import sys

import paddle
from paddle import nn

STEPS = int(1500 * float(sys.argv[1]))  # The argument is a share of the full run.
paddle.seed(0)
hidden = [part for _ in range(3) for part in (nn.Linear(64, 64), nn.Tanh())]
net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))
optimizer = paddle.optimizer.Adam(1e-3, parameters=net.parameters())

losses = []
for _ in range(STEPS):
    x, t = paddle.uniform([2000, 1]), paddle.rand([2000, 1])
    x.stop_gradient = t.stop_gradient = False
    u = net(paddle.concat([x, t], 1))
    u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
    (u_xx,) = paddle.grad(u_x, x, create_graph=True)
    residual = u_t + u * u_x - 0.01 / math.pi * u_xx

    start = paddle.uniform([200, 1])
    initial = net(paddle.concat([start, paddle.zeros([200, 1])], 1)) + paddle.sin(math.pi * start)
    edge = net(paddle.concat([paddle.sign(start), paddle.rand([200, 1])], 1))
    loss = residual.square().mean() + initial.square().mean() + edge.square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
print([sum(losses[k::4]) / len(losses[k::4]) for k in range(4)])
