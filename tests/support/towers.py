"""A deep model of equal blocks."""

from paddle import nn


class Residual(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8), nn.Hardswish())

    def forward(self, x):
        return x + self.body(x) / 16


def tower(depth=120):
    return nn.Sequential(*(Residual() for _ in range(depth)))
