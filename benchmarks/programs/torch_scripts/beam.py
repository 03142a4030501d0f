"""Beam search with an encoder-decoder transformer on spectrograms. Each step decodes one clip."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
WIDTH, HEADS, WORDS, BEAMS = 96, 4, 500, 4


def heads(x, parts):
    return x.unflatten(2, (parts, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.q, self.kv, self.own, self.cross = (
            nn.Linear(WIDTH, n * WIDTH) for n in (3, 1, 2, 1, 1)
        )
        self.feed = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.first, self.second, self.third = (nn.LayerNorm(WIDTH) for _ in range(3))

    def forward(self, x, past, memory):
        q, k, v = heads(self.qkv(x), 3)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = self.first(x + self.own(attend(q, k, v)))
        x = self.second(x + self.cross(attend(*heads(self.q(x), 1), *memory)))
        return self.third(x + self.feed(x)), (k, v)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(65, WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(WIDTH, WIDTH, 3, 2, 1),
            nn.GELU(),
        )
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.encoder, self.decoder = (
            nn.TransformerEncoder(layer, 2),
            nn.ModuleList(DecoderLayer() for _ in range(2)),
        )
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)


model, window = Listener().eval(), torch.ones(128)


def batch(number):
    return torch.from_numpy(rng.standard_normal((1, 64 * rng.integers(60, 100)), "float32")), int(
        rng.integers(8, 16)
    )


def advance(tokens, scores, place, cache, memories):
    x, grown = model.words(tokens[:, -1:]) + place, []
    for layer, past, memory in zip(model.decoder, cache, memories):
        x, past = layer(x, past, memory)
        grown.append(past)
    scores, best = (scores[:, None] + F.log_softmax(model.head(x[:, 0]), -1)).flatten().topk(BEAMS)
    parents, words = best // WORDS, best % WORDS
    tokens = torch.cat([tokens.index_select(0, parents), words[:, None]], 1)
    return (
        tokens,
        scores,
        [(k.index_select(0, parents), v.index_select(0, parents)) for k, v in grown],
    )


@torch.no_grad()
def step(wave, length):
    spectrum = (
        torch.stft(wave, 128, 64, window=window, return_complex=True).abs().square() + 1e-6
    ).log()
    memory = model.encoder(model.front(spectrum).transpose(1, 2)).repeat(BEAMS, 1, 1)
    memories, cache = [heads(layer.kv(memory), 2) for layer in model.decoder], [None, None]
    tokens, scores = (
        torch.zeros(BEAMS, 1, dtype=torch.int64),
        torch.tensor([0.0] + [-1e9] * (BEAMS - 1)),
    )
    for place in range(length):
        tokens, scores, cache = advance(tokens, scores, model.places.weight[place], cache, memories)
        if (tokens[:, -1] == 1).all():
            break
    return scores[0]
