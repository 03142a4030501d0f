"""Trains RotatE knowledge-graph embeddings with self-adversarial negative sampling."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 750
ENTITIES, RELATIONS, WIDTH, MARGIN = 5000, 50, 64, 9.0
RANGE = (MARGIN + 2) / WIDTH


class RotatE(nn.Layer):
    def __init__(self):
        super().__init__()
        uniform = nn.initializer.Uniform(-RANGE, RANGE)
        self.entities = nn.Embedding(ENTITIES, 2 * WIDTH, weight_attr=uniform)
        self.relations = nn.Embedding(RELATIONS, WIDTH, weight_attr=uniform)

    def forward(self, known, relation, candidates, mode):
        real, imaginary = paddle.chunk(self.entities(known).unsqueeze(1), 2, -1)
        other_real, other_imaginary = paddle.chunk(self.entities(candidates), 2, -1)
        phase = self.relations(relation).unsqueeze(1) * (np.pi / RANGE)
        cos, sin = paddle.cos(phase), paddle.sin(-phase if mode == "head" else phase)
        x = real * cos - imaginary * sin - other_real
        y = real * sin + imaginary * cos - other_imaginary
        return MARGIN - paddle.sqrt(x**2 + y**2 + 1e-12).sum(-1)


model = RotatE()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
graph = rng.integers(0, (ENTITIES, RELATIONS, ENTITIES), (50000, 3))
degrees = np.bincount(graph[:, ::2].ravel(), minlength=ENTITIES)


def batch(number):
    triples = graph[rng.integers(0, len(graph), 128)]
    weights = (degrees[triples[:, ::2]].sum(1) ** -0.5).astype("float32")
    arrays = triples, rng.integers(0, ENTITIES, (128, 32)), weights
    return *map(paddle.to_tensor, arrays), "head" if number % 2 else "tail"


def step(triples, negatives, weights, mode):
    head, relation, tail = triples[:, 0], triples[:, 1], triples[:, 2]
    positive = F.log_sigmoid(model(head, relation, tail.unsqueeze(1), "tail")).squeeze(1)
    scores = model(tail if mode == "head" else head, relation, negatives, mode)
    negative = (F.softmax(scores, 1).detach() * F.log_sigmoid(-scores)).sum(1)
    loss = -(weights * (positive + negative)).sum() / (2 * weights.sum())
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
