"""Beam search with an encoder-decoder transformer on spectrograms. Each step decodes one clip."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 700


WIDTH, WORDS, BEAMS = 96, 500, 4


class Listener(nn.Layer):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1D(65, WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv1D(WIDTH, WIDTH, 3, 2, 1),
            nn.GELU(),
        )
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu"), 2
        )
        self.decoder = nn.TransformerDecoder(
            nn.TransformerDecoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu"), 2
        )
        self.words, self.places, self.head = (
            nn.Embedding(WORDS, WIDTH),
            nn.Embedding(64, WIDTH),
            nn.Linear(WIDTH, WORDS),
        )


model = Listener()
model.eval()


def batch(number):
    return paddle.to_tensor(rng.standard_normal((1, 64 * rng.integers(60, 100)), "float32")), int(
        rng.integers(8, 16)
    )


@paddle.no_grad()
def step(wave, length):
    spectrum = (paddle.signal.stft(wave, 128, 64).abs().square() + 1e-6).log()
    memory = model.encoder(model.front(spectrum).transpose([0, 2, 1])).tile([BEAMS, 1, 1])
    cache, tokens = model.decoder.gen_cache(memory), paddle.zeros([BEAMS, 1], "int64")
    scores = paddle.to_tensor([0.0] + [-1e9] * (BEAMS - 1))
    for place in range(length):
        x = model.words(tokens[:, -1:]) + model.places(paddle.full([1], place, "int64"))
        x, cache = model.decoder(x, memory, cache=cache)
        scores, best = (scores[:, None] + F.log_softmax(model.head(x[:, 0]))).flatten().topk(BEAMS)
        parents, words = best // WORDS, best % WORDS
        tokens = paddle.concat([tokens.index_select(parents), words[:, None]], 1)
        cache = [
            (type(own)(own.k.index_select(parents), own.v.index_select(parents)), cross)
            for own, cross in cache
        ]
        if (words == 1).all():
            break
    return scores[0]


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
