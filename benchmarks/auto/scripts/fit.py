"""Trains MobileNetV2 with `paddle.Model.fit`."""

import sys

import numpy as np
import paddle
from paddle.vision import models

SHARE = float(sys.argv[1])  # The argument is a share of the full run.
paddle.seed(0)
np.random.seed(0)
PATTERNS = np.random.randn(10, 3, 4, 4).repeat(16, 2).repeat(16, 3)


class Pictures(paddle.io.Dataset):
    def __init__(self, count: int) -> None:
        self.labels = np.random.randint(0, 10, (count, 1))
        noise = np.random.randn(count, 3, 64, 64)
        self.images = (PATTERNS[self.labels[:, 0]] + noise).astype("float32")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.images[index], self.labels[index]


model = paddle.Model(models.mobilenet_v2(scale=0.5, num_classes=10))
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())
held_out = Pictures(int(200 * SHARE))
model.fit(Pictures(int(1000 * SHARE)), held_out, batch_size=32, epochs=3, verbose=0)
print([float(model.evaluate(held_out, batch_size=32, verbose=0)["acc"])])
