"""MoCo: contrastive learning with a momentum encoder and a queue of negatives."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
QUEUE = 2048


def encoder():
    parts = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        parts += nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    head = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = encoder(), encoder().requires_grad_(False)
        self.key.load_state_dict(self.query.state_dict())
        self.register_buffer("queue", F.normalize(torch.randn(64, QUEUE), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    @torch.no_grad()
    def update_key_encoder(self):
        torch._foreach_lerp_(list(self.key.parameters()), list(self.query.parameters()), 0.01)

    @torch.no_grad()
    def enqueue(self, keys):
        start = int(self.pointer)
        self.queue[:, start : start + keys.shape[0]] = keys.T
        self.pointer[0] = (start + keys.shape[0]) % QUEUE

    def forward(self, first, second):
        q = F.normalize(self.query(first), dim=1)
        with torch.no_grad():
            self.update_key_encoder()
            k = F.normalize(self.key(second), dim=1)
        return torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue], 1) / 0.2, k


model = MoCo()
optimizer = torch.optim.SGD(model.query.parameters(), 0.03, 0.9, weight_decay=1e-4, fused=True)


def batch(number):
    images = rng.standard_normal((32, 3, 36, 36), "float32")
    corners = rng.integers(0, 5, (2, 2))
    return [torch.from_numpy(images[..., y : y + 32, x : x + 32].copy()) for y, x in corners]


def step(first, second):
    logits, keys = model(first, second)
    loss = F.cross_entropy(logits, torch.zeros(logits.shape[0], dtype=torch.long))
    loss.backward()
    model.enqueue(keys)  # After backward, so that the queue needs no copy.
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
