"""The worker of `benchmarks.startup`. It uses only the public API, to run on old versions too."""

from __future__ import annotations

import json
import random
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn

import sotjit

Job = tuple[nn.Layer, list[Any]]  # A model, and each call's input.


class Unrolled(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(128, 128)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        state = None
        for step in range(x.shape[0]):
            y, state = self.cell(x[step], state)
        return y


def transformer(depth: int) -> Job:
    layer = nn.TransformerEncoderLayer(128, 4, 512, normalize_before=True)
    return nn.TransformerEncoder(layer, depth), [paddle.randn([2, 32, 128])]


def ocr(name: str, shape: Callable[[random.Random], tuple[int, ...]]) -> Job:
    """A PaddleX model and 30 inputs, each a list of one array, as PaddleX passes it."""
    exports = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "zoo" / "exports.py"))
    draws, net = random.Random(0), exports["EXPORTS"][name].layer().net
    return net, [[np.random.randn(*shape(draws)).astype("float32")] for _ in range(30)]


def page(draws: random.Random) -> tuple[int, ...]:
    return draws.choice([1, 1, 2]), 3, 32 * draws.randint(3, 12), 32 * draws.randint(3, 12)


def lines(draws: random.Random) -> tuple[int, ...]:
    return draws.randint(1, 6), 3, 48, draws.randint(160, 640)


JOBS: dict[str, Callable[[], Job]] = {
    "layers_10": lambda: transformer(10),
    "layers_100": lambda: transformer(100),
    "unrolled_lstm": lambda: (Unrolled(), [paddle.randn([200, 8, 128])]),
    "ocr_mobile_det": lambda: ocr("ocr_mobile_det", page),
    "ocr_mobile_rec": lambda: ocr("ocr_mobile_rec", lines),
}


def measure(job: str) -> dict[str, float]:
    model, inputs = JOBS[job]()
    model.eval()
    compiled, times = sotjit.symbolic_translate(model), []
    for number, x in enumerate(inputs):
        for _ in range(2):
            start = time.perf_counter()
            result = compiled(x)
            times.append(time.perf_counter() - start)
        if number % 5 == 0:
            np.testing.assert_allclose(np.asarray(result), np.asarray(model(x)), 1e-2, 1e-3)
    stall, translations = sum(times[::2]) - sum(times[1::2]), sotjit.stats().translations
    return {"first": times[0], "stall": stall, "calls": len(inputs), "translations": translations}


if __name__ == "__main__":
    with paddle.no_grad():
        Path(sys.argv[2]).write_text(json.dumps(measure(sys.argv[1])))
