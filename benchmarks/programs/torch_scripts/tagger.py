"""Trains a BiLSTM-CRF tagger on padded sentences whose length changes."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
WORDS, TAGS = 3000, 9


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions, self.start, self.stop = (
            nn.Parameter(torch.empty(shape).uniform_(-0.1, 0.1))
            for shape in ([TAGS, TAGS], [TAGS], [TAGS])
        )

    def log_partition(self, emissions, mask):
        emissions = emissions.unbind(1)
        alpha = self.start + emissions[0]
        for t in range(1, len(emissions)):
            scores = alpha.unsqueeze(2) + self.transitions + emissions[t].unsqueeze(1)
            alpha = torch.where(mask[:, t : t + 1], scores.logsumexp(1), alpha)
        return (alpha + self.stop).logsumexp(1)

    def gold_score(self, emissions, tags, mask, lengths):
        emitted = emissions.gather(2, tags.unsqueeze(2)).squeeze(2)
        moved = self.transitions[tags[:, :-1], tags[:, 1:]]
        last = tags.gather(1, (lengths - 1).unsqueeze(1)).squeeze(1)
        ends = self.start[tags[:, 0]] + self.stop[last]
        return (emitted * mask).sum(1) + (moved * mask[:, 1:]).sum(1) + ends

    def forward(self, emissions, tags, lengths):
        mask = torch.arange(tags.shape[1]) < lengths.unsqueeze(1)
        gold = self.gold_score(emissions, tags, mask.float(), lengths)
        return (self.log_partition(emissions, mask) - gold).mean()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(WORDS, 64, padding_idx=0), nn.Dropout(0.3)
        self.lstm = nn.LSTM(64, 64, bidirectional=True)
        self.emit, self.crf = nn.Linear(128, TAGS), CRF()

    def forward(self, words, tags, lengths):
        x = self.dropout(self.embedding(words))
        x = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        hidden, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(x)[0], batch_first=True)
        return self.crf(self.emit(hidden), tags, lengths)


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def batch(number):
    lengths = rng.integers(5, rng.integers(15, 41), 16)
    words = rng.integers(1, WORDS, (16, lengths.max()))
    words *= np.arange(lengths.max()) < lengths[:, None]
    return [torch.from_numpy(v) for v in (words, words % TAGS, lengths)]


def step(words, tags, lengths):
    loss = model(words, tags, lengths)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
