"""MoCo: contrastive learning with a momentum encoder and a queue of negatives."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1200
QUEUE = 2048


def encoder():
    parts = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        convolution = nn.Conv2D(inputs, outputs, 3, 2, 1, bias_attr=False)
        parts += convolution, nn.BatchNorm2D(outputs), nn.ReLU()
    head = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2D(1), nn.Flatten(), *head)


class MoCo(nn.Layer):
    def __init__(self):
        super().__init__()
        self.query, self.key = encoder(), encoder()
        self.key.set_state_dict(self.query.state_dict())
        for parameter in self.key.parameters():
            parameter.stop_gradient = True
        self.register_buffer("queue", F.normalize(paddle.randn([64, QUEUE]), axis=0))
        self.register_buffer("pointer", paddle.zeros([1], "int64"))

    @paddle.no_grad()
    def update_key_encoder(self):
        for q, k in zip(self.query.parameters(), self.key.parameters()):
            if not q.stop_gradient:
                paddle.assign(0.99 * k + 0.01 * q, k)

    @paddle.no_grad()
    def enqueue(self, keys):
        start = int(self.pointer[0])
        self.queue[:, start : start + keys.shape[0]] = keys.t()
        self.pointer[0] = (start + keys.shape[0]) % QUEUE

    def forward(self, first, second):
        q = F.normalize(self.query(first), axis=1)
        with paddle.no_grad():
            self.update_key_encoder()
            k = F.normalize(self.key(second), axis=1)
        positive = (q * k).sum(1, keepdim=True)
        negative = paddle.matmul(q, self.queue.clone().detach())
        self.enqueue(k)
        return paddle.concat([positive, negative], 1) / 0.2


model = MoCo()
optimizer = paddle.optimizer.Momentum(0.03, 0.9, model.query.parameters(), weight_decay=1e-4)


def batch(number):
    images = rng.standard_normal((32, 3, 36, 36), "float32")
    corners = rng.integers(0, 5, (2, 2))
    return [paddle.to_tensor(images[..., y : y + 32, x : x + 32].copy()) for y, x in corners]


def step(first, second):
    logits = model(first, second)
    loss = F.cross_entropy(logits, paddle.zeros([logits.shape[0]], "int64"))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
