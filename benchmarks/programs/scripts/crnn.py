"""Trains a CRNN with CTC loss on lines whose width changes."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1600


class CRNN(nn.Layer):
    def __init__(self):
        super().__init__()
        parts = []
        for inputs, outputs, stride in (1, 16, 2), (16, 32, 2), (32, 48, (2, 1)), (48, 64, (4, 1)):
            parts += (
                nn.Conv2D(inputs, outputs, 3, stride, 1),
                nn.BatchNorm2D(outputs),
                nn.Hardswish(),
            )
        self.features = nn.Sequential(*parts)
        self.sequence, self.head = nn.LSTM(64, 48, 2, direction="bidirect"), nn.Linear(96, 97)

    def forward(self, x):
        return self.head(self.sequence(self.features(x).squeeze(2).transpose([0, 2, 1]))[0])


model = CRNN()
optimizer = paddle.optimizer.Adam(
    1e-3, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(5.0)
)


def batch(number):
    x = rng.standard_normal((8, 1, 32, 8 * rng.integers(10, 16)), "float32")
    return [
        paddle.to_tensor(v)
        for v in (x, rng.integers(1, 97, (8, 8), "int32"), rng.integers(3, 9, 8))
    ]


def step(x, labels, lengths):
    logits = model(x).transpose([1, 0, 2])
    loss = F.ctc_loss(logits, labels, paddle.full([8], logits.shape[0], "int64"), lengths)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
