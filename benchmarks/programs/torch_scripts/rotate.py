"""Trains RotatE knowledge-graph embeddings with self-adversarial negative sampling."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
ENTITIES, RELATIONS, WIDTH, MARGIN = 5000, 50, 64, 9.0
RANGE = (MARGIN + 2) / WIDTH


class RotatE(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(ENTITIES, 2 * WIDTH)
        self.relations = nn.Embedding(RELATIONS, WIDTH)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -RANGE, RANGE)

    def forward(self, known, relation, candidates, mode):
        real, imaginary = self.entities(known).unsqueeze(1).chunk(2, -1)
        other_real, other_imaginary = self.entities(candidates).chunk(2, -1)
        phase = self.relations(relation).unsqueeze(1) * (np.pi / RANGE)
        cos, sin = torch.cos(phase), torch.sin(-phase if mode == "head" else phase)
        x = real * cos - imaginary * sin - other_real
        y = real * sin + imaginary * cos - other_imaginary
        return MARGIN - torch.sqrt(x**2 + y**2 + 1e-12).sum(-1)


model = RotatE()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
graph = rng.integers(0, (ENTITIES, RELATIONS, ENTITIES), (50000, 3))
degrees = np.bincount(graph[:, ::2].ravel(), minlength=ENTITIES)


def batch(number):
    triples = graph[rng.integers(0, len(graph), 128)]
    weights = (degrees[triples[:, ::2]].sum(1) ** -0.5).astype("float32")
    arrays = triples, rng.integers(0, ENTITIES, (128, 32)), weights
    return *map(torch.from_numpy, arrays), "head" if number % 2 else "tail"


def step(triples, negatives, weights, mode):
    head, relation, tail = triples.unbind(1)
    positive = F.logsigmoid(model(head, relation, tail.unsqueeze(1), "tail")).squeeze(1)
    scores = model(tail if mode == "head" else head, relation, negatives, mode)
    negative = (scores.detach().softmax(1) * F.logsigmoid(-scores)).sum(1)
    loss = -(weights * (positive + negative)).sum() / (2 * weights.sum())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
