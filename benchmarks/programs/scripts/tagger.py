"""Trains a BiLSTM-CRF tagger on padded sentences whose length changes."""

import sys

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1400
WORDS, TAGS = 3000, 9


class CRF(nn.Layer):
    def __init__(self):
        super().__init__()
        self.transitions, self.start, self.stop = (
            self.create_parameter(shape, default_initializer=nn.initializer.Uniform(-0.1, 0.1))
            for shape in ([TAGS, TAGS], [TAGS], [TAGS])
        )

    def log_partition(self, emissions, mask):
        alpha = self.start + emissions[:, 0]
        for t in range(1, emissions.shape[1]):
            scores = alpha.unsqueeze(2) + self.transitions + emissions[:, t].unsqueeze(1)
            alpha = paddle.where(mask[:, t : t + 1], paddle.logsumexp(scores, 1), alpha)
        return paddle.logsumexp(alpha + self.stop, 1)

    def gold_score(self, emissions, tags, mask, lengths):
        emitted = paddle.take_along_axis(emissions, tags.unsqueeze(2), 2).squeeze(2)
        moved = paddle.gather_nd(self.transitions, paddle.stack([tags[:, :-1], tags[:, 1:]], -1))
        last = paddle.take_along_axis(tags, (lengths - 1).unsqueeze(1), 1).squeeze(1)
        ends = paddle.gather(self.start, tags[:, 0]) + paddle.gather(self.stop, last)
        return (emitted * mask).sum(1) + (moved * mask[:, 1:]).sum(1) + ends

    def forward(self, emissions, tags, lengths):
        mask = paddle.arange(tags.shape[1]).unsqueeze(0) < lengths.unsqueeze(1)
        gold = self.gold_score(emissions, tags, mask.astype("float32"), lengths)
        return (self.log_partition(emissions, mask) - gold).mean()


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(WORDS, 64, padding_idx=0), nn.Dropout(0.3)
        self.lstm = nn.LSTM(64, 64, direction="bidirect")
        self.emit, self.crf = nn.Linear(128, TAGS), CRF()

    def forward(self, words, tags, lengths):
        hidden, _ = self.lstm(self.dropout(self.embedding(words)), sequence_length=lengths)
        return self.crf(self.emit(hidden), tags, lengths)


model = Tagger()
optimizer = paddle.optimizer.Adam(
    1e-3, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(5.0)
)


def batch(number):
    lengths = rng.integers(5, rng.integers(15, 41), 16)
    words = rng.integers(1, WORDS, (16, lengths.max()))
    words *= np.arange(lengths.max()) < lengths[:, None]
    return [paddle.to_tensor(v) for v in (words, words % TAGS, lengths)]


def step(words, tags, lengths):
    loss = model(words, tags, lengths)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
