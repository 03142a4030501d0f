"""Greedy generation with a key-value cache that grows by one token on each call."""

from collections.abc import Callable, Iterator

import paddle
from paddle import nn

import sotjit


class LanguageModel(nn.Layer):
    def __init__(self, vocabulary: int = 50, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(128, width)
        self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 2 * width), 2)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, token: paddle.Tensor, caches: list) -> tuple[paddle.Tensor, list]:
        seen = caches[0].k.shape[2]
        x = self.tokens(token) + self.positions(paddle.arange(seen, seen + 1))
        x, caches = self.blocks(x, cache=caches)
        return self.head(x).argmax(-1), caches


def generate(jit: Callable, count: int = 40) -> Iterator[int]:
    paddle.seed(0)
    model = LanguageModel()
    model.eval()
    step = jit(model)
    token, caches = paddle.to_tensor([[1]]), model.blocks.gen_cache(paddle.zeros([1, 1, 32]))
    for _ in range(count):
        with paddle.no_grad():
            token, caches = step(token, caches)
        yield token.item()


if __name__ == "__main__":
    print(list(generate(sotjit.symbolic_translate)))
    print(sotjit.stats())
