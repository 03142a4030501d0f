"""Trains a CRNN with CTC loss on lines whose width changes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        parts = []
        for inputs, outputs, stride in (1, 16, 2), (16, 32, 2), (32, 48, (2, 1)), (48, 64, (4, 1)):
            parts += (
                nn.Conv2d(inputs, outputs, 3, stride, 1),
                nn.BatchNorm2d(outputs),
                nn.Hardswish(),
            )
        self.features = nn.Sequential(*parts)
        self.sequence, self.head = nn.LSTM(64, 48, 2, bidirectional=True), nn.Linear(96, 97)

    def forward(self, x):
        return self.head(self.sequence(self.features(x).squeeze(2).permute(2, 0, 1))[0])


model = CRNN()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def batch(number):
    x = rng.standard_normal((8, 1, 32, 8 * rng.integers(10, 16)), "float32")
    return [
        torch.from_numpy(v)
        for v in (x, rng.integers(1, 97, (8, 8), "int32"), rng.integers(3, 9, 8))
    ]


def step(x, labels, lengths):
    logits = model(x)
    loss = F.ctc_loss(logits.log_softmax(2), labels, torch.full([8], logits.shape[0]), lengths)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
